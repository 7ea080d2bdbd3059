"""Dtypes are NumPy's everywhere inside, with `ml_dtypes` for bfloat16 and float8.

`ml_dtypes` can take longer to import than NumPy, so those go by name until one is needed.
"""

import functools
import math
import sys
from typing import Any, TypeAlias

import numpy as np

from bridges.errors import ArgumentError, OutOfRangeError, UnsupportedArrayError

DType: TypeAlias = np.dtype[Any]


def dtype_named(name: str) -> DType:
    if name not in np.sctypeDict:
        import ml_dtypes  # noqa: F401 (it teaches NumPy the names)
    return np.dtype(name)


def named(names: str) -> frozenset[DType]:
    return frozenset(map(dtype_named, names.split()))


FLOAT32, FLOAT64 = np.dtype("float32"), np.dtype("float64")
# In the order in which DLPack numbers them.
FLOAT8_NAMES = (
    *("float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz", "float8_e4m3fn", "float8_e4m3fnuz"),
    *("float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
)
SMALL_FLOAT_NAMES = ("bfloat16", *FLOAT8_NAMES)
# Every framework holds these as they are, so the shortcuts need no more than a look-up.
ORDINARY = named("bool int8 int16 int32 uint8 float16 float32")
STANDARD = ORDINARY | named("int64 uint16 uint32 uint64 float64 complex64 complex128")

_REMEDIES = {
    "U": "Turn text into numbers first, with a tokenizer for one",
    "O": "If it holds numbers, use x.astype(float); if arrays of several lengths, pass a list of them",
    "M": "Use x.astype('int64')",
    "V": "Pass the fields of a record array one by one, or choose another dtype with dtype=",
}
_REMEDIES |= {"S": _REMEDIES["U"], "T": _REMEDIES["U"], "m": _REMEDIES["M"]}


def parse_dtype(dtype: Any) -> DType:
    """Read a name, a Python or NumPy type, or any framework's dtype object."""
    try:
        parsed: DType = np.dtype(dtype).newbyteorder("=")
        return parsed
    except (TypeError, ValueError):
        name = getattr(dtype, "name", None) or str(dtype).rpartition(".")[2]
    try:
        return dtype_named(str(name).lower())
    except TypeError:
        raise ArgumentError(f"unknown dtype {dtype!r}. Use a name such as 'float32' or 'bfloat16'") from None


@functools.lru_cache(256)
def is_differentiable(dtype: DType) -> bool:
    return (dtype in STANDARD and dtype.kind in "fc") or dtype.name == "bfloat16"


def is_numeric(dtype: DType) -> bool:
    return dtype.kind in "biufc" or dtype.type.__module__ == "ml_dtypes"


def cannot_hold(framework: str, dtype: DType) -> UnsupportedArrayError:
    kind = "strings" if dtype.kind in "UST" else f"dtype {dtype}"
    remedy = "Choose another with dtype=" if is_numeric(dtype) else _REMEDIES[dtype.kind]
    return UnsupportedArrayError(f"{framework} cannot take an array of {kind}. {remedy}")


@functools.cache
def may_overflow(source: DType, target: DType) -> bool:
    if source.kind == "c" and target.kind != "c":
        raise UnsupportedArrayError(
            f"casting {source} to {target} would drop the imaginary part. Pass x.real or abs(x)"
        )
    return target.kind != "b" and not np.can_cast(source, target, "safe")


def check_range(xp: Any, x: Any, source: DType, target: DType) -> None:
    """Raise if a value of `x`, an array of the namespace `xp`, would wrap around or overflow."""
    if source.kind == "c":
        for part in (xp.real(x), xp.imag(x)):
            check_range(xp, part, np.finfo(source).dtype, np.finfo(target).dtype)
        return
    number = int if source.kind in "biu" else float
    with np.errstate(invalid="ignore"):
        extremes = [number(xp.min(x)), number(xp.max(x))]
        if _limits(target)[0] <= extremes[0] and extremes[1] <= _limits(target)[1]:
            return
        if not all(map(math.isfinite, extremes)):
            # NaN hides the extremes of the rest.
            known = xp.where(xp.isnan(x), xp.ones_like(x), x)
            finite = xp.where(xp.isfinite(x), x, xp.ones_like(x))
            extremes += [float(extreme(part)) for extreme in (xp.min, xp.max) for part in (known, finite)]
    for value in extremes:
        if not _fits(value, target):
            raise OutOfRangeError(
                f"the {source} value {value} does not fit {target}. Rescale or clip the data, or use a "
                "wider dtype (JAX has 64-bit types only with jax_enable_x64)"
            )


@functools.cache
def _limits(dtype: DType) -> tuple[float, float]:
    info = sys.modules[dtype.type.__module__]  # `numpy` or `ml_dtypes`
    if "int" in dtype.name:
        return info.iinfo(dtype).min, info.iinfo(dtype).max
    return float(info.finfo(dtype).min), float(info.finfo(dtype).max)


def _fits(value: float, dtype: DType) -> bool:
    if "int" in dtype.name:
        low, high = _limits(dtype)
        return low - 1 < value < high + 1
    with np.errstate(all="ignore"):
        cast = abs(np.array(float(value)).astype(dtype).astype("complex128"))
    return (math.isfinite(cast), math.isnan(cast)) == (math.isfinite(value), math.isnan(value))
