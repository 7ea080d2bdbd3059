"""A step inside TensorFlow's autograd, for `as_keras`. Backward runs the pass again, with the same key."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from bridges.arrays.dtypes import is_differentiable
from bridges.frameworks.tensorflow.arrays import ARRAYS, NUMPY_DTYPES
from bridges.models.hosting import Gradient, Spec, Step, in_another_thread
from bridges.models.values import as_value


def call_python(function: Callable[..., Any], tensors: Sequence[Any], dtypes: Sequence[Any]) -> Any:
    """Unlike `tf.numpy_function`, this copies nothing. Its own gradient is never used."""

    isolated = functools.partial(in_another_thread, function)
    return (
        isolated(*tensors)
        if tf.executing_eagerly()
        else tf.py_function(as_written(isolated), tensors, dtypes)
    )


def call_step(step: Step, arrays: list[Any], specs: Sequence[Spec | None]) -> list[Any]:
    present = [spec for spec in specs if spec]

    def spread(tensors: Sequence[Any], pattern: Sequence[Any]) -> list[Any]:
        remaining = iter(tensors)
        return [None if item is None else next(remaining) for item in pattern]

    def compute(*tensors: Any) -> list[Any]:
        given = spread(tensors, arrays)
        results = step.evaluate(given, (False,) * len(given))[0]
        values = [None if result is None else as_value(result) for result in results]
        return [
            tf.zeros_like(given[index])
            if value is None
            else value.give(ARRAYS, ARRAYS.home(value.device), spec.dtype)
            for index, (value, spec) in enumerate(zip(values, specs))
            if spec
        ]

    @tf.custom_gradient
    def differentiable(*tensors: Any) -> Any:
        outputs = call_python(compute, tensors, [tf.as_dtype(spec.dtype) for spec in present])
        for output, spec in zip(outputs, present):
            output.set_shape(spec.shape)

        def backward(*cotangents: Any) -> list[Any]:
            primals = spread(tensors, arrays)
            wanted = tuple(x is not None and is_differentiable(NUMPY_DTYPES.get(x.dtype)) for x in primals)
            dense = [
                tf.convert_to_tensor(c) if c is not None and is_differentiable(spec.dtype) else None
                for c, spec in zip(cotangents, present)
            ]
            shapes = [
                Spec(tuple(x.shape), NUMPY_DTYPES[x.dtype]) if flag else None
                for x, flag in zip(primals, wanted)
            ]
            gradients = call_step(Gradient(step, wanted), primals + spread(dense, specs), shapes)
            return [gradient for gradient, x in zip(gradients, primals) if x is not None]

        return outputs, backward

    return spread(differentiable(*(tf.convert_to_tensor(x) for x in arrays if x is not None)), specs)


def with_value(function: Callable[[Any], None], tensor: Any) -> None:
    """Call `function` with the tensor's value, now or when its graph runs."""
    call_python(function, [tf.convert_to_tensor(tensor)], [])


def is_eager(inputs: Sequence[Any]) -> bool:
    return bool(tf.executing_eagerly())


as_written = tf.autograph.experimental.do_not_convert
outside_traces = in_another_thread
