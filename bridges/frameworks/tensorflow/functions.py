"""Graph functions with the least overhead for each call."""

import math
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import tensorflow as tf

# Not public. A concrete function's own call, which matches the arguments to its signature anew, takes
# several times as long, and cannot run on other captures than those that it was traced with.
from tensorflow.python.eager.context import context
from tensorflow.python.eager.execute import quick_execute
from tensorflow.python.eager.polymorphic_function.atomic_function import InterpolateRuntimeError

from bridges.arrays.framework import Array

# Up to this many entries in a tensor, handing operations to a pool of threads costs more than it gains.
SMALL = 2**14
_ASSUMED_SIZE = 32  # of an open axis
_READS = ("ReadVariableOp", "ResourceGather", "VariableShape")


class Graph:
    """A traced function of flat tensors. No gradient tape follows its calls.

    Args:
        may_fail: False for our own functions, which no values can make fail.

    Attributes:
        captures: The tensors and variables that it reads from outside.
    """

    def __init__(self, function: Callable[..., Any], specs: Sequence[Any], may_fail: bool = True) -> None:
        self.concrete = tf.function(function, autograph=False).get_concrete_function(*specs)
        self.captures = list(self.concrete.captured_inputs)
        self._atomic, graph = self.concrete.inference_fn, self.concrete.graph
        self._name, self._count = self._atomic.name, len(self._atomic.function_type.flat_outputs)
        usual = context().function_call_options.as_attrs()
        self._options = self._usual = tuple(chain(*usual.items()))
        # This executor's errors do not say which operation failed, so a failed call must be safe to repeat.
        self._repeats = _is_small(graph) and _only_reads(graph)
        if self._repeats or (not may_fail and _is_small(graph)):
            self._options = tuple(chain(*(usual | {"executor_type": "SINGLE_THREADED_EXECUTOR"}).items()))

    def __call__(
        self, arguments: Sequence[Array], captures: Sequence[Array] | None = None
    ) -> Sequence[Array]:
        inputs = [*arguments, *(self.captures if captures is None else captures)]
        try:
            return quick_execute(self._name, self._count, inputs, self._options, context()) or ()
        except tf.errors.OpError:
            with InterpolateRuntimeError(self._atomic):  # adds where the failing operation was written
                if self._repeats:
                    quick_execute(self._name, self._count, inputs, self._usual, context())
                raise


def _only_reads(graph: Any) -> bool:
    return not any(op.op_def.is_stateful and op.type not in _READS for op in graph.get_operations())


def _is_small(graph: Any) -> bool:
    """Whether the graph is a plain row of small operations on the host, with no calls, loops or callbacks."""
    operations = graph.get_operations()
    shapes = [tensor.shape for operation in operations for tensor in operation.outputs]
    return (
        len(tf.config.list_logical_devices()) == 1
        and not any(
            a.type in ("func", "list(func)") or a.name == "token" for op in operations for a in op.op_def.attr
        )
        and all(s.rank is not None and math.prod(n or _ASSUMED_SIZE for n in s) <= SMALL for s in shapes)
    )
