"""The full route for one array: share it if that is safe, else copy it once, else say why not."""

import functools
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from bridges.arrays import dlpack, readonly, transfers
from bridges.arrays.devices import choose_device, is_gpu
from bridges.arrays.dtypes import STANDARD, DType, cannot_hold, check_range, is_numeric, may_overflow, named
from bridges.arrays.framework import LOAN, VARIABLE, Array, Arrays
from bridges.arrays.layouts import Layout
from bridges.arrays.memory import HostArray, address, alias, allocate
from bridges.arrays.ordering import share_on_gpu
from bridges.arrays.origins import earliest_loan
from bridges.errors import CopyRequiredError

_FLOATS = named("float16 float32 float64")


def keep_dtype(dtype: DType) -> DType | None:
    return None


class Request(NamedTuple):
    """Where and how arrays of any kind are to arrive.

    Attributes:
        cast: Gives the dtype for numbers of a given dtype, or None to leave them as they are.
        reason: Forces a copy, and says why.
        is_lone: Whether the array is all that was given, and not a part of a batch.
    """

    target: Arrays
    device: str | None = None
    cast: Callable[[DType], DType | None] = keep_dtype
    reason: str | None = None
    may_copy: bool = True
    is_lone: bool = False

    def note_copy(self, source: Arrays, reason: str, copied: Array | None) -> None:
        """Account for a copy that is made outside `cross`: refuse it if that was asked for, and log it."""
        if not self.may_copy:
            raise _copy_required(source, self.target, reason)
        if transfers.open_logs and copied is not None:
            nbytes, device = source.nbytes(copied), source.device(copied)
            transfers.record(source.name, source.name, nbytes, reason, device, device, time.perf_counter())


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
            reason = _gpu_obstacle(x, source, target, here)
    if reason is not None and not may_copy:
        raise _copy_required(source, target, reason)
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
        there = target.device(result)  # TensorFlow keeps some dtypes on the host, whatever it is asked.
        transfers.record(source.name, target.name, target.nbytes(result), reason, here, there, started)
    return result


def from_host(values: npt.ArrayLike, arrays: Arrays, device: str) -> Array:
    """Return an array of our own making, such as an index. It is no crossing of the user's, and is not logged."""
    values = np.asarray(values)
    host = allocate(values.shape, arrays.narrowed(values.dtype))
    host[...] = values
    return _from_host(host, arrays, device, device != "cpu")


def _copy_required(source: Arrays, target: Arrays, reason: str) -> CopyRequiredError:
    return CopyRequiredError(
        f"{target.name} cannot share this {source.name} array: {reason}. Leave copy= out to allow "
        "one copy; memory from bridges.empty() can be shared with every framework"
    )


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
        return "read-only memory" if source.mutable else _protected(x, source)
    strides = None if view.flags.c_contiguous else view.strides
    return Layout(address(view), view.shape, strides, view.itemsize).obstacle(
        target.strides, target.alignment
    )


def _protected(x: Array, source: Arrays) -> str:
    if VARIABLE in source.notes(x):
        return "a variable's memory, which other variables may share"
    return "memory that is read-only or that its framework caches"


def _share_on_host(x: Array, view: HostArray, source: Arrays, target: Arrays) -> Array:
    if target.has_read_only:
        return target.share(view)
    read_only = is_read_only(x, view, source)
    # An axis of length 1 may have any stride, and the frameworks refuse some.
    earliest = earliest_loan(view)
    loan = alias(view.squeeze(), writable=True, owner=earliest).reshape(view.shape)
    if read_only:
        readonly.protect(loan)
    shared = target.share(loan)
    target.notes(shared)[LOAN] = loan if earliest is None else earliest
    return shared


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


def _gpu_obstacle(x: Array, source: Arrays, target: Arrays, device: str) -> str | None:
    if target.mutable and source.is_cached(x):
        return _protected(x, source)
    return _gpu_layout_obstacle(x, source, target, device)


def _gpu_layout_obstacle(x: Array, source: Arrays, target: Arrays, device: str) -> str | None:
    # A framework that hides its stream blocks the host in an export that names no other.
    stream = dlpack.DEFAULT_STREAM if source.stream(device) is None else None
    return dlpack.layout_of(source.capsule(x, stream)).obstacle(target.strides, target.device_alignment)


def _between_gpus(
    x: Array, source: Arrays, target: Arrays, here: str, there: str, dtype: DType, copy: bool
) -> Array:
    if not copy:
        shared = share_on_gpu(x, source, target, there)
        return target.mark_variable(shared) if source.is_cached(x) else shared
    have = source.dtype(x)
    if source.copies_on_gpu(dtype) and source.reaches(there):
        copied = source.duplicate(x, dtype, there)
        # An operation with no GPU kernel runs on the host, so the copy is asked where it is.
        if source.device(copied) == there:
            return copied if source is target else share_on_gpu(copied, source, target, there)
    if (
        source is not target
        and target.imports_unchanged(have)
        and target.copies_on_gpu(dtype)
        and target.reaches(here)
    ):
        has_obstacle = source.export_obstacle(x) or _gpu_layout_obstacle(x, source, target, here)
        shareable = source.duplicate(x, have, here) if has_obstacle else x
        if source.device(shareable) == here:
            return target.duplicate(share_on_gpu(shareable, source, target, here), dtype, there)
    return target.upload(_host_copy(x, source, dtype), there)
