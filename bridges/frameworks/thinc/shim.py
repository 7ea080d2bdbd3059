"""Thinc's models behind the contract. They compute with NumPy, or with CuPy on a GPU."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import thinc.api

from bridges.arrays import trees
from bridges.arrays.devices import choose_device, gpu_index, is_gpu
from bridges.arrays.framework import Array, Arrays
from bridges.arrays.memory import HostArray
from bridges.arrays.registry import arrays_named, arrays_of
from bridges.autodiff.cotangents import seeds_for
from bridges.autodiff.tape import Gradients, Pullback
from bridges.autodiff.values import Slot, as_value
from bridges.autodiff.weights import Sample, Weight
from bridges.errors import ArgumentError, NotAModelError, UnsupportedOperationError
from bridges.models.calls import Call, Result
from bridges.models.guest import Guest, Inputs, Outputs
from bridges.models.shim import Shim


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
        self.read()[...] = array

    def swap_gradient(self, replacement: Array | None) -> Array | None:
        """Thinc's own gradient of this parameter. None leaves zeros in its place."""
        held = self.node.get_grad(self.name) if self.node.has_grad(self.name) else None
        if held is not None:
            self.node.set_grad(
                self.name, self.arrays.xp.zeros_like(self.read()) if replacement is None else replacement
            )
        return held


class ThincGuest(Guest):
    has_mixed_precision = False

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        if any(node.shims for node in model.walk()):
            raise NotAModelError(
                "this Thinc model wraps another framework's. Wrap that one itself, and chain them"
            )
        self._was_built = False
        self.weights()

    @property
    def name(self) -> str:
        return str(self.model.name)

    def weights(self) -> Mapping[str, Weight]:
        self.held = {
            f"{index}.{name}": ThincWeight.of(node, name)
            for index, node in enumerate(self.model.walk())
            for name in node.param_names
            if node.has_param(name)
        }
        return self.held

    def is_built(self) -> bool:
        nodes = self.model.walk()
        self._was_built = self._was_built or all(
            node.has_param(name) for node in nodes for name in node.param_names
        )
        return self._was_built

    def build(self, inputs: Inputs) -> None:
        self.model.initialize(X=_only_argument(inputs))
        self._was_built = True

    def entry_point(self) -> Callable[..., Any]:
        return lambda X: None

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
        self, arrays: Arrays, backprop: Any, call: Call, result: Result, weights: list[ThincWeight]
    ) -> None:
        self.arrays, self.backprop, self.call, self.weights = arrays, backprop, call, weights
        self.outputs, self.structure, self.sample = list(result.leaves), result.structure, Sample(weights)

    def __call__(self, cotangents: Gradients, wanted: Sequence[bool], retain: bool) -> Gradients:
        if self.backprop is None:
            raise UnsupportedOperationError(
                "the backward of a Thinc model runs only once. Call forward again"
            )
        self.sample.check()
        backprop, self.backprop = self.backprop, None
        dy = [self._filled(y, array) for y, array in zip(self.outputs, cotangents)]
        # Thinc adds to the gradients that its model stores, so the user's are put aside.
        before = [weight.swap_gradient(None) for weight in self.weights]
        try:
            dx = backprop(self.structure.unflatten(dy).y)
        finally:
            found = {weight: weight.swap_gradient(held) for weight, held in zip(self.weights, before)}
        slots: list[Slot | None] = [None] * len(self.call.leaves)
        for index, flag in zip(self.call.tracked, wanted):
            slots[index] = Slot(as_value(self.call.leaves[index])) if flag else None
        given = dict(seeds_for([[dx], None, None], slots, self.call.structure, "dx")) if any(slots) else {}
        inputs = [
            given[slot].array if (slot := slots[index]) in given else None for index in self.call.tracked
        ]
        return inputs + [found[weight] for weight in self.call.weights]  # type: ignore[index]

    def _filled(self, y: Any, gradient: Array | None) -> Any:
        """Thinc's containers need their lengths in the gradient too."""
        if gradient is not None:
            return self.arrays.xp.ascontiguousarray(gradient)
        return self.arrays.xp.zeros_like(y) if arrays_of(y) and y.dtype.kind == "f" else y


class ThincShim(Shim):
    """A `thinc.api.Model`."""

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
        y, backprop = self.guest.model(_only_argument(call.structure.unflatten(leaves)), call.mode.training)
        result = Result(*trees.flatten(Outputs(y)))
        if not (call.tracked or call.weights):
            return result
        return result._replace(pullback=ThincPullback(self.arrays, backprop, call, result, call.parameters))  # type: ignore[arg-type]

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
