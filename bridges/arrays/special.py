"""Sparse arrays, ragged arrays and text, which cannot cross as one block of memory."""

from bridges.arrays.crossing import Request, cross
from bridges.arrays.dtypes import TEXT, cannot_hold
from bridges.arrays.foreign import NotAnArrayError
from bridges.arrays.framework import Array, Arrays
from bridges.arrays.parts import RaggedParts, SparseParts, Text
from bridges.arrays.registry import resolve, unwrap
from bridges.arrays.sequences import Ragged, ragged_from
from bridges.arrays.sparse import cross_sparse


def cross_any(x: object, source: Arrays, request: Request) -> Array:
    """Bring any kind of array to the target: a dense, sparse or ragged one, text, or a holder of one."""
    target, given = request.target, x
    if source.is_holder:
        try:
            x, source = unwrap(x, source, target)
        except NotAnArrayError:
            if request.is_lone:
                raise
            return x
        if not request.may_copy and source.has_read_only and not _is_view(x, given, source):
            request.note_copy(source, f"a {type(given).__name__} gives only copies of its data", x)
    parts = source.take_apart(x)
    if parts is None:
        plain, source = resolve(x, source)
        if source is target:
            plain = source.without_history(plain)
        dtype = request.cast(source.dtype(plain))
        return cross(plain, source, target, request.device, dtype, request.reason, request.may_copy)
    if isinstance(parts, Text):
        return _cross_text(given, x, parts, source, request)
    if source is target and _stays(parts, source, request):
        return source.without_history(x)
    if isinstance(parts, SparseParts):
        return cross_sparse(parts, source, request)
    return _cross_ragged(parts, source, request)


def _stays(parts: SparseParts | RaggedParts, source: Arrays, request: Request) -> bool:
    """Tell whether an array of the target's own framework is already as it was asked for."""
    values = parts.values if isinstance(parts, SparseParts) else parts.data
    inner = source.take_apart(values)
    if inner is not None:
        return isinstance(inner, Text) or _stays(inner, source, request)
    values = source.plain(values)
    dtype, device = source.dtype(values), source.device(values)
    return (
        request.reason is None and request.cast(dtype) in (None, dtype) and request.device in (None, device)
    )


def _cross_ragged(parts: RaggedParts, source: Arrays, request: Request) -> Ragged | Array:
    if parts.copied is not None:
        request.note_copy(source, parts.copied, parts.data)
    data = cross_any(parts.data, source, request._replace(is_lone=False))
    # The lengths were computed just now, so no copy of them breaks a promise to share.
    lengths = cross(source.plain(parts.lengths), source, request.target, request.device)
    return ragged_from(source, (data, lengths))


def _cross_text(given: object, x: Array, text: Text, source: Arrays, request: Request) -> object:
    """Text goes into the target's own strings if it has any, and otherwise stays readable from Python."""
    target = request.target
    if request.is_lone and (dtype := request.cast(TEXT)) is not None:
        raise cannot_hold(f"{target.name}'s {dtype}", TEXT)
    if source is target:
        return x.copy() if request.reason and source.mutable else x
    found = text.read()
    strings = target.from_text(found)
    if strings is None and request.is_lone:
        raise cannot_hold(target.name, TEXT)
    if strings is None and source.has_read_only:
        return given
    if request.is_lone:
        request.note_copy(source, "text cannot be shared", None)
    return found.tolist() if strings is None else strings


def _is_view(array: Array, holder: object, source: Arrays) -> bool:
    again = source.xp.asarray(holder)
    return not array.size or bool(source.xp.may_share_memory(array, again))


def place_of(x: object, arrays: Arrays) -> tuple[Arrays, str]:
    """Return the framework and the device of an array of any kind."""
    if arrays.is_holder:
        x, arrays = unwrap(x, arrays)
    parts = arrays.take_apart(x)
    if isinstance(parts, Text):
        return arrays, "cpu"
    if parts is not None:
        return place_of(parts.values if isinstance(parts, SparseParts) else parts.data, arrays)
    return arrays, arrays.device(arrays.plain(x))
