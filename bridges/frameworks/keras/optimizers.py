"""A Keras optimizer as a stage's own."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import keras

from bridges.arrays.framework import Array
from bridges.autodiff.weights import Weight
from bridges.frameworks.keras import internals
from bridges.training.entries import Entry
from bridges.training.natives import NativeOptimizer, check_shapes
from bridges.training.updater import updater_class


class KerasOptimizer(NativeOptimizer):
    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        self._steps: dict[tuple[Weight, ...], Callable[..., Any]] = {}

    def _build(self, weights: Mapping[str, Weight]) -> None:
        if not self.optimizer.built:  # It is built for frozen parameters too, which may thaw.
            self.optimizer.build([_variable(weight) for weight in weights.values()])

    def step(self, weights: Mapping[str, Weight]) -> None:
        ready = tuple(
            weight for weight in weights.values() if weight.gradient is not None and weight.trainable
        )
        if not ready:
            return
        self._build(weights)
        if ready not in self._steps:
            arrays = ready[0].arrays
            apply = functools.partial(_apply, self.optimizer, [_variable(weight) for weight in ready])
            self._steps[ready] = updater_class(arrays).compile_with_effects(apply)
        self._steps[ready]([weight.dense_gradient() for weight in ready])

    def state(self, weights: Mapping[str, Weight]) -> dict[str, Array]:
        self._build(weights)
        return {str(index): variable for index, variable in enumerate(self.optimizer.variables)}

    def plan_load(self, weights: Mapping[str, Weight], state: Mapping[str, Entry]) -> Callable[[], None]:
        variables = self.state(weights)
        check_shapes(state, {name: variable.shape for name, variable in variables.items()})

        def load() -> None:
            for name, variable in variables.items():
                variable.assign(state[name].read())

        return load


def _variable(weight: Weight) -> Any:
    return weight.holder if weight.switch is None else weight.switch


def _apply(optimizer: Any, variables: list[Any], gradients: list[Array]) -> None:
    is_dynamic = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    if is_dynamic and keras.backend.backend() == "jax":
        # There its `apply` leaks tracers. For unscaled gradients, all that it does is to skip an overflow.
        if optimizer.check_finite(gradients):
            _apply(optimizer.inner_optimizer, variables, gradients)
        return
    # An optimizer with loss scaling divides what it is given, and our gradients come unscaled.
    if is_dynamic or optimizer.loss_scale_factor is not None:
        scale = optimizer.scale_loss(keras.ops.ones((), "float32"))
        if is_dynamic:  # Older releases leave the inner optimizer's own scaling on.
            scale = optimizer.inner_optimizer.scale_loss(scale)
        gradients = [
            gradient if variable.overwrite_with_gradient else keras.ops.multiply(gradient, scale)
            for gradient, variable in zip(gradients, variables)
        ]
    optimizer.apply(gradients, variables)


def constraint_reader(variables: list[Any]) -> Callable[[Any], object]:
    return internals.field_reader(variables, "constraint")


def adopt(optimizer: object) -> NativeOptimizer | None:
    return KerasOptimizer(optimizer) if isinstance(optimizer, keras.optimizers.Optimizer) else None
