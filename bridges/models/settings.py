"""Notices when a user changes a model, so that nothing cached for it goes stale."""

import contextlib
import functools
import operator
import sys
import types
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np

from bridges.arrays.registry import all_frameworks, arrays_of

# Larger containers and NumPy arrays are data, such as a vocabulary: only replacing one is noticed.
MAX_WATCHED_ITEMS = 2048
PLAIN = (type(None), bool, int, float, complex, str, bytes)


class Snapshot:
    """Tells, in a few nanoseconds an item, whether some live collections still hold the same objects."""

    def __init__(self, views: list[Iterable[Any]]) -> None:
        # The lists in which libraries track their layers have slow iterators of their own.
        self.lists = [view for view in views if issubclass(type(view), list)]
        self.others = [view for view in views if not issubclass(type(view), list | tuple)]
        self.items = self._take()

    def _take(self) -> list[Any]:
        return list(chain.from_iterable(chain(self.others, map(list.__iter__, self.lists))))  # type: ignore[arg-type]

    def changed(self) -> bool:
        now = self._take()
        return len(now) != len(self.items) or any(map(operator.is_not, now, self.items))


class _Captured:
    """The current values of the variables that a function reads from outside."""

    def __init__(self, function: types.FunctionType) -> None:
        self.cells = function.__closure__ or ()
        self.scope = function.__globals__
        self.names = [name for name in function.__code__.co_names if name in self.scope]

    def __iter__(self) -> Iterator[Any]:
        for cell in self.cells:
            with contextlib.suppress(ValueError):  # not assigned yet
                yield cell.cell_contents
        yield from map(self.scope.get, self.names)


class Settings:
    """Everything that can be reached from a model through attributes, containers and closures.

    Attributes:
        found: Each object that is not plain, by its first path. Private containers, in which
            libraries list everything again, come last.
        key: Equal for two states of the model only if a trace of one is right for the other.
    """

    def __init__(
        self,
        root: Any,
        is_part: Callable[[Any], bool],
        ignored: Collection[str] = (),
        named_parts: Callable[[Any], Mapping[str, Any]] = lambda part: {},
    ) -> None:
        """`is_part` picks the framework's own objects to look into. Users' own always are."""
        self.root, self.is_part, self.ignored, self.named_parts = root, is_part, ignored, named_parts
        self.key: Hashable = self._read()
        self.revision = 0

    def refresh(self) -> None:
        if self._snapshot.changed() or (
            self._arrays and any(a.tobytes() != data for a, data in self._arrays)
        ):
            self.key = self._read()
            self.revision += 1

    def absorb(self) -> None:
        """Take what a trace did to the model, such as counting its calls, as no change of settings."""
        key = self.key
        self.refresh()
        self.key = key

    def _read(self) -> Hashable:
        self.found: dict[str, Any] = {}
        self._arrays: list[tuple[Any, bytes]] = []
        views: list[Iterable[Any]] = []
        facts: list[Any] = []
        seen: set[int] = set()
        pending: list[tuple[str, Any, bool]] = [("", self.root, False)]
        while pending:
            path, node, is_captured = pending.pop()
            if isinstance(node, PLAIN):
                facts.append((path, type(node), node))
                continue
            if not isinstance(node, list | tuple | dict | set):
                facts.append(_Identity(node))
            if id(node) in seen:
                continue
            seen.add(id(node))
            if not is_captured:
                self.found[path if path not in self.found else f"{path}_{len(self.found)}"] = node
            if isinstance(node, np.ndarray) and node.size <= MAX_WATCHED_ITEMS:
                self._arrays.append((node, node.tobytes()))
                facts.append(node.tobytes())
            view, children = self._open(node)
            if view is None and isinstance(node, list | tuple | dict | set):
                facts.append(_Identity(node))
            elif view is not None:
                views.append(view)
            captured = is_captured or isinstance(node, types.FunctionType)
            for name, child in reversed(children):
                pending.append((f"{path}.{name}" if path and name else path or name, child, captured))
        self._snapshot = Snapshot(views)
        return _Key(tuple(facts))

    def _open(self, node: Any) -> tuple[Iterable[Any] | None, list[tuple[str, Any]]]:
        if isinstance(node, list | tuple | set | dict):
            if len(node) > MAX_WATCHED_ITEMS and not self.is_part(next(iter(node))):
                return None, []
            if isinstance(node, dict):
                view = dict.values(node) if issubclass(type(node), dict) else node.__wrapped__.values()  # type: ignore[attr-defined]
                return view, [(str(key), child) for key, child in node.items()]
            return node, [(str(index), child) for index, child in enumerate(node)]
        if isinstance(node, types.MethodType):
            return None, [("", node.__self__)]
        if isinstance(node, functools.partial):
            return None, [("", node.func), ("args", node.args), ("keywords", node.keywords)]
        if isinstance(node, types.FunctionType):
            if _is_library(node.__module__):
                return None, []
            captured = _Captured(node)
            return captured, [(str(index), child) for index, child in enumerate(captured)]
        if isinstance(node, type | types.ModuleType) or not hasattr(node, "__dict__"):
            return None, []
        if not (self.is_part(node) or (arrays_of(node) is None and not _is_library(type(node).__module__))):
            return None, []
        attributes = [(name, child) for name, child in vars(node).items() if name not in self.ignored]
        attributes.sort(key=lambda item: item[0][0] == "_" and isinstance(item[1], list | tuple | dict | set))
        named = [(name.lstrip("_"), child) for name, child in attributes]
        return vars(node).values(), [*self.named_parts(node).items(), *named]


def _is_library(module: str | None) -> bool:
    root = (module or "builtins").partition(".")[0]
    return root in sys.stdlib_module_names or root == "bridges" or _is_framework(root)


@functools.cache
def _is_framework(root: str) -> bool:
    return any(root in framework.modules for framework in all_frameworks())


class _Identity:
    """Compares by identity, and keeps the object alive so that its id is not reused."""

    __slots__ = ("item",)

    def __init__(self, item: Any) -> None:
        self.item = item

    def __hash__(self) -> int:
        return id(self.item)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.item is other.item


class _Key:
    """A long tuple that is hashed once."""

    def __init__(self, facts: tuple[Any, ...]) -> None:
        self.facts, self.hash = facts, hash(facts)

    def __hash__(self) -> int:
        return self.hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Key) and self.facts == other.facts
