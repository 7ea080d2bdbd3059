"""Any model inside torch's autograd."""

import copy
import dataclasses
import random
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from bridges.errors import BackwardError, UnsupportedOperationError
from bridges.frameworks.torch import internals
from bridges.frameworks.torch.arrays import ARRAYS
from bridges.frameworks.torch.weights import TorchWeight
from bridges.models.hosting import Flags, Gradient, Invocation, Step, require_built, split_call
from bridges.models.links import Link, synchronize
from bridges.models.model import Model
from bridges.models.shim import Shim
from bridges.models.values import as_value
from bridges.models.weights import Weight, stale_pass


def _evaluate(step: Step, tensors: tuple[Any, ...], wanted: Flags) -> tuple[tuple[Any, ...], Any]:
    results, derivative = step.evaluate(tensors, wanted)
    # The penalty and the state come in the guest's own framework.
    values = [result if result is None or torch.is_tensor(result) else as_value(result) for result in results]
    return tuple(
        value if value is None or torch.is_tensor(value) else value.give(ARRAYS, value.device)
        for value in values
    ), derivative


class _Recorded(torch.autograd.Function):
    """Keeps the guest's own record of the pass, so that backward computes nothing twice."""

    @staticmethod
    def forward(ctx: Any, step: Step, wanted: Flags, *tensors: Any) -> tuple[Any, ...]:
        results, ctx.derivative = _evaluate(step, tensors, wanted)
        ctx.step, ctx.tensors = step, tensors
        ctx.versions = [(t, t._version) for t in tensors if isinstance(t, nn.Parameter)]
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        if ctx.derivative is None:
            raise BackwardError(
                "backward has already run through this graph. Pass retain_graph=True the first time"
            )
        if any(parameter._version != version for parameter, version in ctx.versions):
            raise stale_pass()
        retain = internals.keeps_graph()
        step = Gradient(ctx.step, internals.needed_inputs(ctx, ctx.tensors), ctx.derivative, retain)
        tensors = (*ctx.tensors, *cotangents)
        if not retain:
            ctx.derivative = ctx.tensors = None
        return None, None, *_call(step, tensors)


class _Pure(torch.autograd.Function):
    """For `torch.func`, which may slice and repeat a pass: backward runs it again, with the same key."""

    @staticmethod
    def forward(step: Step, *tensors: Any) -> tuple[Any, ...]:
        return _evaluate(step, tensors, (False,) * len(tensors))[0]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.step = inputs[0]
        ctx.save_for_backward(*inputs[1:])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        return None, *_Pure.apply(
            Gradient(ctx.step, ctx.needs_input_grad[1:]), *ctx.saved_tensors, *cotangents
        )

    @staticmethod
    def vmap(info: Any, axes: tuple[Any, ...], step: Step, *tensors: Any) -> tuple[Any, ...]:
        rows = [
            _Pure.apply(
                step, *(t if axis is None else t.select(axis, index) for t, axis in zip(tensors, axes[1:]))
            )
            for index in range(info.batch_size)
        ]
        stacked = tuple(None if column[0] is None else torch.stack(column) for column in zip(*rows))
        return stacked, tuple(None if tensor is None else 0 for tensor in stacked)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> None:
        raise UnsupportedOperationError(
            "a hosted model has no forward-mode derivative. Use jacrev, vjp or grad"
        )


def _call(step: Step, tensors: tuple[Any, ...]) -> tuple[Any, ...]:
    if internals.is_transformed():
        return _Pure.apply(step, *tensors)  # type: ignore[no-any-return]
    records = torch.is_grad_enabled()
    wanted = tuple(records and getattr(tensor, "requires_grad", False) for tensor in tensors)
    if not any(wanted):
        return _evaluate(step, tensors, wanted)[0]
    return _Recorded.apply(step, wanted, *tensors)  # type: ignore[no-any-return]


@dataclasses.dataclass
class _Entry:
    weight: Weight
    owner: nn.Module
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
        self._refresh()
        _hosts.add(self)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._forward)(args, kwargs)
        return self._forward(args, kwargs)

    def _forward(self, args: Any, kwargs: Any) -> Any:
        structure, constants, positions, inputs = split_call(args, kwargs)
        inputs = [x if torch.is_tensor(x) else as_value(x).give(ARRAYS, as_value(x).device) for x in inputs]
        if any(shim.arrays is not ARRAYS for shim in self._shims):
            # torch's autocast does not reach the other frameworks, whose weights stay float32.
            inputs = [x.float() if _was_autocast(x) else x for x in inputs]
        if not all(shim.guest.is_built() for shim in self._shims):
            self.guest(*args, **kwargs)
        is_pure = internals.is_transformed()
        if not is_pure:
            self._refresh(buffers=False)
        current = {name: getattr(entry.owner, entry.attribute) for name, entry in self._entries.items()}
        # `functional_call` may have put other tensors in place.
        params = [n for n, e in self._entries.items() if e.weight.is_parameter or current[n] is not e.tensor]
        own = {name: self._entries[name].tensor for name in params}
        state: list[str] | None = (
            [] if is_pure or internals.is_in_backward() else None
        )  # a repeated pass updates no statistics
        step = Invocation(self.guest, structure, constants, positions, params, state, self.training, own)
        y, penalty, _ = step.rebuild(
            _call(step, (*inputs, *(current[name] for name in params), self._key(is_pure)))
        )
        self.penalty = torch.zeros(()) if penalty is None else penalty
        return y

    def _key(self, is_pure: bool) -> Any:
        """Drawn from torch's generator, so that seeding it and activation checkpointing reach the guest."""
        if not self.training and all(shim.training is not True for shim in self._shims):
            return None
        has_seeds = any(weight.is_seed for shim in self._shims for weight in shim.own_weights().values())
        if is_pure and not has_seeds:  # `vmap` refuses a draw, even for a model that uses none
            return torch.tensor(random.getrandbits(62), device="cpu")
        if has_seeds or any(shim.arrays is not ARRAYS and shim.arrays.mutable for shim in self._shims):
            return torch.randint(2**62, (), device="cpu")
        return None

    def _refresh(self, buffers: bool = True) -> None:
        weights = {name: weight for name, weight in self.guest.weights().items() if not weight.is_seed}
        with torch.inference_mode(False):
            if [entry.weight for entry in self._entries.values()] != list(weights.values()):
                self._register(weights)
            trainable = self.guest.trainable_weights()
            for entry in self._entries.values():
                if entry.link is not None and entry.trainable != (entry.weight in trainable):
                    entry.trainable = not entry.trainable
                    entry.tensor.requires_grad_(entry.trainable)
            linked = {
                e.link: e for e in self._entries.values() if e.link and (buffers or e.weight.is_parameter)
            }
            for link, entry in linked.items():
                if entry.tensor.data_ptr() != link.array.data_ptr():  # `p.data = ...`
                    entry.tensor.data = link.array.copy_(entry.tensor.detach())
            for link in synchronize(list(linked)):
                linked[link].tensor.data = link.array

    def _register(self, weights: dict[str, Weight]) -> None:
        known = {entry.weight: entry for entry in self._entries.values()}
        for table in (self._modules, self._parameters, self._buffers):
            table.clear()
        self._entries = {}
        for name, weight in weights.items():
            *path, attribute = name.split(".")
            owner: nn.Module = self
            for part in path:
                owner = owner._modules.setdefault(part, nn.Module())
            entry = known.get(weight) or self._entry(weight)
            self._entries[name] = dataclasses.replace(entry, owner=owner, attribute=attribute)
            (owner._parameters if weight.is_parameter else owner._buffers)[attribute] = entry.tensor
            if not weight.is_saved:
                owner._non_persistent_buffers_set.add(attribute)

    def _entry(self, weight: Weight) -> _Entry:
        if isinstance(weight, TorchWeight) and weight.is_parameter:
            return _Entry(weight, self, "", weight.holder, None, True)
        link = Link(weight, ARRAYS)
        synchronize([link])
        tensor = nn.Parameter(link.array, requires_grad=False) if weight.is_parameter else link.array.detach()
        return _Entry(weight, self, "", tensor, link, False, TorchWeight.of(tensor))

    # Whatever lists or writes the tensors first makes sure that they are the guest's.

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        require_built(self.guest)  # or an optimizer would silently miss its parameters
        if not internals.is_transformed() and not self._is_swapped():
            self._refresh()
        return super().named_modules(*args, **kwargs)  # type: ignore[no-any-return]

    def _is_swapped(self) -> bool:
        return any(
            getattr(entry.owner, entry.attribute) is not entry.tensor for entry in self._entries.values()
        )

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
                    entry.link.array = None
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


def _was_autocast(x: Any) -> bool:
    kind = x.device.type
    return bool(torch.is_autocast_enabled(kind) and x.dtype == torch.get_autocast_dtype(kind))


_hosts: weakref.WeakSet[TorchHost] = weakref.WeakSet()


def _before_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    for host in list(_hosts):
        if any(entry.link and entry.tensor.grad is not None for entry in host._entries.values()):
            host._refresh(buffers=False)


register_optimizer_step_pre_hook(_before_step)


def outside_traces(function: Callable[..., Any], *args: Any) -> Any:
    with torch.device("cpu"):  # Keras looks for shapes with "meta" as the default
        return function(*args)


def as_written(function: Callable[..., Any]) -> Callable[..., Any]:
    return function
