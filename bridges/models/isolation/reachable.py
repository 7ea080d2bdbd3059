"""Walks the Python objects that a model's code can get at, apart from libraries' own."""

import contextlib
import dis
import functools
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from operator import is_not
from typing import Any

from bridges.arrays.registry import arrays_of
from bridges.models.tracing.origins import Origin, origin_of
from bridges.models.tracing.places import CONTAINERS, PLAIN, Attributes, Entry, Items, Place

_NAMESPACES = ("SimpleNamespace", "Namespace")


def _is_closed(node: object) -> bool:
    return False


def reachable(roots: Iterable[Any], is_open: Callable[[Any], bool] = _is_closed) -> Iterator[Any]:
    """Yield every object that attributes, containers, closures and globals lead to.

    Args:
        is_open: Picks objects of libraries to look into as well.
    """
    seen: dict[int, Any] = {}
    pending = list(roots)
    while pending:
        node = pending.pop()
        if not isinstance(node, PLAIN) and id(node) not in seen:
            seen[id(node)] = node
            yield node
            pending += _held_by(node, is_open)


def _held_by(node: Any, is_open: Callable[[Any], bool]) -> Iterable[Any]:
    cls = type(node)
    if cls is types.MethodType:
        return node.__self__, node.__func__
    if cls is types.FunctionType:
        named = (node.__globals__[name] for name in _globals_of(node))
        return (*(node.__closure__ or ()), node.__defaults__, node.__kwdefaults__, *named)
    if issubclass(cls, functools.partial):
        return node.func, node.args, node.keywords
    if issubclass(cls, weakref.ref):
        return (node(),)
    place = _place_of(node, is_open)
    return () if place is None else place.before if isinstance(place, Items) else place.before.values()


def _place_of(node: Any, is_open: Callable[[Any], bool]) -> Place | None:
    cls = type(node)
    if issubclass(cls, CONTAINERS):
        return Items(node)
    if issubclass(cls, type | types.ModuleType) or arrays_of(node) is not None:
        return None
    is_users = cls.__name__ in _NAMESPACES or origin_of(cls.__module__, "") is Origin.USER
    return Attributes(node) if is_users or cls is types.CellType or is_open(node) else None


def _globals_of(function: types.FunctionType) -> list[str]:
    """Return the global names that a function may use. Those of installed packages lead to no model."""
    file = function.__code__.co_filename
    if "site-packages" in file or "dist-packages" in file or file.startswith(sys.base_prefix + "/lib"):
        return []
    return [name for name in _global_names(function.__code__) if name in function.__globals__]


@functools.lru_cache(1024)
def _global_names(code: types.CodeType) -> frozenset[str]:
    inner = (_global_names(value) for value in code.co_consts if type(value) is types.CodeType)
    own = (step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL"))
    return frozenset(own).union(*inner)


def replace_within(roots: Iterable[Any], replace: Callable[[Any], Any]) -> None:
    """Put `replace(value)` in the place of each value that `roots` hold, or lead to."""
    for node in reachable(roots):
        place = None if isinstance(node, tuple | frozenset) else _place_of(node, _is_closed)
        if isinstance(place, Items):
            old, place.before = place.before, list(map(replace, place.before))
            if any(map(is_not, old, place.before)):
                place.restore("")
        elif place is not None:
            for name, value in place.before.items():
                if (new := replace(value)) is not value:
                    place.before[name] = new
                    place.restore(name)


@contextlib.contextmanager
def undoing_writes(
    roots: Iterable[Any], is_open: Callable[[Any], bool] = _is_closed, spared: Iterable[Any] = ()
) -> Iterator[None]:
    """Put back whatever the block writes to the objects that `roots` lead to, apart from the `spared` ones."""
    places: list[Place] = []
    skipped = set(map(id, spared))
    for node in reachable(roots, is_open):
        if type(node) is types.FunctionType:
            places += [Entry(node.__globals__, name) for name in _globals_of(node)]
        elif id(node) not in skipped:
            places += filter(None, [_place_of(node, is_open)])
    try:
        yield
    finally:
        for place in places:
            for name in place.changes():
                place.restore(name)
