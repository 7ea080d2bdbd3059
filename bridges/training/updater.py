"""Applies an update rule to the weights of one framework."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from bridges.arrays.framework import Array, Arrays
from bridges.arrays.memory import HostArray
from bridges.arrays.registry import framework_named, frameworks_of
from bridges.autodiff.values import zeros
from bridges.autodiff.weights import Box, Weight
from bridges.errors import ArgumentError, CheckpointError
from bridges.training.rules import Rule, Slots


@dataclass(eq=False)
class State:
    """What an optimizer keeps for one weight. As in torch, `step` counts that weight's own updates."""

    place: tuple[Any, ...]
    slots: dict[str, Weight]
    step: int = 0


class Updater:
    """Runs the formulas in `rules` eagerly. A framework overrides what its own optimizers can do."""

    has_complex_adam = False

    def __init__(self, arrays: Arrays) -> None:
        self.arrays = arrays

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """For a function from arrays to a list of them."""
        return function

    def compile_with_effects(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """For any function, also one that assigns to variables."""
        return function

    def new_slot(self, weight: Weight) -> Weight:
        return Box(zeros(self.arrays, weight.shape, weight.dtype, weight.device), self.arrays)

    def update(
        self, rule: Rule, weights: list[Weight], gradients: list[Array], states: list[State], lr: float
    ) -> None:
        """Update weights that have one device, dtype and step count. `step` includes this update."""
        scalars = rule.scalars(lr, states[0].step)
        for weight, gradient, state in zip(weights, gradients, states):
            slots = {name: slot.read() for name, slot in state.slots.items()}
            self.store(weight, state, *self.apply(rule, weight.read(), gradient, slots, scalars))

    def store(self, weight: Weight, state: State, param: Array, slots: Mapping[str, Array]) -> None:
        weight.write(self.arrays.plain(param))
        for name, array in slots.items():
            state.slots[name].bind(self.arrays.plain(array))

    def norm(self, gradients: list[Array]) -> float:
        return math.sqrt(self._squared_norm(*gradients)[0])

    def scaled(self, gradients: list[Array], factor: float) -> list[Array]:
        return list(self._scaled(self.number(factor), *gradients))

    def averaged(self, averages: list[Array], values: list[Array], share: float) -> list[Array]:
        """New averages, in which `values` have this share."""
        return list(self._averaged(self.number(share), *averages, *values))

    def number(self, number: float) -> Any:
        """A number in the form that `compile` does not take for a constant."""
        return number

    @functools.cached_property
    def _squared_norm(self) -> Callable[..., Any]:
        xp = self.arrays.xp
        return self.compile(lambda *arrays: [sum(xp.sum(xp.square(self.widened(abs(x)))) for x in arrays)])

    @functools.cached_property
    def _scaled(self) -> Callable[..., Any]:
        return self.compile(lambda factor, *arrays: [self.times(x, factor) for x in arrays])

    @functools.cached_property
    def _averaged(self) -> Callable[..., Any]:
        def averaged(share: Any, *arrays: Array) -> list[Array]:
            pairs = zip(arrays, arrays[len(arrays) // 2 :])
            return [average + self.times(value - average, share) for average, value in pairs]

        return self.compile(averaged)

    def times(self, x: Array, number: Any) -> Array:
        return x * number

    def cast(self, x: Array, dtype: Any) -> Array:
        return x.astype(dtype)

    def widened(self, x: Array) -> Array:
        """In half precision, squares overflow early and epsilon is zero."""
        return self.cast(x, "float32") if self.arrays.dtype(x).itemsize < 4 else x

    def apply(
        self, rule: Rule, param: Array, gradient: Array, slots: Slots, scalars: Any
    ) -> tuple[Array, Slots]:
        """The rule's formula, in float32 at least."""
        wide = {name: self.widened(slot) for name, slot in slots.items()}
        updated, wide = rule.apply(self.arrays.xp, self.widened(param), self.widened(gradient), wide, scalars)
        if self.arrays.dtype(param).itemsize >= 4:
            return updated, wide
        return self.cast(updated, param.dtype), {
            name: self.cast(slot, param.dtype) for name, slot in wide.items()
        }


@functools.cache
def updater_class(arrays: Arrays) -> type[Updater]:
    framework = framework_named(arrays.name)
    return (
        getattr(framework.load("optimizers"), "UPDATER", Updater) if framework.has("optimizers") else Updater
    )


class NativeOptimizer:
    """A stage's own optimizer."""

    knows_its_parameters = False  # if so, one step serves all the stages that share it

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer

    def step(self, weights: Mapping[str, Weight]) -> None:
        """Apply the gradients of the stage's parameters. Some of them may have none."""
        raise NotImplementedError

    def state(self, weights: Mapping[str, Weight]) -> dict[str, Array]:
        raise NotImplementedError

    def load(self, weights: Mapping[str, Weight], state: Mapping[str, HostArray]) -> None:
        """Take over what `state` gave, or raise `CheckpointError` before changing anything."""
        raise NotImplementedError

    def check(self, found: Mapping[str, HostArray], expected: Mapping[str, Any]) -> None:
        for name in sorted(found.keys() | expected.keys()):
            if name not in found or name not in expected or found[name].shape != tuple(expected[name].shape):
                raise CheckpointError(f"the entry {name!r} does not fit this stage's own optimizer")


def adopt_optimizer(optimizer: Any) -> NativeOptimizer:
    for framework in frameworks_of(type(optimizer)):
        if framework.has("optimizers") and (native := framework.load("optimizers").adopt(optimizer)):
            return native  # type: ignore[no-any-return]
    raise ArgumentError(
        f"optimizer= takes an optimizer of torch, Keras, optax, Paddle or Thinc, not a {type(optimizer).__name__}"
    )
