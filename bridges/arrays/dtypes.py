"""Dtypes are NumPy's everywhere inside, with `ml_dtypes` for bfloat16 and float8.

`ml_dtypes` can take longer to import than NumPy, so its dtypes are known by name until one is needed.
"""

import functools
import math
import sys
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np

from bridges.errors import ArgumentError, OutOfRangeError, UnsupportedArrayError

DType: TypeAlias = np.dtype[Any]


def dtype_named(name: str) -> DType:
    if name not in np.sctypeDict:
        import ml_dtypes  # noqa: F401 (it teaches NumPy the names)
    if name in FLOAT8_NAMES and name not in np.sctypeDict:
        raise UnsupportedArrayError(f"this release of ml_dtypes has no {name}. Upgrade it, or cast the array")
    return np.dtype(name)


def existing(names: Iterable[str]) -> frozenset[DType]:
    """Return those of the named dtypes that the installed release of `ml_dtypes` has."""
    dtype_named("bfloat16")
    return frozenset(np.dtype(name) for name in names if name in np.sctypeDict)


def named(names: str) -> frozenset[DType]:
    return frozenset(map(dtype_named, names.split()))


FLOAT32, FLOAT64, TEXT = np.dtype("float32"), np.dtype("float64"), np.dtype(str)
# In the order in which DLPack numbers them.
FLOAT8_NAMES = (
    *("float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz", "float8_e4m3fn", "float8_e4m3fnuz"),
    *("float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
)
SMALL_FLOAT_NAMES = ("bfloat16", *FLOAT8_NAMES)
# Every framework holds these as they are, so the shortcuts need no more than a look-up.
ORDINARY = named("bool int8 int16 int32 uint8 float16 float32")
STANDARD = ORDINARY | named("int64 uint16 uint32 uint64 float64 complex64 complex128")

_MISSING = ("None", "nan", "<NA>")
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


def is_text(array: np.ndarray[Any, Any]) -> bool:
    """Tell whether an array holds strings. Among objects, some may be missing, as in a pandas column."""
    if array.dtype.kind != "O":
        return array.dtype.kind in "UST"
    is_string = [isinstance(item, str | bytes) for item in array.flat]
    others = (item for item, flag in zip(array.flat, is_string) if not flag)
    return (any(is_string) or not is_string) and all(str(item) in _MISSING for item in others)


@functools.lru_cache(256)
def kind_of(dtype: DType) -> str:
    """Return "b", "i", "f" or "c" for booleans, integers, floats and complex numbers of any width."""
    if not is_numeric(dtype):
        return dtype.kind
    return "i" if "int" in dtype.name else "f" if "float" in dtype.name else dtype.kind


def common_dtype(dtypes: set[DType]) -> DType:
    """Return the dtype in which arrays of these dtypes are joined. Integers never widen a float."""
    dtypes = set(filter(is_differentiable, dtypes)) or dtypes
    if len(dtypes) == 1:
        return next(iter(dtypes))
    return np.result_type(*(FLOAT32 if dtype.name == "bfloat16" else dtype for dtype in dtypes))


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
