"""One traced update for all of a step's TensorFlow variables.

Keras's optimizers differ from torch's in epsilon, momentum and decay, so Adam calls the fused kernel
that lies under them, with the bias corrections worked out beforehand.
"""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import tensorflow as tf

from bridges.arrays.crossing import from_host
from bridges.arrays.framework import Array, Arrays
from bridges.autodiff.weights import Weight
from bridges.frameworks.tensorflow.arrays import ARRAYS, device_name
from bridges.frameworks.tensorflow.functions import Graph
from bridges.frameworks.tensorflow.weights import TensorFlowWeight
from bridges.models.traces import remembered
from bridges.training.rules import AdamRule, Rule, descent_gradient
from bridges.training.updater import State, Update, Updater


class TensorFlowUpdater(Updater):
    def __init__(self, arrays: Arrays) -> None:
        super().__init__(arrays)
        self._updates: dict[Hashable, Graph] = {}

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        graphs: dict[Hashable, Graph] = {}

        def call(*tensors: Array) -> Any:
            kinds = tuple([(tuple(x.shape), x.dtype, x.device) for x in tensors])
            specs = map(tf.TensorSpec.from_tensor, tensors)
            return remembered(graphs, kinds, lambda: Graph(function, list(specs)))(tensors)

        return call

    def compile_with_effects(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return tf.function(function, autograph=False)  # type: ignore[no-any-return]

    def number(self, number: float) -> Any:
        return from_host(number, ARRAYS, "cpu")

    def times(self, x: Array, number: Any) -> Array:
        return x * tf.cast(number, x.dtype)

    def cast(self, x: Array, dtype: Any) -> Array:
        return tf.cast(x, dtype)

    def new_slot(self, weight: Weight) -> Weight:
        with tf.device(device_name(weight.device)):
            return TensorFlowWeight(tf.Variable(tf.zeros(weight.shape, weight.holder.dtype), trainable=False))

    def placements(self, weights: list[Weight]) -> None:
        """A variable never leaves its device or dtype."""

    def prepare(self, rule: Rule, weights: list[Weight], states: list[State]) -> Update:
        def traced(scalars: Array, *gradients: Array) -> None:
            numbers = tf.unstack(tf.cast(scalars, self.widened(gradients[0]).dtype))
            for weight, gradient, state in zip(weights, gradients, states):
                slots = {name: slot.holder for name, slot in state.slots.items()}
                _update(self, rule, weight.holder, gradient, slots, numbers)

        specs = [tf.TensorSpec([len(rule.scalars(0, 1))], tf.float64)]
        specs += [tf.TensorSpec(weight.shape, weight.holder.dtype) for weight in weights]
        graph = remembered(self._updates, tuple(states), lambda: Graph(traced, specs, may_fail=False))

        def update(gradients: list[Array], lr: float, step: int) -> None:
            graph([from_host(np.array(rule.scalars(lr, step), "float64"), ARRAYS, "cpu"), *gradients])

        return update


def _update(
    updater: Updater, rule: Rule, variable: Any, gradient: Array, slots: dict[str, Any], scalars: list[Array]
) -> None:
    # The kernel works out 1 - beta in the variable's dtype, which half precision cannot.
    if isinstance(rule, AdamRule) and not rule.amsgrad and variable.dtype.size >= 4:
        size, epsilon, keep = scalars
        gradient = descent_gradient(rule, variable, gradient)
        if rule.decoupled_decay:
            variable.assign(variable * keep)
        zero, beta1, beta2 = (tf.constant(number, variable.dtype) for number in (0, *rule.betas))
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=slots["exp_avg"].handle,
            v=slots["exp_avg_sq"].handle,
            beta1_power=zero,
            beta2_power=zero,
            lr=size,
            beta1=beta1,
            beta2=beta2,
            epsilon=epsilon,
            grad=gradient,
        )
        return
    values = {name: slot.value() for name, slot in slots.items()}
    param, values = updater.apply(rule, variable.value(), gradient, values, scalars)
    variable.assign(param)
    for name, value in values.items():
        slots[name].assign(value)


def adopt(optimizer: object) -> None:
    return None


UPDATER = TensorFlowUpdater
