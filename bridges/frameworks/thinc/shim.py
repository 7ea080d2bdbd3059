"""Thinc's models behind the contract. They compute with NumPy, or with CuPy on a GPU."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, Self

import numpy as np
import thinc.api

from bridges.arrays.devices import choose_device, gpu_index, is_gpu
from bridges.arrays.framework import Array, Arrays
from bridges.arrays.memory import HostArray
from bridges.arrays.registry import arrays_named, arrays_of
from bridges.autodiff.cotangents import seeds_for
from bridges.autodiff.tape import Gradients, Pullback
from bridges.autodiff.values import Slot, as_value
from bridges.autodiff.weights import SavedValues, Weight
from bridges.errors import ArgumentError, NotAModelError, UnsupportedOperationError
from bridges.frameworks.thinc import internals
from bridges.models.calls import Call, Result
from bridges.models.guest import Guest, Inputs, Outputs
from bridges.models.isolation.reachable import undoing_writes
from bridges.models.shim import Shim
from bridges.training.keepers import hosted_model


class ThincWeight(Weight):
    def __init__(self, node: Any, name: str) -> None:
        self.node, self.name = node, name

    @property
    def arrays(self) -> Arrays:  # type: ignore[override]
        return arrays_of(self.read()) or arrays_named("numpy")

    def read(self) -> Array:
        return self.node.get_param(self.name)

    def bind(self, array: Array) -> None:
        self.node.set_param(self.name, array)

    def write(self, array: Array) -> None:
        held = self.read()
        held[...] = array
        self.bind(held)  # A hosted model's parameter may have been a copy.


class ThincGuest(Guest):
    has_mixed_precision = False

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        # Our own host has a shim too, but its weights are ordinary parameters.
        if any(node.shims and not hosted_model(node) for node in model.walk()):
            raise NotAModelError(
                "this Thinc model wraps another framework's. Wrap that one itself, and chain them"
            )
        self._weights: dict[str, Weight] = {}
        self.weights()

    @property
    def name(self) -> str:
        return str(self.model.name)

    def weights(self) -> Mapping[str, Weight]:
        found: dict[str, Weight] = {
            f"{index}.{name}": ThincWeight.of(node, name)
            for index, node in enumerate(self.model.walk())
            for name in node.param_names
            if node.has_param(name)
        }
        if found != self._weights:
            self._weights = found
        return self._weights

    def is_built(self) -> bool:
        nodes = self.model.walk()
        self.was_built = self.was_built or all(
            node.has_param(name) for node in nodes for name in node.param_names
        )
        return self.was_built

    def build(self, inputs: Inputs) -> None:
        self.model.initialize(X=_only_argument(inputs))
        self.was_built = True

    def entry_point(self) -> Callable[..., Any]:
        return lambda X: None

    def replica(self, values: Mapping[Weight, Array]) -> tuple[Any, dict[Weight, Any]]:
        """Return a model of the same layers with gradients of its own, and the layer that has each weight.

        It shares its attributes with the user's model, and its parameters apart from `values`.
        """
        twins = {id(node): copy.copy(node) for node in self.model.walk()}
        for twin in twins.values():
            internals.detach(twin, twins)
        weights: Any = self._weights.values()
        nodes = {weight: twins[id(weight.node)] for weight in weights}
        for weight in weights:
            nodes[weight].set_param(weight.name, values[weight].copy() if weight in values else weight.read())
        return twins[id(self.model)], nodes

    def clone(self, memo: dict[int, Any]) -> Self:
        if id(self.model) not in memo:
            memo[id(self.model)] = self.model.copy()
        return type(self)(memo[id(self.model)])


def _only_argument(inputs: Inputs) -> Any:
    if len(inputs.args) != 1 or inputs.kwargs:
        raise ArgumentError("a Thinc model takes one positional argument. Pass several as a tuple")
    return inputs.args[0]


class ThincPullback(Pullback):
    writes = True

    def __init__(
        self, arrays: Arrays, backprop: Any, call: Call, result: Result, nodes: dict[Weight, Any]
    ) -> None:
        self.arrays, self.backprop, self.call, self.nodes = arrays, backprop, call, nodes
        self.outputs, self.structure = list(result.leaves), result.structure
        self.saved = SavedValues(weight for weight in call.parameters if weight not in call.values)

    def check(self) -> None:
        self.saved.check()

    def __call__(self, cotangents: Gradients, wanted: Sequence[bool], retain: bool) -> Gradients:
        if self.backprop is None:
            raise UnsupportedOperationError(
                "the backward of a Thinc model runs only once. Call forward again"
            )
        self.check()
        backprop, self.backprop = self.backprop, None
        dy = [self._filled(y, array) for y, array in zip(self.outputs, cotangents)]
        dx = backprop(self.structure.unflatten(dy).y)
        slots: list[Slot | None] = [None] * len(self.call.leaves)
        for index, flag in zip(self.call.tracked, wanted):
            slots[index] = Slot(as_value(self.call.leaves[index])) if flag else None
        given = dict(seeds_for([[dx], None, None], slots, self.call.structure, "dx")) if any(slots) else {}
        inputs = [
            given[slot].array if (slot := slots[index]) in given else None for index in self.call.tracked
        ]
        weights: Any = self.call.weights
        nodes = map(self.nodes.__getitem__, weights)
        return inputs + [n.get_grad(w.name) if n.has_grad(w.name) else None for n, w in zip(nodes, weights)]

    def _filled(self, y: Any, gradient: Array | None) -> Any:
        """Thinc's containers need their lengths in the gradient too."""
        if gradient is not None:
            return self.arrays.xp.ascontiguousarray(gradient)
        return self.arrays.xp.zeros_like(y) if arrays_of(y) and y.dtype.kind == "f" else y


class ThincShim(Shim):
    """A `thinc.api.Model`."""

    guest: ThincGuest
    isolates = True

    @property
    def arrays(self) -> Arrays:  # type: ignore[override]
        guest = vars(self).get("guest")
        return arrays_named("cupy" if guest and guest.model.ops.device_type == "gpu" else "numpy")

    def guest_for(self, model: Any) -> Guest:
        if not is_model(model):
            raise NotAModelError(
                "Thinc has no autograd. Use bridges.custom for a function that returns a backward"
            )
        return ThincGuest(model)

    def execute(self, call: Call) -> Result:
        xp = self.arrays.xp
        leaves = [xp.ascontiguousarray(x) if arrays_of(x) and x.ndim else x for x in call.leaves]
        records = bool(call.tracked or call.weights)
        model, nodes = self.guest.replica(call.values) if records or call.values else (self.guest.model, {})
        with undoing_writes([node.attrs for node in model.walk()]) if call.is_trial else nullcontext():
            y, backprop = model(_only_argument(call.structure.unflatten(leaves)), call.mode.training)
        result = Result(*Outputs(y).flatten())
        if not records:
            return result
        return result._replace(pullback=ThincPullback(self.arrays, backprop, call, result, nodes))

    def move(self, device: str) -> None:
        arrays = arrays_named("cupy" if is_gpu(device) else "numpy")
        device = choose_device(arrays, device, "cpu")
        ops = thinc.api.CupyOps(device_id=gpu_index(device)) if is_gpu(device) else thinc.api.NumpyOps()
        for weight in self.own_weights().values():
            weight.gradient = (
                None if weight.gradient is None else as_value(weight.gradient).to(arrays, device)
            )
            weight.bind(as_value(weight.read()).to(arrays, device))
        for node in self.guest.model.walk():
            node.ops = ops
            for name in filter(node.has_grad, node.param_names):
                node.set_grad(name, as_value(node.get_grad(name)).to(arrays, device))
        self.pinned_device = device

    def random_state(self) -> dict[str, HostArray]:
        _, keys, *rest = np.random.get_state()
        return {"keys": np.array(keys), "rest": np.array(rest)}

    def set_random_state(self, state: Mapping[str, HostArray]) -> None:
        if "keys" in state:
            position, has_gauss, gauss = state["rest"]
            np.random.set_state(("MT19937", state["keys"], int(position), int(has_gauss), gauss))


def is_model(candidate: Any) -> bool:
    return isinstance(candidate, thinc.api.Model)


wrap = ThincShim
