"""Calls a part of a hosted model that torch cannot run itself, as one operation of torch's autograd."""

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from operator import call, getitem, is_not
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bridges.autodiff.values import Value, as_value
from bridges.autodiff.weights import Weight
from bridges.errors import UnsupportedOperationError
from bridges.frameworks.torch import internals
from bridges.frameworks.torch.arrays import ARRAYS
from bridges.frameworks.torch.autograd import call_step, is_pure
from bridges.frameworks.torch.mounting import Mounted
from bridges.frameworks.torch.parameters import LinkedTensors
from bridges.hosts.steps import Arguments, Forward, split_call
from bridges.models.isolation.locks import hold_for_writing
from bridges.models.model import Args, Kwargs, Model, Stage
from bridges.models.plans import Layout
from bridges.models.shim import Shim


class ForeignPart:
    """What stays the same from one call of a part to the next."""

    def __init__(
        self, model: Model, mounted: Mounted, dtype: torch.dtype | None, thawable: set[Weight]
    ) -> None:
        """Prepare calls for a module that was cast to `dtype`. The `thawable` weights are only used in `frozen`."""
        self.model, self.mounted, self.thawable = model, mounted, thawable
        self.shims = [stage for _, stage in model.walk() if isinstance(stage, Shim)]
        self._torch_finders = [shim.own_weights for shim in self.shims if shim not in mounted.shims]
        self._torch_weights = [finder() for finder in self._torch_finders]
        weights = model.weights()
        self.weights = {name: weight for name, weight in weights.items() if weight.is_parameter}
        self.names = tuple(self.weights)
        places = mounted.places
        self.tensors = [places[w].tensor if w in places else w.holder for w in self.weights.values()]
        self._own = [None] * len(self.tensors)
        self._swappable = {name: places[weight] for name, weight in weights.items() if weight in places}
        self._linked = LinkedTensors(place.tensor for place in self._swappable.values())
        self._has_state = not self._swappable.keys() <= self.weights.keys()
        self._state = LinkedTensors(
            p.tensor for name, p in self._swappable.items() if name not in self.weights
        )
        self._is_restless = True  # Whether parameters have lately moved, and so may move again during a call.
        self._has_seeds = any(weight.is_seed for weight in weights.values())
        self._draws = any(shim.arrays is not ARRAYS and shim.arrays.mutable for shim in self.shims)
        self._always_trains = any(shim.training is True for shim in self.shims)
        self._is_foreign = any(shim.arrays is not ARRAYS for shim in self.shims)
        floats = (getattr(torch, w.dtype.name) for w in self.weights.values() if w.dtype.kind not in "biuc")
        own = next(floats, torch.float64 if dtype is torch.float64 else torch.float32)
        self._cast = None if dtype in (None, own) else (dtype, own)
        self._layout: Layout | None = None
        # This gives the last call's step for as long as its backward pass is still to come.
        self._last_pass: Callable[[], object] = type(None)

    def is_stale(self) -> bool:
        """Tell whether a torch module in the part has other parameters now."""
        return any(map(is_not, map(call, self._torch_finders), self._torch_weights))

    def __call__(
        self, args: Args, kwargs: Kwargs, training: bool, *options: Any
    ) -> tuple[Any, Tensor | None]:
        """Call the part, with both sides' weights in step before and after. The `options` are `_call`'s."""
        # An update by hand announces nothing, so each pass that may lead to one prepares for it.
        may_write = torch.is_grad_enabled() and self._last_pass() is None
        has_moved = self._linked.synchronize(may_write, is_routine=True)
        if not (has_moved or self._is_restless or self._has_state):
            return self._call(args, kwargs, training, *options)
        # The call may move weights: it replaces statistics, and TensorFlow copies a table that it looks up.
        with hold_for_writing([shim.lock for shim in self.shims] if training and self._has_state else ()):
            results = self._call(args, kwargs, training, *options)
            if self._has_state:
                self._state.synchronize()
            if has_moved or self._is_restless:
                self._is_restless = self._linked.synchronize() or has_moved
        return results

    def _call(
        self,
        args: Args,
        kwargs: Kwargs,
        training: bool,
        settings: Mapping[str, Any],
        has_masks: bool = False,
        regularized: Sequence[Hashable] | set[Hashable] = (),
    ) -> tuple[Any, Tensor | None]:
        """Return the outputs and the penalty. `settings` are attributes of the pass."""
        arguments, inputs = self._take_tensors(args, kwargs)
        pure = is_pure()
        tensors, given = self.tensors, self._own
        # A repeated pass updates no statistics.
        state: dict[str, Tensor] | None = {} if pure or internals.is_in_backward() else None
        if self.mounted.are_tensors_swapped():
            tensors, given, swapped = self._swapped()
            state = swapped or state
        if settings.get("frozen"):
            pairs = zip(tensors, self.weights.values())
            tensors = [tensor if weight in self.thawable else tensor.detach() for tensor, weight in pairs]
        step = Forward(
            *(self.model, arguments, self.names, None if state is None else tuple(state), training),
            thaws=bool(self.thawable),
            has_masks=has_masks,
            regularized=regularized,
            settings=settings,
        )
        trains = (
            training
            or self._always_trains
            or any(mode.training for mode in settings.get("modes", {}).values())
        )
        rest = (*(state or {}).values(), self._key(pure) if trains else None)
        if state is None:
            step.layout = self._layout = self._layout or step.plan.layout
        self._last_pass = weakref.ref(step)
        y, penalty, new_state = step.rebuild(
            self._cast_results(call_step(step, (*inputs, *tensors, *rest), (*inputs, *given, *rest)))
        )
        for name, value in new_state.items() if trains and not pure else ():
            state[name].detach().copy_(value.detach())  # type: ignore[index]
        return y, penalty

    def _take_tensors(self, args: Args, kwargs: Kwargs) -> tuple[Arguments, list[Tensor]]:
        """Take the arrays out of a call. Those that torch cannot hold, such as text, stay in it."""
        (structure, constants, positions), arrays = split_call(args, kwargs)
        kept, tensors = [], []
        for position, x in zip(positions, arrays):
            if not isinstance(x, Tensor) and not isinstance(x := as_tensor(x), Tensor):
                constants[position] = x
                continue
            if self._cast is not None and x.dtype is self._cast[0]:
                x = x.to(self._cast[1])
            elif self._is_foreign and x.itemsize == 2 and _was_autocast(x):
                x = x.float()  # torch's autocast does not reach the other frameworks.
            kept.append(position)
            tensors.append(x)
        return Arguments(structure, constants, kept), tensors

    def _cast_results(self, results: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        if self._cast is None:
            return results
        return [y.to(self._cast[0]) if y is not None and y.is_floating_point() else y for y in results]

    def _swapped(self) -> tuple[list[Tensor], list[Any], dict[str, Tensor]]:
        """Return the parameters that are in place now, those of them that are not the guest's, and such buffers."""
        try:
            now = {name: getitem(*place[:2]) for name, place in self._swappable.items()}
        except KeyError as error:
            raise UnsupportedOperationError(
                f"the parameter {error} was taken out of a hosted model, as FSDP does. Use DistributedDataParallel"
            ) from None
        swapped = {name: x for name, x in now.items() if x is not self._swappable[name].tensor}
        given = [swapped.pop(name, None) for name in self.names]
        return [own if x is None else x for own, x in zip(self.tensors, given)], given, swapped

    def _key(self, pure: bool) -> Tensor | None:
        """Draw from torch's generator, so that seeding it and activation checkpointing reach the guest."""
        if pure and not self._has_seeds:  # `vmap` refuses a draw, even for a model that uses none.
            with internals.outside_transforms():
                return torch.randint(2**62, (), device="cpu")
        return torch.randint(2**62, (), device="cpu") if self._has_seeds or self._draws else None


def as_tensor(leaf: object) -> object:
    """Return another framework's numeric array as a tensor, and anything else as it is."""
    value = leaf if isinstance(leaf, Tensor) else as_value(leaf)
    return value.give(ARRAYS, ARRAYS.home(value.device)) if type(value) is Value else leaf


def with_text_as_arrays(model: Model, args: Args) -> Args:
    """Turn lists of strings, which a `DataLoader` gives, into arrays for a first stage that needs that."""
    first = next((stage for _, stage in model.walk() if isinstance(stage, Stage)), None)
    if not (isinstance(first, Shim) and first.guest.wants_text_as_array):
        return args
    return tuple(
        np.array(x, object) if type(x) in (list, tuple) and set(map(type, x)) == {str} else x for x in args
    )


def _was_autocast(x: Tensor) -> bool:
    kind = x.device.type
    return torch.is_autocast_enabled(kind) and x.dtype == torch.get_autocast_dtype(kind)
