"""The full route for one array: share it if that is safe, else copy it once, else say why not."""

import functools
import time

import numpy as np

from bridges.arrays import dlpack, readonly, transfers
from bridges.arrays.devices import choose_device, is_gpu
from bridges.arrays.dtypes import STANDARD, DType, cannot_hold, check_range, is_numeric, may_overflow, named
from bridges.arrays.framework import Array, Arrays
from bridges.arrays.layouts import Layout
from bridges.arrays.memory import HostArray, address, alias, allocate
from bridges.arrays.ordering import share_on_gpu
from bridges.errors import CopyRequiredError

_FLOATS = named("float16 float32 float64")


def cross(
    x: Array,
    source: Arrays,
    target: Arrays,
    device: str | None = None,
    dtype: DType | None = None,
    reason: str | None = None,
    may_copy: bool = True,
    checked: bool = True,
) -> Array:
    """Bring the plain array `x` to `target`.

    Args:
        reason: Forces a copy, and says why.
        checked: Raise for values that overflow `dtype`. Gradients are left to overflow.
    """
    started = time.perf_counter()
    here, have = source.device(x), source.dtype(x)
    there = choose_device(target, device, here)
    asked = dtype or (have if have.isnative or source is target else have.newbyteorder("="))
    want = target.narrowed(asked)
    if not target.holds(want):
        raise cannot_hold(target.name, want)
    if want != have and not is_numeric(have):
        raise cannot_hold(target.name, have)

    if here != there:
        reason = f"moved from {here} to {there}"
    elif want != have:
        reason = _cast_reason(target, have, asked, want)
    if source is target and reason is None:
        return x
    uploads = there != "cpu" or want in target.dtypes_without_dlpack
    by_host = have in source.dtypes_without_dlpack or want in target.dtypes_without_dlpack
    if by_host and (uploads or here != "cpu"):
        reason = reason or f"{want} cannot cross by DLPack here"

    is_empty = 0 in tuple(x.shape)
    view = None
    if reason is None and not is_empty:
        reason = source.export_obstacle(x)
        if reason is None and here == "cpu":
            view = source.view(x)
            reason = _host_obstacle(x, view, source, target)
        elif reason is None:
            reason = _gpu_obstacle(x, source, target)
    if reason is not None and not may_copy:
        raise CopyRequiredError(
            f"{target.name} cannot share this {source.name} array: {reason}. Leave copy= out to allow "
            "one copy; memory from bridges.empty() can be shared with every framework"
        )
    must_check = checked and want != have and may_overflow(have, want) and not is_empty
    # NumPy reports the overflow of a float as it casts, which saves two passes over the data.
    cast_checks = must_check and here == "cpu" and {have, want} <= _FLOATS and not source.export_obstacle(x)
    if must_check and not cast_checks:
        _check_range(x, source, here, have, want)

    if is_empty:
        result = _from_host(allocate(tuple(x.shape), want), target, there, uploads)
    elif source is target and (here, have) == (there, want) and (clone := source.clone(x)) is not None:
        result = clone
    elif is_gpu(here) and is_gpu(there) and not by_host:
        result = _between_gpus(x, source, target, here, there, want, reason is not None)
    elif reason is None and view is not None:
        result = _share_on_host(x, view, source, target)
    elif uploads and here == "cpu" and have == want and _is_compact(x, source):
        result = target.upload(source.view(x), there)
    else:
        result = _from_host(_host_copy(x, source, want, cast_checks), target, there, uploads)
    if transfers.open_logs:
        transfers.record(source.name, target.name, target.nbytes(result), reason, here, there, started)
    return result


@functools.lru_cache(256)  # naming a dtype is slow
def _cast_reason(target: Arrays, have: DType, asked: DType, want: DType) -> str:
    if want != asked:
        return f"{target.name} narrows {asked} to {want}"
    return "byte order is not native" if have.newbyteorder("=") == want else f"cast from {have} to {want}"


def _check_range(x: Array, source: Arrays, device: str, have: DType, want: DType) -> None:
    if device == "cpu" and source.export_obstacle(x) is None:
        check_range(np, source.view(x), have, want)
    elif is_gpu(device) and have in STANDARD and have.kind != "u":
        check_range(source.xp, x, have, want)
    else:  # not every framework has a minimum and maximum for the rest
        check_range(np, _host_copy(x, source, have), have, want)


def is_read_only(x: Array, view: HostArray, source: Arrays) -> bool:
    if source.mutable:
        return not view.flags.writeable
    return source.is_cached(x) or (bool(readonly.cells) and readonly.is_protected(address(view)))


def _host_obstacle(x: Array, view: HostArray, source: Arrays, target: Arrays) -> str | None:
    if target.mutable and not target.has_read_only and is_read_only(x, view, source):
        return (
            "read-only memory" if source.mutable else "memory that is read-only or that its framework caches"
        )
    strides = None if view.flags.c_contiguous else view.strides
    return Layout(address(view), view.shape, strides, view.itemsize).obstacle(
        target.strides, target.alignment
    )


def _share_on_host(x: Array, view: HostArray, source: Arrays, target: Arrays) -> Array:
    if target.has_read_only:
        return target.share(view)
    read_only = is_read_only(x, view, source)
    # An axis of length 1 may have any stride, and the frameworks refuse some.
    loan = alias(view.squeeze(), writable=True).reshape(view.shape)
    if read_only:
        readonly.protect(loan)
    return target.share(loan)


def _host_copy(x: Array, source: Arrays, dtype: DType, checked: bool = False) -> HostArray:
    shape = tuple(x.shape)
    out = allocate(shape, dtype) if is_numeric(dtype) else np.empty(shape, dtype)
    if dtype == source.dtype(x):
        source.fill(out, x)
        return out
    try:
        with np.errstate(all="ignore", over="raise" if checked else "ignore"):
            source.fill(out, x)
    except FloatingPointError:
        _check_range(x, source, "cpu", source.dtype(x), dtype)  # names the value
        raise
    return out


def _from_host(fresh: HostArray, target: Arrays, device: str, uploads: bool) -> Array:
    return target.upload(fresh, device) if uploads else target.share(fresh)


def _is_compact(x: Array, source: Arrays) -> bool:
    if source.export_obstacle(x):
        return False
    flags = source.view(x).flags
    return flags.c_contiguous and flags.aligned


def _gpu_obstacle(x: Array, source: Arrays, target: Arrays) -> str | None:
    if target.mutable and source.is_cached(x):
        return "memory that its framework caches"
    return dlpack.layout_of(source.capsule(x)).obstacle(target.strides, target.device_alignment)


def _between_gpus(
    x: Array, source: Arrays, target: Arrays, here: str, there: str, dtype: DType, copy: bool
) -> Array:
    if not copy:
        return share_on_gpu(x, source, target, there)
    if source.holds(dtype) and source.narrowed(dtype) == dtype and source.reaches(there):
        copied = source.duplicate(x, dtype, there)
        return copied if source is target else share_on_gpu(copied, source, target, there)
    have = source.dtype(x)
    if target.holds(have) and target.narrowed(have) == have and target.reaches(here):
        return target.duplicate(cross(x, source, target), dtype, there)
    return target.upload(_host_copy(x, source, dtype), there)
