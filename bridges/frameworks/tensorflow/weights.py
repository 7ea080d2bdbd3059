"""TensorFlow's variables."""

import functools
from collections.abc import Hashable
from operator import attrgetter
from typing import Any

import tensorflow as tf

from bridges.arrays.dtypes import DType
from bridges.arrays.framework import Array
from bridges.autodiff.weights import Weight
from bridges.frameworks.keras.switches import SwitchedWeight
from bridges.frameworks.tensorflow.arrays import ARRAYS, device_of
from bridges.frameworks.tensorflow.functions import Graph, spec_of
from bridges.models.tracing.traces import remembered

_GRADIENT = attrgetter("gradient")


class TensorFlowWeight(SwitchedWeight):
    """A read shares the variable's buffer. While it is held, TensorFlow writes to a new one."""

    arrays = ARRAYS

    def __init__(self, holder: Any) -> None:
        super().__init__(holder, holder.trainable)
        self._reads: dict[tuple[Weight, ...], Graph] = {}
        self._exchanges: dict[tuple[Weight, ...], Graph] = {}  # The key is the rest of the group.
        self._sums: dict[tuple[Weight, ...], Graph | None] = {}

    @functools.cached_property
    def placement(self) -> Hashable:
        return self.device, self.dtype

    @functools.cached_property
    def dtype(self) -> DType:
        return ARRAYS.dtype(self.holder)

    @functools.cached_property
    def device(self) -> str:
        return device_of(self.holder.device)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.read().shape) if self._fixed_shape is None else self._fixed_shape

    @functools.cached_property
    def _fixed_shape(self) -> tuple[int, ...] | None:
        return tuple(self.holder.shape) if self.holder.shape.is_fully_defined() else None

    def read(self) -> Array:
        return self.holder.value()

    def bind(self, array: Array) -> None:
        self.holder.assign(array, read_value=False)

    @classmethod
    def read_all(cls, weights: list[Any]) -> list[Array]:
        if _is_one_plain_variable(weights):
            return [_read_uncopied(weights[0].holder)]
        return list(remembered(weights[0]._reads, tuple(weights[1:]), lambda: _read_graph(weights))(()))

    @classmethod
    def exchange(cls, weights: list[Any], arrays: list[Array]) -> list[Array]:
        """Use one graph for all, since its call costs only as much as one or two eager operations."""
        if _is_one_plain_variable(weights):
            return super().exchange(weights, arrays)
        graph = remembered(weights[0]._exchanges, tuple(weights[1:]), lambda: _exchange_graph(weights))
        return list(graph(arrays))

    @classmethod
    def add_gradients(cls, weights: list[Any], gradients: list[Array]) -> None:
        sums, rest = weights[0]._sums, tuple(weights[1:])
        if rest not in sums:  # A model that uses other weights in each pass is not worth a trace.
            remembered(sums, rest, lambda: None)
            return super().add_gradients(weights, gradients)
        graph = sums[rest] = sums[rest] or _sum_graph(weights)
        for weight, total in zip(weights, graph([*map(_GRADIENT, weights), *gradients])):
            weight.gradient = total


def _is_one_plain_variable(weights: list[Any]) -> bool:
    """A mirror gives a new copy at each eager read, which a host would take for a move. A graph sees its buffer."""
    return len(weights) == 1 and not hasattr(weights[0].holder, "peek")


def _read_uncopied(variable: tf.Variable) -> Array:
    """After one sparse read, TensorFlow would copy the variable at every later read and assignment."""
    with tf.device(variable.device):
        tf.raw_ops.DisableCopyOnRead(resource=variable.handle)
    return variable.value()


def _read_graph(weights: list[Weight]) -> Graph:
    variables = [weight.holder for weight in weights]
    return Graph(lambda: list(map(_read_uncopied, variables)), (), only_moves=True)


def _exchange_graph(weights: list[Weight]) -> Graph:
    variables = [weight.holder for weight in weights]

    def exchange(*arrays: Array) -> list[Array]:
        previous = [variable.value() for variable in variables]
        for variable, array in zip(variables, arrays):
            variable.assign(array, read_value=False)
        return previous

    return Graph(exchange, map(spec_of, variables), only_moves=True)


def _sum_graph(weights: list[Weight]) -> Graph:
    specs = [spec_of(weight.holder) for weight in weights]
    return Graph(lambda *terms: list(map(tf.add, terms, terms[len(specs) :])), 2 * specs, may_fail=False)


def weight_for_variable(variable: Any) -> Weight:
    """Return the handle for a Keras variable on this backend."""
    return TensorFlowWeight.of(variable.value)
