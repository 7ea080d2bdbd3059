"""JAX's arrays as weights. They are immutable, so a weight is whatever holds the current one."""

import functools
import weakref
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import jax
import numpy as np

from bridges.arrays.framework import Array
from bridges.autodiff.weights import Weight
from bridges.frameworks.jax import internals
from bridges.frameworks.jax.arrays import ARRAYS
from bridges.frameworks.keras.switches import SwitchedWeight

_GRADIENT, _SHARDING = attrgetter("gradient"), attrgetter(internals.SHARDING)
_sums = jax.jit(functools.partial(jax.tree.map, jax.numpy.add))


def is_key(array: Any) -> bool:
    return bool(jax.numpy.issubdtype(array.dtype, jax.dtypes.prng_key))


def as_data(array: Array) -> Array:
    """Return a random key as its integers, which can be converted and saved. Other arrays stay as they are."""
    return array if isinstance(array.dtype, np.dtype) else internals.key_data(array)


def like(data: Array, original: Array) -> Array:
    """Undo `as_data`, if `original` is a random key."""
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(original)) if is_key(original) else data


def with_values(leaf: Any) -> Any:
    """Return ones in place of a tracer, for the call that creates a model's weights."""
    return jax.numpy.ones(leaf.shape, leaf.dtype) if isinstance(leaf, jax.core.Tracer) else leaf


class JaxWeight(Weight):
    """A weight that is reached through two functions, which need no Python frame in the usual case.

    Attributes:
        stored: Returns the array as the model has it. Unlike `read`, it leaves a random key as it is.
        private_gradient: Returns the gradient if a compiled pass made it for this weight alone, and nobody
            has asked for it since. A step may then reuse its memory.
    """

    arrays = ARRAYS
    stored: Callable[[], Array]
    private_gradient: Callable[[], object] = staticmethod(tuple)

    def dense_gradient(self) -> Array:
        self.private_gradient = tuple
        return self.gradient

    @classmethod
    def add_gradients(cls, weights: list[Any], gradients: list[Array]) -> None:
        if len(set(map(_SHARDING, gradients))) > 1:  # `jit` refuses arrays on two devices.
            return super().add_gradients(weights, gradients)
        for weight, total in zip(weights, _sums(list(map(_GRADIENT, weights)), gradients)):
            weight.private_gradient, weight.gradient = weakref.ref(total), total

    def connect(self, get: Callable[[], Array], put: Callable[[Array], None]) -> None:
        self.stored, self._put = get, put
        if is_key(get()):
            vars(self).pop("read", None), vars(self).pop("bind", None)
        else:
            vars(self).update(read=get, bind=put)

    def connect_to_field(self, name: str) -> None:
        get, put = (functools.partial(access, self.holder, name) for access in (getattr, object.__setattr__))
        self.connect(get, put)

    def read(self) -> Array:
        return as_data(self.stored())

    def bind(self, array: Array) -> None:
        self._put(like(array, self.stored()))


class _Cell:
    def __init__(self, array: Array) -> None:
        self.array = array


class Leaf(JaxWeight):
    """One array of a tree that the user gave. The wrapper holds it, since the tree cannot change."""

    trainable = False
    placement = property(attrgetter("holder.array.aval.dtype", "holder.array.sharding"))

    def __init__(self, array: Array, is_parameter: bool, is_seed: bool = False) -> None:
        super().__init__(_Cell(array))
        self.connect_to_field("array")
        self.is_parameter, self.is_seed = is_parameter and not is_key(array), is_seed
        self.trainable = self.is_parameter and self._is_float

    def clone(self) -> "Leaf":
        twin = Leaf(self.stored(), self.is_parameter, self.is_seed)
        twin.gradient = self.dense_gradient()
        return twin


class KerasVariable(JaxWeight, SwitchedWeight):
    def __init__(self, holder: Any) -> None:
        self.holder = holder
        # `assign` would put an array back on the variable's old device. A hosted model's variable needs it.
        if internals.KERAS_VALUE in vars(holder) and internals.has_value_in(holder, internals.KERAS_VALUE):
            self.connect_to_field(internals.KERAS_VALUE)
        else:
            self.connect(functools.partial(getattr, holder, "value"), holder.assign)
        super().__init__(holder)


def weight_for_variable(variable: Any) -> Weight:
    """Return the handle for a Keras variable on this backend."""
    return KerasVariable.of(variable)
