"""`convert` and the `to_*` functions."""

import functools
from typing import Any, Protocol

from bridges.arrays import trees
from bridges.arrays.crossing import cross
from bridges.arrays.devices import choose_device, parse_device
from bridges.arrays.dtypes import parse_dtype
from bridges.arrays.framework import Arrays
from bridges.arrays.registry import arrays_named, arrays_of, resolve
from bridges.arrays.routes import Route, copy_if_needed, no_route, route_between
from bridges.arrays.transfers import open_logs
from bridges.errors import ArgumentError, BridgesError

_NO_ARRAYS = frozenset([str, int, float, bool, type(None)])


@functools.cache
def routes_to(target: str) -> dict[type, Route]:
    """The routes found so far, by the type of the source array."""
    return {}


def convert(x: Any, target: Any, *, copy: bool | None = None, device: Any = None, dtype: Any = None) -> Any:
    """Convert an array, or every array in a nesting, to another framework.

    A shared result is a view: whoever holds that memory sees a write to it. Results carry no autograd
    history. Containers keep their type and order, and leaves that are no arrays pass through.

    Args:
        target: A framework's name, or an array, which stands for its framework and device.
        copy: None shares wherever that is safe and otherwise copies once. False shares or raises
            `CopyRequiredError`. True always gives independent memory.
        device: "cpu", "cuda", "cuda:1", "mps" or a framework's device object. By default data stays
            on its device if the target can live there.
        dtype: The dtype of every result. A value that does not fit it raises `OutOfRangeError`.
    """
    if isinstance(target, str):
        if copy is None and device is None and dtype is None and not open_logs and target in _CONVERTERS:
            return _CONVERTERS[target](x)
        return _convert(x, arrays_named(target), copy, device, dtype)
    arrays = arrays_of(target)
    if arrays is None:
        raise ArgumentError(
            f"the target must be a framework's name, such as 'torch', or an array; got {type(target).__name__}"
        )
    example, arrays = resolve(target, arrays)
    return _convert(x, arrays, copy, arrays.device(example) if device is None else device, dtype)


def _convert(x: Any, target: Arrays, copy: bool | None, device: Any, dtype: Any) -> Any:
    if copy not in (None, True, False):
        raise ArgumentError(f"copy must be None, True or False, not {copy!r}")
    if device is not None:
        device = parse_device(device)
        choose_device(target, device, "cpu")
    if dtype is not None:
        dtype = parse_dtype(dtype)
    is_plain = device is None and dtype is None and not open_logs
    route_for = (routes_to(target.name) if is_plain and not copy else {}).get
    if arrays_of(x) is not None:
        shared = route_for(type(x), no_route)(x)
        return _convert_leaf(x, target, copy, device, dtype) if shared is None else shared
    leaves, structure = trees.flatten(x)
    converted = []
    try:
        for leaf in leaves:
            result = route_for(type(leaf), no_route)(leaf)
            if result is None:
                result = (
                    leaf if type(leaf) in _NO_ARRAYS else _convert_leaf(leaf, target, copy, device, dtype)
                )
            converted.append(result)
    except BridgesError as error:
        error.locate(trees.path(structure, len(converted), "x"))
        raise
    return structure.unflatten(converted)


def _convert_leaf(leaf: Any, target: Arrays, copy: bool | None, device: Any, dtype: Any) -> Any:
    """For what no route has shared."""
    source = arrays_of(leaf)
    if source is None:
        return leaf
    routes = routes_to(target.name)
    if type(leaf) not in routes:
        routes[type(leaf)] = route_between(type(leaf), source, target)  # type: ignore[arg-type]
    may_copy = copy is None or bool(copy)
    if may_copy and device is None and dtype is None and not open_logs:
        copied = copy_if_needed(leaf, source, target, bool(copy))
        if copied is not None:
            return copied
    plain, source = resolve(leaf, source)
    if source is target:
        plain = source.without_history(plain)
    return cross(plain, source, target, device, dtype, "copy=True" if copy else None, may_copy)


class Converter(Protocol):
    def __call__(self, x: Any, *, copy: bool | None = None, device: Any = None, dtype: Any = None) -> Any: ...


_CONVERTERS: dict[str, Converter] = {}


def _converter(target: str) -> Converter:
    route_for = routes_to(target).get

    def to_target(x: Any, *, copy: bool | None = None, device: Any = None, dtype: Any = None) -> Any:
        if copy is None and device is None and dtype is None and not open_logs:
            route = route_for(type(x))
            if route is not None:
                shared = route(x)
                return _convert_leaf(x, arrays_named(target), None, None, None) if shared is None else shared
        return _convert(x, arrays_named(target), copy, device, dtype)

    to_target.__name__ = to_target.__qualname__ = f"to_{target}"
    to_target.__doc__ = f'Short for `convert(x, "{target}", ...)`.'
    _CONVERTERS[target] = to_target
    return to_target


to_numpy = _converter("numpy")
to_cupy = _converter("cupy")
to_torch = _converter("torch")
to_tensorflow = _converter("tensorflow")
to_jax = _converter("jax")
to_paddle = _converter("paddle")
