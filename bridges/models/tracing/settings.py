"""Finds the parts of a model, and notices when the user changes them."""

import functools
import threading
import types
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any

from bridges.arrays.registry import arrays_of
from bridges.models.tracing.origins import Origin, is_plain_namespace, origin_of
from bridges.models.tracing.places import (
    CONTAINERS,
    PLAIN,
    Attributes,
    Items,
    Place,
    Snapshot,
    are_plain,
    storage_of,
)

_refreshing = threading.RLock()


class Settings:
    """Everything that can be reached from a model through attributes and containers.

    Attributes:
        found: Each object that is not plain, by its first path. Private containers, in which
            libraries list everything again, come last.
        places: Where those objects are held, by the holder's id and the kind of place.
        revision: How often they have changed.
        edits: How often the user, and not a trace, has changed them.
    """

    def __init__(
        self,
        root: object,
        is_part: Callable[[Any], bool],
        ignored: Collection[str] = (),
        named_parts: Callable[[Any], Mapping[str, Any]] = lambda part: {},
    ) -> None:
        """`is_part` picks the framework's own objects to look into. Users' own always are."""
        self.root, self.is_part, self.ignored, self.named_parts = root, is_part, ignored, named_parts
        self.revision = self.edits = 0
        self._read()

    def refresh(self, by_user: bool = True) -> None:
        if self._snapshot.has_changed():
            with _refreshing:
                self.revision += 1  # Other threads must not pair the new snapshot with the old revision.
                self.edits += by_user
                self._read()
                self.revision += 1

    def _read(self) -> None:
        found: dict[str, Any] = {}
        places: dict[Hashable, Place] = {}
        seen: set[int] = set()
        pending: list[tuple[str, Any]] = [("", self.root)]
        while pending:
            path, node = pending.pop()
            if isinstance(node, PLAIN) or id(node) in seen:
                continue
            seen.add(id(node))
            found[path if path not in found else f"{path}_{len(found)}"] = node
            for name, child in reversed(self._open(node, places)):
                pending.append((f"{path}.{name}" if path and name else path or name, child))
        self.found, self.places = found, places
        self._snapshot = Snapshot(list(places.values()))

    def _open(self, node: Any, places: dict[Hashable, Place]) -> list[tuple[str, Any]]:
        """Return the named children of `node`, and add the place that holds them to `places`."""
        if isinstance(node, CONTAINERS):
            items = Items(storage_of(node))
            if not isinstance(node, tuple | frozenset):
                places[id(items.owner), Items] = items
            if are_plain(items.before):
                return []
            if isinstance(node, dict):
                return list(zip(map(str, items.before[::2]), items.before[1::2]))
            return [(str(index), child) for index, child in enumerate(items.before)]
        if isinstance(node, types.MethodType):
            return [("", node.__self__)]
        if isinstance(node, functools.partial):
            return [("", node.func), ("args", node.args), ("keywords", node.keywords)]
        if isinstance(node, type | types.ModuleType) or not (self.is_part(node) or _is_users(node)):
            return []
        place = places[id(node), Attributes] = Attributes(node, self.ignored)
        attributes = [item for item in place.before.items() if item[0] != "__class__"]
        attributes.sort(key=lambda item: item[0][0] == "_" and isinstance(item[1], CONTAINERS))
        return [*self.named_parts(node).items(), *((name.lstrip("_"), child) for name, child in attributes)]


def _is_users(node: object) -> bool:
    if is_plain_namespace(type(node)):
        return True
    return arrays_of(node) is None and origin_of(type(node).__module__, "numpy") is Origin.USER
