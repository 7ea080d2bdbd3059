"""A copy of an NNX module that shares its arrays, and the way back for what a call writes to the copy."""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import jax
from flax import nnx

from bridges.frameworks.jax.internals import NNX_TRACE_STATE
from bridges.models.tracing.places import MISSING, is_same

_VALUE = "value"

# Flax 0.10 and 0.11, which go with the oldest JAX that we support, have other names for these.
Part: Any = getattr(nnx, "Pytree", None) or nnx.Object
_HAS_ACCESSORS = hasattr(nnx.Variable, "get_raw_value")


def raw_value(variable: nnx.Variable[Any]) -> Any:
    """Return what a variable holds, without running its hooks."""
    return variable.get_raw_value() if _HAS_ACCESSORS else variable.raw_value


def set_raw_value(variable: nnx.Variable[Any], value: object) -> None:
    if _HAS_ACCESSORS:
        variable.set_raw_value(value)
    else:
        variable.raw_value = value


class Write(NamedTuple):
    """An attribute that the call has set or deleted, or the value of a variable that is no weight."""

    original: Any
    name: str
    value: Any


class _HasNoValue(Exception):
    """An array is a tracer of a transformation around the whole call, so the model cannot keep it."""


class Replica:
    def __init__(self, owner: nnx.Module) -> None:
        self.root = nnx.clone(owner)
        graphs = zip(nnx.iter_graph(owner), nnx.iter_graph(self.root))
        self._pairs = [(a, b) for (_, a), (_, b) in graphs if isinstance(a, Part | nnx.Variable)]
        self._twins = {id(original): twin for original, twin in self._pairs}
        self._originals = {id(twin): original for original, twin in self._pairs}

    def twin_of(self, original: object) -> Any:
        return self._twins[id(original)]

    def mark(self, unwatched: Collection[int]) -> None:
        """Note what the replica holds now, apart from the variables with these ids."""
        self._marks = [
            (
                original,
                twin,
                {name: self._outline(original, name, value) for name, value in _fields(twin).items()},
            )
            for original, twin in self._pairs
            if id(original) not in unwatched
        ]

    def writes(self) -> Iterator[Write]:
        for original, twin, before in self._marks:
            now = _fields(twin)
            for name in now | before:
                value = now.get(name, MISSING)
                if name not in before or not is_same(self._outline(original, name, value), before[name]):
                    yield Write(original, name, value)

    def _outline(self, original: Any, name: str, value: Any) -> tuple[Any, ...]:
        """Return all that tells two values apart, since the call may edit a list or a dict in place."""
        if type(value) not in (list, dict, tuple) or value is _fields(original).get(name):
            return (value,)
        parts = value.items() if type(value) is dict else value
        return type(value), *(self._outline(original, name, part) for part in parts)

    def copy_back(self, write: Write) -> None:
        original, name, value = write
        with jax.core.eval_context():  # NNX lets an object be changed only where it was made.
            try:
                value = self._outside(value)
            except _HasNoValue:
                return
            if isinstance(original, nnx.Variable):
                set_raw_value(original, value)
            elif value is MISSING:
                vars(original).pop(name, None)
            else:
                vars(original)[name] = value

    def _outside(self, tree: Any) -> Any:
        """Return `tree` with the user's own modules in place of their twins, and values in place of tracers."""

        def convert(node: Any) -> Any:
            if id(node) in self._originals:
                return self._originals[id(node)]
            if isinstance(node, nnx.Variable):
                return type(node).from_metadata(self._outside(raw_value(node)), dict(node.get_metadata()))
            if isinstance(node, jax.core.Tracer) and (node := node.to_concrete_value()) is None:
                raise _HasNoValue
            return node

        return jax.tree.map(
            convert, tree, is_leaf=lambda x: id(x) in self._originals or isinstance(x, nnx.Variable)
        )


def _fields(node: Any) -> dict[str, Any]:
    if isinstance(node, nnx.Variable):
        return {_VALUE: raw_value(node)}
    return {name: value for name, value in vars(node).items() if name not in NNX_TRACE_STATE}
