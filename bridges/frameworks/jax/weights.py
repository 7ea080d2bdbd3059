"""JAX's arrays as weights. They are immutable, so a weight is whatever holds the current one."""

from typing import Any

import jax
import numpy as np

from bridges.arrays.framework import Array
from bridges.autodiff.weights import Weight
from bridges.frameworks.jax.arrays import ARRAYS


def is_key(array: Any) -> bool:
    return bool(jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key))


def as_data(array: Array) -> Array:
    """A random key as its integers, which can be converted and saved."""
    return array if isinstance(array.dtype, np.dtype) else jax.random.key_data(array)


def like(data: Array, original: Array) -> Array:
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(original)) if is_key(original) else data


class KerasVariable(Weight):
    arrays = ARRAYS

    def read(self) -> Array:
        return self.holder.value

    def bind(self, array: Array) -> None:
        # `assign` would put the array back on the variable's old device.
        self.holder._value = array


def weight_for_variable(variable: Any) -> Weight:
    """The handle for a Keras variable on this backend."""
    return KerasVariable.of(variable)
