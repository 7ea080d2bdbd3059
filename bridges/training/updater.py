"""Applies an update rule to the weights of one framework."""

import functools
import math
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import repeat
from operator import attrgetter
from typing import Any

from bridges.arrays.dtypes import FLOAT32, DType
from bridges.arrays.framework import Array, Arrays
from bridges.arrays.registry import framework_named
from bridges.autodiff.values import zeros
from bridges.autodiff.weights import Box, Weight
from bridges.training.rules import Rule, Slots

# It takes the gradients, the learning rate and the number of the step, counted from 1.
Update = Callable[[list[Array], float, int], None]

_placement, _gradient = attrgetter("placement"), attrgetter("gradient")


@dataclass(eq=False)
class State:
    """What an optimizer keeps for one weight. As in torch, `step` counts that weight's own updates."""

    place: tuple[Arrays, str, DType]
    slots: dict[str, Weight]
    step: int = 0


def average_dtype(dtype: DType) -> DType:
    """In half precision, a moving average would round each small change away."""
    return FLOAT32 if dtype.itemsize < 4 else dtype


def set_all(objects: Iterable[object], attribute: str, values: Iterable[object]) -> None:
    """Set one attribute of many objects, at the speed of C."""
    deque(map(setattr, objects, repeat(attribute), values), maxlen=0)


class Updater:
    """Does the arithmetic for some weights of one framework, device and dtype.

    The base class runs the formulas in `rules` eagerly. A framework overrides what it can do faster.
    """

    has_complex_adam = False

    def __init__(self, weights: list[Weight]) -> None:
        self.weights, self.arrays = weights, weights[0].arrays

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Compile a function from arrays to a list of them."""
        return function

    @staticmethod
    def compile_with_effects(function: Callable[..., Any]) -> Callable[..., Any]:
        """Compile any function, also one that assigns to variables."""
        return function

    @staticmethod
    def new_slot(weight: Weight) -> Weight:
        return Box(zeros(weight.arrays, weight.shape, weight.dtype, weight.device), weight.arrays)

    @staticmethod
    def set_gradients(weights: list[Weight], gradients: Iterable[Array | None]) -> None:
        set_all(weights, "gradient", gradients)

    def placement(self) -> object:
        """Return something that changes when one of the weights moves to another device or dtype."""
        return list(map(_placement, self.weights))

    def values(self) -> list[Array]:
        return [weight.read() for weight in self.weights]

    def gradients(self) -> list[Array]:
        if self._are_always_dense:
            return list(map(_gradient, self.weights))
        return [weight.dense_gradient() for weight in self.weights]

    @functools.cached_property
    def _are_always_dense(self) -> bool:
        return all(type(weight).densify is Weight.densify for weight in self.weights)

    def prepare(self, rule: Rule, states: list[State]) -> Update:
        """Return the function that updates the weights and these states of theirs."""

        def update(gradients: list[Array], lr: float, step: int) -> None:
            scalars = rule.scalars(lr, step)
            for weight, gradient, state in zip(self.weights, gradients, states):
                slots = {name: slot.read() for name, slot in state.slots.items()}
                param, slots = self.apply(rule, weight.read(), gradient, slots, scalars)
                weight.write(self.arrays.plain(param))
                for name, array in slots.items():
                    state.slots[name].bind(self.arrays.plain(array))

        return update

    def norm(self, gradients: list[Array]) -> float:
        return math.sqrt(self._squared_norm(*gradients)[0])

    def scaled(self, gradients: list[Array], factor: float) -> list[Array]:
        return list(self._scaled(self.number(factor), *gradients))

    def averaged(self, averages: list[Array], values: list[Array], share: float) -> list[Array]:
        """Return new averages, in which `values` have this share."""
        return list(self._averaged(self.number(share), *averages, *values))

    def number(self, number: float) -> Any:
        """Return a number in the form that `compile` does not take for a constant."""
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
            return [average + self.times(self.widened(value) - average, share) for average, value in pairs]

        return self.compile(averaged)

    def times(self, x: Array, number: Any) -> Array:
        return x * number

    def cast(self, x: Array, dtype: Any) -> Array:
        return x.astype(dtype)

    def widened(self, x: Array) -> Array:
        """Return `x` with 32 bits at least. In half precision, squares overflow early and epsilon is zero."""
        return self.cast(x, "float32") if self.arrays.dtype(x).itemsize < 4 else x

    def apply(
        self, rule: Rule, param: Array, gradient: Array, slots: Slots, scalars: Any
    ) -> tuple[Array, Slots]:
        """Apply the rule's formula, in float32 at least."""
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
