"""Any model as a torch module."""

import copy
import dataclasses
import random
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from bridges.autodiff.values import as_value
from bridges.autodiff.weights import Weight
from bridges.errors import UnsupportedOperationError
from bridges.frameworks.torch import internals
from bridges.frameworks.torch.arrays import ARRAYS
from bridges.frameworks.torch.autograd import call_step
from bridges.frameworks.torch.weights import TorchWeight
from bridges.hosts.exporting import EXPORT
from bridges.hosts.hosting import require_built
from bridges.hosts.links import Link, synchronize
from bridges.hosts.steps import Forward, split_call
from bridges.models.model import Model
from bridges.models.shim import Shim


@dataclasses.dataclass
class _Entry:
    weight: Weight
    table: dict[str, Any]  # the parameters or the buffers of the module that holds it
    attribute: str
    tensor: Any
    link: Link | None
    trainable: bool
    handle: Weight | None = None  # while it lives, fused optimizers count their writes


class TorchHost(nn.Module):
    """A `bridges.Model` as a module.

    Attributes:
        penalty: The regularisers and `add_loss` terms of the last call, to be added to the loss.
    """

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.guest = model
        self.penalty = torch.zeros(())
        self._entries: dict[str, _Entry] = {}
        self._shims = [stage for _, stage in model.walk() if isinstance(stage, Shim)]
        self._has_foreign_stages = any(shim.arrays is not ARRAYS for shim in self._shims)
        self._register({})
        self._refresh()
        _hosts.add(self)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if EXPORT.stand_in is not None:
            return EXPORT.stand_in(self.guest, args, kwargs)
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._forward)(args, kwargs)
        return self._forward(args, kwargs)

    def _forward(self, args: Any, kwargs: Any) -> Any:
        signature, inputs = split_call(args, kwargs)
        inputs = [x if isinstance(x, torch.Tensor) else _as_tensor(x) for x in inputs]
        if self._has_foreign_stages:
            # torch's autocast does not reach the other frameworks, whose weights stay float32.
            inputs = [x.float() if x.itemsize == 2 and _was_autocast(x) else x for x in inputs]
        if not all(shim.guest.is_built() for shim in self._shims):
            self.guest(*args, **kwargs)
        is_pure = internals.is_transformed()
        if not is_pure:
            self._refresh(buffers=False)
        # `functional_call` may have put other tensors in place.
        params = {
            name: tensor
            for name, entry in self._entries.items()
            if (tensor := entry.table[entry.attribute]) is not entry.tensor or entry.weight.is_parameter
        }
        # A repeated pass updates no statistics.
        state: list[str] | None = [] if is_pure or internals.is_in_backward() else None
        step = Forward(
            self.guest,
            signature,
            list(params),
            state,
            self.training,
        )
        y, penalty, _ = step.rebuild(call_step(step, (*inputs, *params.values(), self._key(is_pure))))
        # A module's own setattr is slow.
        self.__dict__["penalty"] = torch.zeros(()) if penalty is None else penalty
        return y

    def _key(self, is_pure: bool) -> Any:
        """Drawn from torch's generator, so that seeding it and activation checkpointing reach the guest."""
        if not self.training and all(shim.training is not True for shim in self._shims):
            return None
        has_seeds = len(self._weights) > len(self._entries)
        if is_pure and not has_seeds:  # `vmap` refuses a draw, even for a model that uses none
            return torch.tensor(random.getrandbits(62), device="cpu")
        if has_seeds or any(shim.arrays is not ARRAYS and shim.arrays.mutable for shim in self._shims):
            return torch.randint(2**62, (), device="cpu")
        return None

    def _refresh(self, buffers: bool = True) -> None:
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False):
                return self._refresh(buffers)
        if (weights := self.guest.weights()) != self._weights:
            self._register(weights)
        linked = self._linked if buffers else self._linked_parameters
        for link, entry in linked.items():
            if entry.trainable != (entry.weight.trainable and entry.weight in self._unfrozen):
                entry.trainable = not entry.trainable
                entry.tensor.requires_grad_(entry.trainable)
            if entry.tensor.data_ptr() != link.array.data_ptr():  # `p.data = ...`
                entry.tensor.data = link.array.copy_(entry.tensor.detach())
        for link in synchronize(linked):
            linked[link].tensor.data = link.array

    def _register(self, weights: dict[str, Weight]) -> None:
        known = {entry.weight: entry for entry in self._entries.values()}
        for table in (self._modules, self._parameters, self._buffers):
            table.clear()
        self._entries = {}
        for name, weight in weights.items():
            if weight.is_seed:
                continue
            *path, attribute = name.split(".")
            owner: nn.Module = self
            for part in path:
                owner = owner._modules.setdefault(part, nn.Module())
            entry = known.get(weight) or self._entry(weight)
            table = owner._parameters if weight.is_parameter else owner._buffers
            table[attribute] = entry.tensor
            self._entries[name] = dataclasses.replace(entry, table=table, attribute=attribute)
            if not weight.is_saved:
                owner._non_persistent_buffers_set.add(attribute)
        self._weights, self._unfrozen = weights, self.guest.unfrozen_weights()
        self._own = {name: entry.tensor for name, entry in self._entries.items()}
        self._linked = {entry.link: entry for entry in self._entries.values() if entry.link}
        self._linked_parameters = {
            link: entry for link, entry in self._linked.items() if entry.weight.is_parameter
        }

    def _entry(self, weight: Weight) -> _Entry:
        if isinstance(weight, TorchWeight) and weight.is_parameter:
            return _Entry(weight, {}, "", weight.holder, None, True)
        link = Link(weight, ARRAYS)
        synchronize([link])
        tensor = nn.Parameter(link.array, requires_grad=False) if weight.is_parameter else link.array.detach()
        return _Entry(weight, {}, "", tensor, link, False, TorchWeight.of(tensor))

    # Whatever lists or writes the tensors first makes sure that they are the guest's.

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        require_built(self.guest)  # or an optimizer would silently miss its parameters
        if not internals.is_transformed() and not self._is_swapped():
            self._refresh()
        return super().named_modules(*args, **kwargs)  # type: ignore[no-any-return]

    def _is_swapped(self) -> bool:
        return any(entry.table[entry.attribute] is not entry.tensor for entry in self._entries.values())

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._refresh()
        super()._save_to_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        require_built(self.guest)
        self._refresh()
        super()._load_from_state_dict(*args, **kwargs)

    def _apply(self, fn: Callable[[Any], Any], recurse: bool = True) -> "TorchHost":
        devices = set()
        for name, entry in self._entries.items():
            example = fn(entry.tensor.detach().new_empty((0,) * max(entry.tensor.ndim, 1)))
            devices.add(example.device)
            if example.dtype != entry.tensor.dtype:
                raise UnsupportedOperationError(
                    f"{name} cannot become {example.dtype} from here. Build the model in that dtype, or use "
                    "wrap(model, mixed_precision=...)"
                )
        if len(devices) == 1 and devices != {entry.tensor.device for entry in self._entries.values()}:
            self._refresh()
            self.guest.to(devices.pop())
            for entry in self._entries.values():
                if entry.link is not None:
                    entry.link.reset()
                    synchronize([entry.link])
                    gradient, entry.tensor.grad, entry.tensor.data = entry.tensor.grad, None, entry.link.array
                    entry.tensor.grad = None if gradient is None else gradient.to(entry.tensor.device)
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> "TorchHost":
        self._refresh()
        twin = TorchHost(copy.deepcopy(self.guest, memo)).train(self.training)
        for ours, theirs in zip(self._entries.values(), twin._entries.values()):
            memo[id(ours.tensor)] = theirs.tensor.requires_grad_(ours.tensor.requires_grad)
        return twin  # type: ignore[no-any-return]

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise UnsupportedOperationError(
            "a hosted model cannot be pickled. Save its state_dict(), or use bridges.save"
        )

    def __repr__(self) -> str:
        return f"as_torch({self.guest!r})"


def _as_tensor(array: Any) -> Any:
    value = as_value(array)
    return value.give(ARRAYS, value.device)


def _was_autocast(x: Any) -> bool:
    kind = x.device.type
    return bool(torch.is_autocast_enabled(kind) and x.dtype == torch.get_autocast_dtype(kind))


_hosts: weakref.WeakSet[TorchHost] = weakref.WeakSet()


def _before_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    for host in list(_hosts):
        if any(entry.tensor.grad is not None for entry in host._linked.values()):
            host._refresh(buffers=False)


register_optimizer_step_pre_hook(_before_step)


def outside_traces(function: Callable[..., Any], *args: Any) -> Any:
    with torch.device("cpu"):  # Keras looks for shapes with "meta" as the default
        return function(*args)


def as_written(function: Callable[..., Any]) -> Callable[..., Any]:
    return function
