"""Sparse arrays cross as their parts, each of which is shared if the target can use it as it is."""

import math

import numpy as np

from bridges.arrays.crossing import Request, cross
from bridges.arrays.devices import choose_device
from bridges.arrays.framework import Array, Arrays
from bridges.arrays.memory import HostArray, allocate
from bridges.arrays.parts import SparseParts
from bridges.arrays.registry import arrays_named
from bridges.errors import ArgumentError

_INT32, _INT64 = np.dtype("int32"), np.dtype("int64")


def cross_sparse(parts: SparseParts, source: Arrays, request: Request) -> Array:
    """Return the sparse array of the target that has the values of `parts`."""
    target = request.target
    if not target.sparse_layouts:
        raise source.refuse(f"a sparse array to {target.name}", "Make it dense first, or pass its parts")
    values, indices = source.plain(parts.values), tuple(map(source.plain, parts.indices))
    parts = parts._replace(values=values, indices=indices)
    device = choose_device(target, request.device, source.device(values))
    index_source, value_source = source, source
    if parts.copied is not None:
        request.note_copy(source, parts.copied, values)
    if not (parts.is_canonical and parts.layout in target.sparse_layouts and len(values.shape) == 1):
        parts = _in_order(parts, source, request)
        host = arrays_named("numpy")
        index_source = source if parts.indices is indices else host
        value_source = source if parts.values is values else host

    index_dtypes = {index_source.dtype(index) for index in parts.indices}
    is_narrow = index_dtypes == {_INT32} and not (parts.layout == "coo" and target.has_wide_coordinates)
    reason = request.reason
    indices = tuple(
        cross(
            index,
            index_source,
            target,
            device,
            _INT32 if is_narrow else _INT64,
            reason if index_source is source else None,
            request.may_copy,
        )
        for index in parts.indices
    )
    dtype = request.cast(value_source.dtype(parts.values))
    reason = reason if value_source is source else None
    values = cross(parts.values, value_source, target, device, dtype, reason, request.may_copy)
    return target.from_sparse(parts._replace(values=values, indices=indices))


def _in_order(parts: SparseParts, source: Arrays, request: Request) -> SparseParts:
    """Return canonical parts in a layout that the target has. Those that had to change are NumPy's."""
    host = arrays_named("numpy")
    coordinates = _coordinates(parts, [cross(index, source, host) for index in parts.indices])
    is_inside = (coordinates < np.array(parts.shape[: coordinates.shape[1]], _INT64)).all(1)
    if coordinates.min(initial=0) < 0 or not (parts.is_padded or is_inside.all()):
        raise ArgumentError(f"this sparse array has an index outside its shape {parts.shape}")
    keeps_values = is_inside.all() and tuple(parts.values.shape) == (len(coordinates),)
    if keeps_values and _ascend(coordinates[:, ::-1] if parts.layout == "csc" else coordinates):
        if parts.layout in request.target.sparse_layouts:
            return parts
        if parts.layout == "csr" or _ascend(coordinates):
            request.note_copy(source, f"{request.target.name} has no {parts.layout} layout", parts.indices[1])
            return parts._replace(layout="coo", indices=(coordinates,))

    request.note_copy(source, "its values are repeated or in another order", parts.values)
    values = cross(parts.values, source, host)[: len(coordinates)][is_inside]
    coordinates, values = _one_row_a_value(coordinates[is_inside], values)
    order = np.lexsort(coordinates.T[::-1])
    coordinates, values = coordinates[order], values[order]
    if len(values):
        firsts = np.flatnonzero(np.append(True, np.diff(coordinates, axis=0).any(1)))
        coordinates, values = coordinates[firsts], np.add.reduceat(values, firsts, dtype=values.dtype)
    return parts._replace(layout="coo", values=values, indices=(coordinates,))


def _coordinates(parts: SparseParts, indices: list[HostArray]) -> HostArray:
    if parts.layout == "coo":
        return indices[0].astype(_INT64, copy=False)
    starts, positions = indices
    lines = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
    coordinates = allocate((len(lines), 2), _INT64)
    major = int(parts.layout == "csc")
    coordinates[:, major], coordinates[:, 1 - major] = lines, positions[: len(lines)]
    return coordinates


def _ascend(coordinates: HostArray) -> bool:
    """Tell whether each row comes after the one before it, as words do in a dictionary."""
    is_later = np.zeros(max(len(coordinates) - 1, 0), bool)
    for column in coordinates.T[::-1]:
        is_later = (column[1:] > column[:-1]) | ((column[1:] == column[:-1]) & is_later)
    return bool(is_later.all())


def _one_row_a_value(coordinates: HostArray, blocks: HostArray) -> tuple[HostArray, HostArray]:
    """Spell out the trailing dense axes that torch and JAX allow."""
    size = math.prod(blocks.shape[1:])
    within = np.indices(blocks.shape[1:]).reshape(blocks.ndim - 1, size).T
    spelled = np.hstack([np.repeat(coordinates, size, 0), np.tile(within, (len(coordinates), 1))])
    return spelled, blocks.reshape(-1)
