"""A step inside TensorFlow's autograd, for `as_keras`."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from bridges.arrays.dtypes import is_differentiable
from bridges.frameworks.tensorflow.arrays import ARRAYS, NUMPY_DTYPES
from bridges.hosts.delivery import hand_over
from bridges.hosts.hosting import in_another_thread
from bridges.hosts.saved import TICKET, PassStore, SavedForward, SavedGradient
from bridges.hosts.shapes import Spec
from bridges.hosts.steps import Step


def call_python(function: Callable[..., Any], tensors: Sequence[Any], dtypes: Sequence[Any]) -> Any:
    """Unlike `tf.numpy_function`, this leaves tensors on their device. Its own gradient is never used."""
    if tf.executing_eagerly():
        return in_another_thread(function, *tensors)
    return tf.py_function(as_written(function), tensors, dtypes)


def _spread(tensors: Sequence[Any], pattern: Sequence[Any]) -> list[Any]:
    remaining = iter(tensors)
    return [None if item is None else next(remaining) for item in pattern]


def _gradient_spec(x: Any) -> Spec | None:
    dtype = None if x is None else NUMPY_DTYPES.get(x.dtype)
    return Spec(tuple(x.shape), dtype) if dtype is not None and is_differentiable(dtype) else None


def call_step(step: Step, arrays: list[Any], specs: Sequence[Spec | None]) -> list[Any]:
    given = [None if x is None else tf.convert_to_tensor(x) for x in arrays]
    shapes = list(map(_gradient_spec, given))
    pattern = [None if x is None else True for x in given]
    kept = SavedForward(step, tuple(map(bool, shapes)), PassStore())
    # A graph's backward is traced before its forward runs. Eagerly, the mode is the only hint.
    kept.is_needed = tf.executing_eagerly() and step.training
    present = [spec for spec in (*specs, TICKET) if spec]

    def compute(*tensors: Any) -> list[Any]:
        primals = _spread(tensors, pattern)
        results = hand_over(
            kept.evaluate(primals, (False,) * len(primals)), ARRAYS, [None] * (len(specs) + 1)
        )
        return [
            tf.zeros_like(primals[index]) if value is None else tf.cast(value, spec.dtype)
            for index, (value, spec) in enumerate(zip(results, (*specs, TICKET)))
            if spec
        ]

    @tf.custom_gradient
    def differentiable(*tensors: Any) -> Any:
        *outputs, ticket = call_python(compute, tensors, [tf.as_dtype(spec.dtype) for spec in present])
        for output, spec in zip((*outputs, ticket), present):
            output.set_shape(spec.shape)

        def backward(*cotangents: Any) -> list[Any]:
            kept.is_needed = True
            dense = [c if is_differentiable(spec.dtype) else None for c, spec in zip(cotangents, present)]
            arguments = [*_spread(tensors, pattern), *_spread(dense, specs), *_spread(outputs, specs), ticket]
            gradients = call_step(SavedGradient(kept), arguments, shapes)
            return [gradient for gradient, is_given in zip(gradients, pattern) if is_given]

        return outputs, backward

    return _spread(differentiable(*(x for x in given if x is not None)), specs)


def with_values(function: Callable[..., None], tensors: Sequence[Any]) -> None:
    """Call `function` with the tensors' values, now or when their graph runs."""
    call_python(function, list(map(tf.convert_to_tensor, tensors)), [])


def trace_position() -> tuple[object, int] | None:
    """The graph that is being traced, and a number that grows with each of its operations."""
    if tf.executing_eagerly():
        return None
    graph = tf.compat.v1.get_default_graph()
    return weakref.ref(graph), graph.version


def is_eager(inputs: Sequence[Any]) -> bool:
    return bool(tf.executing_eagerly())


as_written = tf.autograph.experimental.do_not_convert
outside_traces = in_another_thread
