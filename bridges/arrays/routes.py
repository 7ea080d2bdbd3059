"""Faster routes for ordinary arrays, chosen once for each array type and target.

A route shares the array or returns None, and `crossing` then decides. Routes never cast or move.
"""

import functools
from collections.abc import Callable

from bridges.arrays.dtypes import ORDINARY
from bridges.arrays.framework import LOAN, Array, Arrays
from bridges.arrays.memory import address, aligned_copy
from bridges.arrays.ordering import share_on_gpu

Route = Callable[[Array], Array | None]

# Between these, a capsule beats going through a NumPy view.
_BY_CAPSULE = {("tensorflow", "torch"), ("tensorflow", "jax"), ("jax", "torch"), ("jax", "tensorflow")}
# The source of these knows more quickly than NumPy whether its memory is aligned.
_BY_LOAN = {("torch", "tensorflow"), ("torch", "jax")}


@functools.cache
def route_between(cls: type, source: Arrays, target: Arrays) -> Route:
    if source is target or not source.has_shortcuts(cls):
        return no_route
    on_host = _host_route(source, target)
    if "numpy" in (source.name, target.name) or not (source.reaches("cuda:0") and target.reaches("cuda:0")):
        return on_host

    def anywhere(x: Array) -> Array | None:
        device = source.quick_gpu(x, target)
        if device is None:
            return on_host(x)
        return share_on_gpu(x, source, target, device) if target.reaches(device) else None

    return anywhere


def _host_route(source: Arrays, target: Arrays) -> Route:
    if target.name == "numpy":
        return source.quick_view
    if source.name == "numpy":
        return target.quick_share
    if (source.name, target.name) in _BY_CAPSULE:
        return _by_capsule(source, target)
    return (_by_loan if (source.name, target.name) in _BY_LOAN else _by_view)(source, target)


def _by_capsule(source: Arrays, target: Arrays) -> Route:
    export, accept, needs_note = source.quick_capsule, target.from_capsule, not target.mutable

    def by_capsule(x: Array) -> Array | None:
        capsule = export(x, target)
        if capsule is None:
            return None
        shared = accept(capsule)
        if needs_note:
            setattr(shared, LOAN, None)  # No view was lent, so its next crossing must make one.
        return shared

    return by_capsule


def _by_view(source: Arrays, target: Arrays) -> Route:
    view_of, share = source.quick_view, target.quick_share

    def by_view(x: Array) -> Array | None:
        view = view_of(x)
        return None if view is None else share(view)

    return by_view


def _by_loan(source: Arrays, target: Arrays) -> Route:
    loan_of, accept = source.quick_loan, target.from_capsule

    def by_loan(x: Array) -> Array | None:
        loan = loan_of(x)
        if loan is None:
            return None
        shared = accept(loan.__dlpack__())
        setattr(shared, LOAN, loan)
        return shared

    return by_loan


def copy_on_host(x: Array, source: Arrays, target: Arrays) -> Array | None:
    """Return an independent copy of an ordinary, plain, row-major array, or None."""
    view = source.quick_view(x)
    if view is None or not view.flags.c_contiguous:
        return None
    return target.quick_share(aligned_copy(view))  # aligned for every target, since the copy may cross again


def copy_if_needed(x: Array, source: Arrays, target: Arrays, forced: bool) -> Array | None:
    """Make the commonest copies: of an ordinary array that is not aligned for `target`, or for `copy=True`."""
    if source is target or not source.has_shortcuts(type(x)) or not target.reaches("cpu"):
        return None
    view = source.quick_view(x)
    if view is None or view.dtype not in ORDINARY or not view.flags.c_contiguous or not view.size:
        return None
    if not forced and not address(view) % target.alignment:
        return None
    copied = target.quick_copy(view)
    return target.quick_share(aligned_copy(view)) if copied is None else copied


def no_route(x: object) -> None:
    return None
