"""The shortcut for batches of plain dicts, lists and tuples, which one walk converts faster than optree's two."""

from collections.abc import Callable, Mapping
from typing import Any

from bridges.arrays import trees
from bridges.arrays.routes import Route

NO_ARRAYS = frozenset([str, int, float, bool, type(None)])
# What lies deeper may be a cycle, which the general way reports.
_MAX_DEPTH = 8


class NotPlain(Exception):
    """The batch holds something that only `trees` can take apart, or that it has not seen yet."""


def walker(
    routes: Mapping[type, Route], convert_leaf: Callable[[object], object]
) -> Callable[[Any, int], object]:
    """Return a function that converts a node at a given depth. Leaves that no route shares go to `convert_leaf`."""
    route_for = routes.get

    def walk(node: Any, depth: int) -> object:
        cls = type(node)
        if cls is dict:
            converted, items = node.copy(), node.items()
        elif cls is list or cls is tuple:
            converted, items = list(node), enumerate(node)
        elif cls in trees.leaf_types:
            return convert_leaf(node)
        else:
            raise NotPlain
        if depth > _MAX_DEPTH:
            raise NotPlain
        for key, item in items:
            kind = type(item)
            if kind not in NO_ARRAYS:
                route = route_for(kind)
                shared = None if route is None else route(item)
                converted[key] = walk(item, depth + 1) if shared is None else shared
        return tuple(converted) if cls is tuple else converted

    return walk
