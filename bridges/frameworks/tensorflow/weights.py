"""TensorFlow's variables."""

import functools
from typing import Any

from bridges.arrays.dtypes import DIFFERENTIABLE, DType
from bridges.arrays.framework import Array
from bridges.frameworks.tensorflow.arrays import ARRAYS, device_of
from bridges.models.weights import Weight


class TensorFlowWeight(Weight):
    """A read shares the variable's buffer. While it is held, TensorFlow writes to a new one."""

    arrays = ARRAYS

    def __init__(self, holder: Any) -> None:
        super().__init__(holder)
        self.is_parameter = holder.trainable
        self._is_float = self.dtype in DIFFERENTIABLE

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


def weight_for_variable(variable: Any) -> Weight:
    """The handle for a Keras variable on this backend."""
    return TensorFlowWeight.of(variable.value)
