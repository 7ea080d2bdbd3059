"""The arrays of a pass that are no `Value`s: sparse ones, text, and those that only their own framework knows.

They cross like any other array, but have no place on the tape.
"""

from bridges.arrays.crossing import Request, keep_dtype
from bridges.arrays.dtypes import FLOAT32, FLOAT64, DType, is_differentiable
from bridges.arrays.framework import Arrays
from bridges.arrays.parts import RaggedParts, SparseParts
from bridges.arrays.registry import arrays_of
from bridges.arrays.special import cross_any, place_of
from bridges.autodiff.values import MAY_BE_WRITTEN
from bridges.errors import UnsupportedArrayError


def home_of(leaf: object) -> tuple[Arrays, str] | None:
    """Return where the outputs of a call go if `leaf` is its first array, or None if it is no array."""
    arrays = arrays_of(leaf)
    if arrays is None:
        return None
    if arrays.has_read_only:  # Taking a SciPy matrix apart may sort it, and it is on the host anyway.
        return arrays, "cpu"
    try:
        return place_of(leaf, arrays)
    except UnsupportedArrayError:
        return None if arrays.is_holder else (arrays, arrays.home("cpu"))


def admit(
    leaf: object, source: Arrays, target: Arrays, device: str, narrows: bool, why: str | None, is_lone: bool
) -> object:
    """Return an argument as a guest of `target` takes it. `why` asks for a copy of what another framework holds."""
    if source is target and source.is_special(leaf) and _numbers_in(leaf, source) is None:
        return leaf
    why = why if source is not target and source.mutable else None
    return cross_any(
        leaf, source, Request(target, device, _narrow if narrows else keep_dtype, why, True, is_lone)
    )


def deliver(leaf: object, target: Arrays, device: str) -> object:
    """Return an output in the caller's framework, if it is an array that this framework can hold."""
    source = arrays_of(leaf)
    parts = None if source is None or source is target else source.take_apart(leaf)
    if source is None or parts is None or (isinstance(parts, SparseParts) and not target.sparse_layouts):
        return leaf
    why = MAY_BE_WRITTEN if source.mutable or target.mutable else None
    return cross_any(leaf, source, Request(target, device, reason=why))


def holds_floats(leaf: object) -> bool:
    """Tell whether an output is a sparse or ragged array of floats."""
    arrays = arrays_of(leaf)
    numbers = None if arrays is None else _numbers_in(leaf, arrays)
    if arrays is None or numbers is None or arrays.take_apart(numbers) is not None:
        return False
    return is_differentiable(arrays.dtype(numbers))


def _numbers_in(leaf: object, arrays: Arrays) -> object:
    parts = arrays.take_apart(leaf)
    return (
        parts.values
        if isinstance(parts, SparseParts)
        else parts.data
        if isinstance(parts, RaggedParts)
        else None
    )


def _narrow(dtype: DType) -> DType | None:
    return FLOAT32 if dtype == FLOAT64 else None
