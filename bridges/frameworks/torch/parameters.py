"""torch's parameters and buffers for the weights of other frameworks.

Each is on the memory of its weight. One that cannot be, because the user has given it another dtype or an
odd layout, is compared with its last known value at each use.
"""

import copy
import weakref
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, compress
from operator import attrgetter, is_, ne
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from bridges.arrays.memory import ALIGNMENT
from bridges.autodiff.values import Value
from bridges.autodiff.weights import Weight, has_handle
from bridges.errors import UnsupportedOperationError
from bridges.frameworks.torch import internals
from bridges.frameworks.torch.arrays import ARRAYS
from bridges.frameworks.torch.weights import TorchWeight
from bridges.hosts import links
from bridges.hosts.links import SharedParameter, SharedParameters
from bridges.models.shim import Shim

_DATA: Any = Tensor.data
_REQUIRES_GRAD: Any = Tensor.requires_grad
_ARRAY, _PLACED, _POINTER = attrgetter("shared.array"), attrgetter("placed"), attrgetter("pointer")
_GUEST_TRAINS, _TRAINED = attrgetter("shared.weight.trainable"), attrgetter("guest_trained")


class _Link:
    """What ties one tensor to a weight. It does not hold the tensor, which therefore decides its lifetime.

    Attributes:
        is_frozen: Whether the tensor is for a host that uses the weight only inside `frozen`.
        placed: The shared array that the tensor last agreed with.
        pointer: The tensor's address while it is on that array, and else None.
        last_value: A copy of the tensor while it is not.
    """

    def __init__(self, name: str, weight: Weight, shim: Shim, is_frozen: bool) -> None:
        self.shared = SharedParameter(name, weight, ARRAYS, [shim.lock])
        self.guest, self.is_frozen = shim.guest, is_frozen
        self.placed: Tensor | None = None
        self.pointer: int | None = None
        self.last_value: Tensor | None = None
        self.guest_trained: bool | None = None
        self.is_stepping = False

    def give_to_guest(self, tensor: Tensor) -> None:
        """Make the tensor's value the weight's, and its memory too if that can be shared."""
        weight, value = self.shared.weight, Value(tensor.detach(), ARRAYS)
        self.check(tensor)
        if value.dtype == weight.dtype and tensor.is_contiguous() and not tensor.data_ptr() % ALIGNMENT:
            links.assign(self.shared, value.array)
        else:
            why = "the parameter's dtype or layout differs from the guest's"
            links.assign(self.shared, value.to(ARRAYS, value.device, weight.dtype, why, False).contiguous())
        self._note(tensor)

    def check(self, tensor: Tensor) -> None:
        weight = self.shared.weight
        if (tuple(tensor.shape), ARRAYS.device(tensor)) != (weight.shape, ARRAYS.device(self.shared.array)):
            raise UnsupportedOperationError(
                f"{self.shared.name} is a {weight.arrays.name} weight of shape {weight.shape} on {weight.device}, "
                f"and cannot take a tensor of shape {tuple(tensor.shape)} on {tensor.device}. Move the module with "
                "to(device), and use DistributedDataParallel in place of FSDP"
            )

    def take_from_guest(self, tensor: Tensor) -> None:
        """Bring the tensor to the value of the shared array, unless the tensor is the one that has changed."""
        array, last = self.shared.array, self.last_value
        if last is None or tensor.shape != array.shape:
            _DATA.__set__(tensor, array)
        else:
            array = array.to(tensor.device, tensor.dtype)
            was_written, was_replaced = not _are_same(tensor, last), not _are_same(array, last)
            if was_written and not was_replaced:
                return self.give_to_guest(tensor)
            if not was_replaced:
                self.placed = self.shared.array
                return None
            is_lost = was_written and not _are_same(tensor, array)
            _DATA.__get__(tensor).copy_(array)
            if is_lost:
                self._note(tensor)
                raise links.conflict([self.shared.name])
        return self._note(tensor)

    def _note(self, tensor: Tensor) -> None:
        self.placed = array = self.shared.array
        is_shared = self.shared.is_shared and tensor.data_ptr() == array.data_ptr()
        self.pointer = tensor.data_ptr() if is_shared else None
        self.last_value = None if is_shared else tensor.detach().clone()
        if not self.shared.is_shared and tensor.data_ptr() == array.data_ptr():
            _DATA.__set__(tensor, array.clone())


def _are_same(first: Tensor, second: Tensor) -> bool:
    """Compare the bytes, since NaN differs from itself."""
    return torch.equal(*(x.detach().contiguous().view(-1).view(torch.uint8) for x in (first, second)))


_links: Any = WeakIdKeyDictionary()
_tensors: weakref.WeakValueDictionary[tuple[Weight, bool], Tensor] = weakref.WeakValueDictionary()


class HostedParameter(nn.Parameter):
    """A parameter that tells its guest of what torch keeps no count of: `.data`, and freezing."""

    @property
    def hosted_weight(self) -> Weight | None:
        return _links[self].shared.weight if self in _links else None

    @property
    def data(self) -> Tensor:
        if (link := _links.get(self)) is not None and not link.is_stepping:
            LinkedTensors([self]).synchronize(before_writing=True)
        return _DATA.__get__(self)  # type: ignore[no-any-return]

    @data.setter
    def data(self, value: Tensor) -> None:
        assign(self, value)

    def _set_requires_grad(self, flag: bool) -> None:
        _REQUIRES_GRAD.__set__(self, flag)
        if (link := _links.get(self)) is not None and not link.is_frozen:
            link.guest.set_trainable(link.shared.weight, flag)
            link.guest_trained = link.shared.weight.trainable

    requires_grad = property(_REQUIRES_GRAD.__get__, _set_requires_grad)

    def requires_grad_(self, requires_grad: bool = True) -> "HostedParameter":
        self._set_requires_grad(requires_grad)
        return self

    # A copy is an ordinary parameter, until the copy of its module adopts it.

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return memo.setdefault(id(self), nn.Parameter(self.detach().clone(), self.requires_grad))  # type: ignore[no-any-return]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return copy.deepcopy(self).__reduce_ex__(protocol)


internals.allow_foreach(HostedParameter)


def assign(tensor: Tensor, value: Tensor) -> None:
    """Do what `tensor.data = value` does, and let the guest know at once."""
    link = _links.get(tensor)
    if link is None:
        _DATA.__set__(tensor, value)
    elif not (value.dtype == tensor.dtype and value.is_set_to(tensor)):
        link.check(value)
        with internals.outside_transforms(), torch.inference_mode(False):
            _DATA.__set__(tensor, value)
            link.give_to_guest(tensor)


_hosted_weights: weakref.WeakSet[Weight] = weakref.WeakSet()  # These are Keras's variables on torch.


def tensor_for(
    name: str, weight: Weight, shim: Shim, is_frozen: bool, copied: Tensor | None = None
) -> Tensor:
    """Return the weight's tensor, which all hosts share. A new one is empty until it is synchronized.

    Args:
        copied: A copy of another host's parameter, which an optimizer's copy may refer to. It becomes the tensor.
    """
    if isinstance(weight, TorchWeight) and weight.is_parameter:
        _hosted_weights.add(weight)
        return weight.holder  # type: ignore[no-any-return]
    key = weight, is_frozen and weight.is_parameter
    if (tensor := _tensors.get(key)) is not None:
        return tensor
    link = _Link(name, weight, shim, key[1])
    with torch.inference_mode(False):
        tensor = torch.empty(0, device="cpu")
        if weight.is_parameter:
            tensor = nn.Parameter(tensor, False) if copied is None else copied
            tensor.__class__ = HostedParameter
    _links[tensor], _tensors[key] = link, tensor
    return tensor


def is_linked(tensor: Tensor) -> bool:
    return tensor in _links


class LinkedTensors:
    """Those of some tensors that stand for other frameworks' weights."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self.tensors = list(filter(is_linked, tensors))
        self.links: list[_Link] = list(map(_links.__getitem__, self.tensors))
        self._shared = SharedParameters(link.shared for link in self.links)

    def synchronize(self, before_writing: bool = False, is_routine: bool = False) -> bool:
        """Make both sides agree, and say whether a tensor had to move. The options are `SharedParameters`'s."""
        if torch.is_inference_mode_enabled() or internals.is_transformed():
            with internals.outside_transforms(), torch.inference_mode(False):
                return self._synchronize(before_writing, is_routine)
        return self._synchronize(before_writing, is_routine)

    def _synchronize(self, before_writing: bool, is_routine: bool) -> bool:
        tensors, own = self.tensors, self.links
        pointers = list(map(_POINTER, own))
        if pointers != list(map(Tensor.data_ptr, tensors)):
            for tensor, link, pointer in zip(tensors, own, pointers):
                if pointer not in (None, tensor.data_ptr()) and link.placed is link.shared.array:
                    link.give_to_guest(tensor)  # torch has moved it, as `set_` and `share_memory_` do.
        try:
            self._shared.synchronize(before_writing, is_routine)
        finally:
            has_moved = not all(map(is_, map(_ARRAY, own), map(_PLACED, own)))
            for tensor, link in zip(tensors, own) if has_moved or None in pointers else ():
                if link.pointer is None or link.placed is not link.shared.array:
                    link.take_from_guest(tensor)
        flags = list(map(_GUEST_TRAINS, own))
        for tensor, link, flag in compress(zip(tensors, own, flags), map(ne, flags, map(_TRAINED, own))):
            link.guest_trained = flag
            if not link.is_frozen:
                _REQUIRES_GRAD.__set__(tensor, flag)
        return has_moved

    def move(self, move_guest: Callable[[], object]) -> None:
        """Follow the guest to another device, with the gradients, in the dtypes that the tensors have."""
        self.synchronize()
        move_guest()
        self._shared = SharedParameters(link.shared for link in self.links)
        self._shared.synchronize()
        for tensor, link in zip(self.tensors, self.links):
            gradient, tensor.grad = tensor.grad, None
            _DATA.__set__(tensor, link.shared.array.to(tensor.dtype))
            link._note(tensor)
            tensor.grad = None if gradient is None else gradient.to(tensor.device)


class _Stepped:
    """The hosted weights among one optimizer's parameters."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.parameters, self.linked = parameters, LinkedTensors(parameters)
        pairs = [(tensor, link.shared.weight) for tensor, link in zip(self.linked.tensors, self.linked.links)]
        handles = (TorchWeight.of(tensor) for tensor in parameters if has_handle(tensor))
        pairs += [(weight.holder, weight) for weight in handles if weight in _hosted_weights]
        self.constrainable = [(tensor, weight) for tensor, weight in pairs if weight.switch is not None]
        self.is_on_gpu = any(tensor.is_cuda for tensor in self.linked.tensors)


_stepped: weakref.WeakKeyDictionary[Optimizer, _Stepped] = weakref.WeakKeyDictionary()


def _before_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
    parameters = list(chain.from_iterable(group["params"] for group in optimizer.param_groups))
    known = _stepped.get(optimizer)
    if known is None or list(map(id, parameters)) != list(map(id, known.parameters)):
        known = _stepped[optimizer] = _Stepped(parameters)
    if known.linked.tensors:
        known.linked.synchronize(before_writing=True)
        for link in known.linked.links:
            link.is_stepping = True


def _after_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
    known = _stepped.get(optimizer)
    if known is None:  # The step's closure has made the first host.
        return
    linked = known.linked
    for link in linked.links:
        link.is_stepping = False
    if linked.tensors and any(group.get("fused") for group in optimizer.param_groups):
        torch.autograd.graph.increment_version(linked.tensors)  # Fused optimizers do not count their writes.
    # On a GPU, a new loan makes the guest wait for the step.
    if known.is_on_gpu or None in map(_POINTER, linked.links):
        linked.synchronize(before_writing=known.is_on_gpu)
    constrained = [w for tensor, w in known.constrainable if tensor.grad is not None and w.switch.constraint]
    for weight in constrained:
        weight.constrain()
    if constrained:
        linked.synchronize()


def _when_not_compiled(hook: Callable[[Optimizer, object, object], None]) -> Callable[..., None]:
    def run(optimizer: Optimizer, args: object, kwargs: object) -> None:
        (torch.compiler.disable(hook) if torch.compiler.is_compiling() else hook)(optimizer, args, kwargs)

    return run


register_optimizer_step_pre_hook(_when_not_compiled(_before_step))
register_optimizer_step_post_hook(_when_not_compiled(_after_step))
