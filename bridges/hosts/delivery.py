"""Turns the results of a step into a host's own arrays."""

from collections.abc import Sequence
from typing import Any

from bridges.arrays.framework import Array, Arrays
from bridges.arrays.registry import arrays_of
from bridges.arrays.routes import Route, no_route, route_between
from bridges.arrays.transfers import open_logs
from bridges.autodiff.values import Value
from bridges.hosts.steps import Evaluated


def hand_over(
    evaluated: Evaluated, host: Arrays, likes: Sequence[Any], is_kept: bool = True
) -> list[Array | None]:
    """Return the results in the host's framework. Each is freed as soon as it has crossed.

    Args:
        likes: For each result, None, a device, or a host's array whose device and dtype it must have.
        is_kept: Whether the host keeps the arrays as its own. If it only reads them at once, none is copied.
    """
    results, routes = evaluated.results, {}
    is_shared = not open_logs and (evaluated.is_fresh or not is_kept)
    for index, (result, like) in enumerate(zip(results, likes)):
        if result is None:
            continue
        if type(result) is not Value:
            cls = type(result)
            if cls not in routes:
                routes[cls] = _route(result, host, is_shared, is_kept)
            array = result if cls is type(like) and not is_kept else routes[cls](result)
            if (
                array is not None
                and type(like) is not str
                and (like is None or (array.dtype, array.device) == (like.dtype, like.device))
            ):
                results[index] = array
                continue
            source = arrays_of(result)
            assert source is not None
            result = Value(
                result.to_dense() if source.is_special(result) and source.mutable else result,
                source,
                None,
                evaluated.is_fresh,
            )
        if like is None or type(like) is str:
            device, dtype = like or host.home(result.device), None
        else:
            device, dtype = host.device(like), host.dtype(like)
        checked = dtype is None or dtype.kind in "iu"
        results[index] = (
            result.give(host, device, dtype, checked)
            if is_kept
            else result.to(host, device, dtype, None, checked)
        )
    return results


def _route(example: Array, host: Arrays, is_shared: bool, is_kept: bool) -> Route:
    """Return the quick way for bare arrays of one class. It gives None for one that needs the full way."""
    source = arrays_of(example)
    if source is None or source is host or open_logs:
        return no_route
    share = route_between(type(example), source, host)  # type: ignore[arg-type]
    if is_kept and host.has_read_only and not source.mutable:
        return no_route
    if is_shared or not (source.mutable or host.mutable):
        return share
    return lambda array: None if (shared := share(array)) is None else host.clone(shared)
