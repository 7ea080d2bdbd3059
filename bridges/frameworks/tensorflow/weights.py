"""TensorFlow's variables."""

import functools
from typing import Any

import tensorflow as tf

from bridges.arrays.dtypes import DType, is_differentiable
from bridges.arrays.framework import Array
from bridges.frameworks.tensorflow.arrays import ARRAYS, device_of
from bridges.frameworks.tensorflow.functions import call_concrete, concrete
from bridges.models.weights import Weight


class TensorFlowWeight(Weight):
    """A read shares the variable's buffer. While it is held, TensorFlow writes to a new one."""

    arrays = ARRAYS
    _exchange: tuple[list[Weight], Any] | None = None

    def __init__(self, holder: Any) -> None:
        super().__init__(holder)
        self.is_parameter = holder.trainable
        self._is_float = is_differentiable(self.dtype)

    @property
    def trainable(self) -> bool:
        return self.is_parameter and self._is_float and (self.switch is None or self.switch.trainable)

    @functools.cached_property
    def dtype(self) -> DType:
        return ARRAYS.dtype(self.holder)

    @functools.cached_property
    def device(self) -> str:
        return device_of(self.holder.device)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.holder.shape if self.holder.shape.is_fully_defined() else self.read().shape)

    def read(self) -> Array:
        return self.holder.value()

    def bind(self, array: Array) -> None:
        self.holder.assign(array, read_value=False)

    @classmethod
    def exchange(cls, weights: list[Any], arrays: list[Array]) -> list[Array]:
        """One call of a graph costs as much as two or three eager operations."""
        first = weights[0]
        if first._exchange is None or first._exchange[0] != weights[1:]:
            variables = [weight.holder for weight in weights]

            def exchange(*arrays: Array) -> list[Array]:
                previous = [variable.value() for variable in variables]
                for variable, array in zip(variables, arrays):
                    variable.assign(array, read_value=False)
                return previous

            first._exchange = weights[1:], concrete(exchange, list(map(tf.TensorSpec.from_tensor, arrays)))
        function = first._exchange[1]
        return list(call_concrete(function, arrays, function.captured_inputs))


def weight_for_variable(variable: Any) -> Weight:
    """The handle for a Keras variable on this backend."""
    return TensorFlowWeight.of(variable.value)
