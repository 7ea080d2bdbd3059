"""Calls Python from a graph."""

from collections.abc import Callable, Sequence

import tensorflow as tf

from bridges.frameworks.tensorflow import internals
from bridges.hosts.exporting import CANNOT_EXPORT

_GRADIENT = "BridgesHostedModel"


def call_python(
    function: Callable[..., Sequence[tf.Tensor]], tensors: Sequence[tf.Tensor], dtypes: Sequence[tf.DType]
) -> list[tf.Tensor]:
    """Add a callback to the graph. Unlike `tf.numpy_function`, it leaves tensors on their device.

    The callback has no GPU kernel for int32, so such tensors go through it as int64.
    """
    internals.forbid_saving(tf.compat.v1.get_default_graph(), CANNOT_EXPORT)
    inputs = [index for index, x in enumerate(tensors) if x.dtype == tf.int32]
    outputs = [index for index, dtype in enumerate(dtypes) if dtype == tf.int32]

    def on_wide(*wide: tf.Tensor) -> list[tf.Tensor]:
        return _cast(function(*_cast(wide, inputs, tf.int32)), outputs, tf.int64)

    # A tensor that a tape follows would make the callback keep its last arguments for a gradient of its own.
    given = list(map(tf.stop_gradient, _cast(tensors, inputs, tf.int64)))
    results = tf.py_function(on_wide, given, [tf.int64 if dtype == tf.int32 else dtype for dtype in dtypes])
    return _cast(results, outputs, tf.int32)


def with_gradient(
    outputs: list[tf.Tensor], sources: Sequence[tf.Tensor], gradient: Callable[..., list[tf.Tensor | None]]
) -> list[tf.Tensor]:
    """Return the outputs, for which `gradient` gives the gradients of the sources.

    `tf.custom_gradient` would keep the function, and so the model, in a global table for good.
    """
    graph = tf.compat.v1.get_default_graph()
    with graph.gradient_override_map({"IdentityN": _GRADIENT}):
        linked = tf.identity_n([*outputs, *sources])
    linked[0].op.bridges_gradient = gradient, len(outputs)
    return list(linked[: len(outputs)])


@tf.RegisterGradient(_GRADIENT)
def _gradient(operation: tf.Operation, *cotangents: tf.Tensor | None) -> list[tf.Tensor | None]:
    gradient, count = operation.bridges_gradient
    return [*[None] * count, *gradient(*cotangents[:count])]


def _cast(tensors: Sequence[tf.Tensor], positions: list[int], dtype: tf.DType) -> list[tf.Tensor]:
    tensors = list(tensors)
    for position in positions:
        tensors[position] = tf.cast(tensors[position], dtype)
    return tensors
