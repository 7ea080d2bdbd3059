"""Sparse arrays cross as their parts, each of which is shared if the target can use it as it is.

The target always gets canonical parts: in order, with no position used twice. torch and TensorFlow
need that, and give wrong results or raise without it.
"""

import math

import numpy as np

from bridges.arrays.crossing import Request, cross
from bridges.arrays.devices import choose_device
from bridges.arrays.dtypes import DType
from bridges.arrays.framework import Array, Arrays
from bridges.arrays.memory import HostArray, allocate
from bridges.arrays.parts import SparseParts
from bridges.arrays.registry import arrays_named
from bridges.arrays.routes import route_between
from bridges.arrays.transfers import open_logs
from bridges.errors import ArgumentError

_INT32, _INT64 = np.dtype("int32"), np.dtype("int64")


def cross_sparse(parts: SparseParts, source: Arrays, request: Request) -> Array:
    """Return the sparse array of the target that has the values of `parts`."""
    target = request.target
    if not target.sparse_layouts:
        raise source.refuse(f"a sparse array to {target.name}", "Make it dense first, or pass its parts")
    values, indices = source.plain(parts.values), tuple(map(source.plain, parts.indices))
    here = source.device(values)
    there = choose_device(target, request.device, here)
    if parts.copied is not None:
        request.note_copy(source, parts.copied, values)
    parts = parts._replace(values=values, indices=indices)
    if not (parts.is_canonical and parts.layout in target.sparse_layouts and len(values.shape) == 1):
        parts = _canonical(parts, source, request)

    def bring(part: Array, owner: Arrays, dtype: DType | None) -> Array:
        reason = request.reason if owner is source else None
        if (
            here == there == "cpu"
            and not (reason or open_logs)
            and (dtype is None or dtype == owner.dtype(part))
        ):
            shared = route_between(type(part), owner, target)(part)  # type: ignore[arg-type]
            if shared is not None:
                return shared
        return cross(part, owner, target, there, dtype, reason, request.may_copy)

    owner = source if parts.indices is indices else arrays_named("numpy")
    is_wide = parts.layout == "coo" and target.has_wide_coordinates
    index_dtype = _INT64 if is_wide or set(map(owner.dtype, parts.indices)) != {_INT32} else _INT32
    indices = tuple([bring(index, owner, index_dtype) for index in parts.indices])
    owner = source if parts.values is values else arrays_named("numpy")
    values = bring(parts.values, owner, request.cast(owner.dtype(parts.values)))
    return target.from_sparse(SparseParts(parts.layout, parts.shape, values, indices))


def _canonical(parts: SparseParts, source: Arrays, request: Request) -> SparseParts:
    """Return canonical parts in a layout that the target has. Those that had to change are NumPy's."""
    host, target = arrays_named("numpy"), request.target
    indices = [cross(index, source, host) for index in parts.indices]
    if len(parts.values.shape) == 1 and (parts.is_canonical or _is_canonical(parts, indices)):
        if parts.layout in target.sparse_layouts:
            return parts
        if parts.layout == "csr":
            request.note_copy(source, f"{target.name} has no csr layout", parts.indices[1])
            return parts._replace(layout="coo", indices=(_coordinates(parts, indices),))

    coordinates = _coordinates(parts, indices)
    is_inside = (coordinates < np.array(parts.shape[: coordinates.shape[1]], _INT64)).all(1)
    if coordinates.min(initial=0) < 0 or not (parts.is_padded or is_inside.all()):
        raise ArgumentError(f"this sparse array has an index outside its shape {parts.shape}")
    request.note_copy(source, "its values are repeated or in another order", parts.values)
    values = cross(parts.values, source, host)[: len(coordinates)][is_inside]
    coordinates, values = _one_row_a_value(coordinates[is_inside], values)
    order = np.lexsort(coordinates.T[::-1])
    coordinates, values = coordinates[order], values[order]
    if len(values):
        firsts = np.flatnonzero(np.append(True, np.diff(coordinates, axis=0).any(1)))
        coordinates, values = coordinates[firsts], np.add.reduceat(values, firsts, dtype=values.dtype)
    return parts._replace(layout="coo", values=values, indices=(coordinates,))


def _is_canonical(parts: SparseParts, indices: list[HostArray]) -> bool:
    """Tell whether each position lies inside the shape, and comes after the one before it."""
    is_later = np.zeros(max(len(indices[-1]) - 1, 0), bool)
    if parts.layout == "coo":
        axes = list(zip(indices[0].T, parts.shape))
    else:
        starts, positions = indices
        if starts[-1] != len(positions):
            return False
        axes = [(positions, parts.shape[parts.layout == "csr"])]
    for column, size in reversed(axes):
        if len(column) and not 0 <= column.min() <= column.max() < size:
            return False
        is_later = (column[1:] > column[:-1]) | ((column[1:] == column[:-1]) & is_later)
    if parts.layout != "coo":
        is_later[starts[(starts > 0) & (starts < len(positions))] - 1] = True  # A new line starts anew.
    return bool(is_later.all())


def _coordinates(parts: SparseParts, indices: list[HostArray]) -> HostArray:
    if parts.layout == "coo":
        return indices[0].astype(_INT64, copy=False)
    starts, positions = indices
    lines = np.repeat(np.arange(len(starts) - 1, dtype=starts.dtype), np.diff(starts))
    coordinates = allocate((len(lines), 2), _INT64)
    major = int(parts.layout == "csc")
    coordinates[:, major], coordinates[:, 1 - major] = lines, positions[: len(lines)]
    return coordinates


def _one_row_a_value(coordinates: HostArray, blocks: HostArray) -> tuple[HostArray, HostArray]:
    """Spell out the trailing dense axes that torch and JAX allow."""
    size = math.prod(blocks.shape[1:])
    within = np.indices(blocks.shape[1:]).reshape(blocks.ndim - 1, size).T
    spelled = np.hstack([np.repeat(coordinates, size, 0), np.tile(within, (len(coordinates), 1))])
    return spelled, blocks.reshape(-1)
