"""Faster routes for ordinary arrays, chosen once for each array type and target.

A route shares the array or returns None, and `crossing` then decides. Routes never cast or move.
"""

import functools
from collections.abc import Callable
from typing import Any

from bridges.arrays.dtypes import ORDINARY
from bridges.arrays.framework import Array, Arrays
from bridges.arrays.memory import address, aligned_copy
from bridges.arrays.ordering import share_on_gpu

Route = Callable[[Any], Array | None]

# Where a capsule beats going through a NumPy view.
_BY_CAPSULE = {
    ("torch", "tensorflow"),
    ("torch", "jax"),
    ("tensorflow", "torch"),
    ("tensorflow", "jax"),
    ("jax", "torch"),
    ("jax", "tensorflow"),
}


@functools.cache
def route_between(cls: type, source: Arrays, target: Arrays) -> Route:
    if source is target or not source.has_shortcuts(cls):
        return no_route
    on_host = _host_route(source, target)
    if "numpy" in (source.name, target.name) or not (source.reaches("cuda:0") and target.reaches("cuda:0")):
        return on_host

    def anywhere(x: Any) -> Array | None:
        device = source.quick_gpu(x, target)
        if device is None:
            return on_host(x)
        return share_on_gpu(x, source, target, device) if target.reaches(device) else None

    return anywhere


def _host_route(source: Arrays, target: Arrays) -> Route:
    if (source.name, target.name) in _BY_CAPSULE:
        export, accept = source.quick_capsule, target.from_capsule

        def by_capsule(x: Any) -> Array | None:
            capsule = export(x, target)
            return None if capsule is None else accept(capsule)

        return by_capsule

    view_of, share = source.quick_view, target.quick_share
    if target.name == "numpy":
        return view_of
    if source.name == "numpy":
        return share

    def by_view(x: Any) -> Array | None:
        view = view_of(x)
        return None if view is None else share(view)

    return by_view


def copy_on_host(x: Array, source: Arrays, target: Arrays) -> Array | None:
    """An independent copy of an ordinary, plain, row-major array, or None."""
    view = source.quick_view(x)
    if view is None or not view.flags.c_contiguous:
        return None
    return target.quick_share(aligned_copy(view))  # aligned for every target, since the copy may cross again


def copy_if_needed(x: Any, source: Arrays, target: Arrays, forced: bool) -> Array | None:
    """The commonest copies: of an ordinary array that is not aligned for `target`, or for `copy=True`."""
    if source is target or not source.has_shortcuts(type(x)) or not target.reaches("cpu"):
        return None
    view = source.quick_view(x)
    if view is None or view.dtype not in ORDINARY or not view.flags.c_contiguous or not view.size:
        return None
    if not forced and not address(view) % target.alignment:
        return None
    copied = target.quick_copy(view)
    return target.quick_share(aligned_copy(view)) if copied is None else copied


def no_route(x: Any) -> None:
    return None
