"""Finds what a pass does besides computing: which variables it writes, and whether it draws numbers."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import tensorflow as tf

from bridges.frameworks.tensorflow import internals

_GLOBAL_DRAWS = ("Random", "TruncatedNormal", "Multinomial", "ParameterizedTruncatedNormal")
_SEEDED_DRAWS = ("Stateless", "Stateful", "Rng")
_NO_DRAWS = ("StatelessIf", "StatelessWhile", "StatelessCase", "StatefulPartitionedCall")
_WRITES = ("Assign", "Resource", "Rng", "Stateful", "Destroy", "EagerPyFunc")
_READS = ("ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape", "Identity")


def operation_types(graph: tf.Graph) -> set[str]:
    """Return the types of a graph's operations, and of those in the functions that it calls."""
    definition = graph.as_graph_def()
    bodies = (definition.node, *(function.node_def for function in definition.library.function))
    return {node.op for body in bodies for node in body}


def may_write(types: Iterable[str]) -> bool:
    """Whether any operation of these types can write to a variable."""
    return any(name.startswith(_WRITES) and name not in (*_READS, *_NO_DRAWS) for name in types)


def written_variables(graph: Any) -> list[tf.Variable]:
    """Return the variables that a traced function may write to."""
    inner = {id(outside): inside for outside, inside in graph.captures}
    handles = ((variable, inner.get(id(variable.handle))) for variable in graph.variables)
    return [v for v, handle in handles if handle is not None and not _is_only_read(handle)]


def used_captures(graph: Any) -> set[int]:
    """Return the ids of the captures of which a traced function uses more than the shape."""
    pairs = graph.captures
    return {
        id(outer) for outer, inner in pairs if any(op.type != "VariableShape" for op in inner.consumers())
    }


def _is_only_read(handle: tf.Tensor) -> bool:
    return all(
        operation.type in _READS or position in internals.read_only_inputs(operation)
        for operation in handle.consumers()
        for position, tensor in enumerate(operation.inputs)
        if tensor is handle
    )


def draws_globally(types: Collection[str], moves_other_generator: bool) -> bool:
    """Whether operations of these types draw from a generator that is no weight of the model."""
    draws = any(name.startswith(_SEEDED_DRAWS) and name not in _NO_DRAWS for name in types)
    return (draws and moves_other_generator) or any(name.startswith(_GLOBAL_DRAWS) for name in types)


def may_be_generator(state: Any) -> bool:
    """Whether a variable or tensor has the form in which Keras and TensorFlow keep a generator's state."""
    return bool(state.dtype.is_integer and state.shape.rank == 1 and state.shape[0] in (2, 3))


class EagerDraws:
    """Listens to the operations of an eager pass, for `draws_globally`.

    Args:
        own: The variables that are the model's weights, or that stand in for them.
    """

    def __init__(self, own: Iterable[tf.Variable]) -> None:
        self._own = {id(variable.handle) for variable in own}
        self._types: set[str] = set()
        self._moves_other_generator = False

    def __call__(self, name: str, inputs: Sequence[Any]) -> None:
        self._note(name)
        moves = name == "RngReadAndSkip" or (name == "AssignVariableOp" and may_be_generator(inputs[1]))
        if moves and id(inputs[0]) not in self._own:
            self._moves_other_generator = True

    def _note(self, name: str) -> None:
        if name not in self._types:
            self._types.add(name)
            for node in getattr(internals.function_definition(name), "node_def", ()):
                self._types.add(node.op)
                for attribute in node.attr.values():
                    for function in (attribute.func, *attribute.list.func):
                        self._note(function.name)

    def were_global(self) -> bool:
        return draws_globally(self._types, self._moves_other_generator)
