"""Batches of sequences that differ in length."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import optree

from bridges.arrays import trees
from bridges.arrays.crossing import cross, from_host
from bridges.arrays.dtypes import common_dtype, is_numeric
from bridges.arrays.framework import Array, Arrays
from bridges.arrays.memory import HostArray
from bridges.arrays.parts import RaggedParts
from bridges.arrays.registry import arrays_named, arrays_of, resolve
from bridges.errors import ArgumentError, UnsupportedArrayError

_FIELDS = ("data", "lengths")


@dataclass
class Ragged:
    """Sequences end to end: `data` is (total length, ...), and `lengths` has one integer for each.

    A ragged tensor of TensorFlow or a nested tensor of torch reaches other frameworks as a `Ragged`,
    and becomes what it was when it is converted back.
    """

    data: Array
    lengths: Array
    # The framework whose own ragged array this stands for. An instance may override it.
    _origin: ClassVar[Arrays | None] = None

    @classmethod
    def from_list(cls, sequences: Sequence[Array]) -> "Ragged":
        """Join arrays that differ only in their first axis."""
        if not len(sequences):
            raise ArgumentError("a batch needs at least one sequence")
        found = [_dense(item, f"sequence {index}") for index, item in enumerate(sequences)]
        if len(shapes := dict.fromkeys(tuple(x.shape[1:]) for x, _ in found)) > 1:
            raise ArgumentError(
                f"cannot join sequences whose steps have the shapes {list(shapes)[:6]}. "
                "All axes but the first must have the same size"
            )
        first, arrays = found[0]
        device = arrays.device(first)
        dtype = arrays.narrowed(common_dtype({source.dtype(x) for x, source in found}))
        rows = arrays.xp.concatenate([cross(x, source, arrays, device, dtype) for x, source in found], 0)
        return cls(arrays.plain(rows), from_host([x.shape[0] for x, _ in found], arrays, device))

    def to_list(self) -> list[Array]:
        """Return one array for each sequence."""
        lengths = read_lengths(self.lengths)
        rows: Any = self.data.to_list() if isinstance(self.data, Ragged) else self.data
        if not isinstance(rows, list):  # Text is a list in the frameworks that have no strings.
            rows = _dense(rows, "data")[0]
        check_ragged(len(rows), lengths)
        ends = itertools.pairwise([0, *lengths.cumsum().tolist()])
        return [rows[start:end] for start, end in ends]

    def to_padded(self) -> "Padded":
        """Fill the sequences up with zeros, to the length of the longest."""
        (rows, arrays), lengths = _dense(self.data, "data"), read_lengths(self.lengths)
        check_ragged(rows.shape[0], lengths)
        index, device, step = padding_index(lengths), arrays.device(rows), tuple(rows.shape[1:])
        zeros = from_host(np.zeros((1, *step), arrays.dtype(rows)), arrays, device)
        picked = _take(arrays.xp.concatenate([zeros, rows], 0), arrays, index.ravel() + 1)
        return Padded(arrays.plain(arrays.xp.reshape(picked, (*index.shape, *step))), self.lengths)

    def to_native(self) -> Array:
        """Return a ragged tensor if `data` is TensorFlow's, and a nested tensor if it is torch's."""
        data = self.data.to_native() if isinstance(self.data, Ragged) else self.data
        arrays, lengths = arrays_of(data), read_lengths(self.lengths)
        if arrays is None:
            raise ArgumentError(f"data must be an array, not a {type(data).__name__}")
        check_ragged(data.shape[0], lengths)
        return arrays.from_ragged(data, from_host(lengths, arrays, "cpu"))

    def with_data(self, data: Array) -> "Ragged":
        """Return sequences of the same lengths with other steps."""
        return _remembering(self._origin, Ragged(data, self.lengths))


@dataclass
class Padded:
    """Sequences filled up at the end: `data` is (batch, time, ...), and `lengths` has one integer for each."""

    data: Array
    lengths: Array

    @classmethod
    def from_list(cls, sequences: Sequence[Array]) -> "Padded":
        """Pad and stack arrays that differ only in their first axis."""
        return Ragged.from_list(sequences).to_padded()

    def to_list(self) -> list[Array]:
        """Return one array for each sequence."""
        return self.to_ragged().to_list()

    def to_ragged(self) -> Ragged:
        """Return the sequences without the padding."""
        (data, arrays), lengths = _dense(self.data, "data"), read_lengths(self.lengths)
        check_padded(tuple(data.shape), lengths)
        batch, steps, *rest = data.shape
        flat = arrays.xp.reshape(data, (batch * steps, *rest))
        return Ragged(_take(flat, arrays, np.flatnonzero(mask_of(lengths, steps))), self.lengths)

    @property
    def mask(self) -> Array:
        """A (batch, time) array that is True where there is data."""
        data, arrays = _dense(self.data, "data")
        return from_host(mask_of(read_lengths(self.lengths), data.shape[1]), arrays, arrays.device(data))


def ragged_from(origin: Arrays | None, parts: Iterable[Array]) -> Any:
    """Return a `Ragged`, or the own ragged array of `origin` if the parts are back in that framework."""
    data, lengths = parts
    if origin is not None and origin.owns(type(data)) and origin.owns(type(lengths)):
        return origin.from_ragged(data, lengths)
    return _remembering(origin, Ragged(data, lengths))


def _remembering(origin: Arrays | None, ragged: Ragged) -> Ragged:
    if origin is not None:
        vars(ragged)["_origin"] = origin
    return ragged


def register_ragged(cls: type, arrays: Arrays) -> None:
    """Make a framework's ragged class a container of its data and lengths, so that gradients pass through it."""

    def split(x: Array) -> tuple[tuple[Array, Array], _Lengths, tuple[str, str]]:
        parts = arrays.take_apart(x)
        assert isinstance(parts, RaggedParts)
        return (parts.data, parts.lengths), _Lengths(parts.lengths), _FIELDS

    def join(original: _Lengths, parts: Sequence[Array]) -> Array:
        data, lengths = parts
        is_gradient = lengths is None and arrays.owns(type(data))
        return ragged_from(arrays, (data, original.lengths if is_gradient else lengths))

    _register(cls, split, join)


@dataclass(frozen=True)
class _Lengths:
    """A gradient has None for its integers, but cannot be ragged without these. They are no part of the structure."""

    lengths: Array = field(compare=False)


def _register(cls: type, split: Callable[[Any], Any], join: Callable[[Any, Any], Any]) -> None:
    optree.register_pytree_node(
        cls, split, join, path_entry_type=optree.GetAttrEntry, namespace=trees.NAMESPACE
    )


_register(Ragged, lambda ragged: ((ragged.data, ragged.lengths), ragged._origin, _FIELDS), ragged_from)


def mask_of(lengths: HostArray, steps: int) -> HostArray:
    return np.arange(steps) < lengths[:, None]


def padding_index(lengths: HostArray, steps: int | None = None) -> HostArray:
    """Return, for each sequence and step, its row among the steps end to end. Padding gets -1."""
    mask = mask_of(lengths, int(lengths.max(initial=0)) if steps is None else steps)
    return np.where(mask, mask.cumsum().reshape(mask.shape) - 1, -1)


def read_lengths(given: object) -> HostArray:
    arrays = arrays_of(given)
    lengths = np.array(given if arrays is None else cross(*resolve(given, arrays), arrays_named("numpy")))
    if lengths.ndim != 1 or (lengths.size and (lengths.dtype.kind not in "iu" or lengths.min() < 0)):
        raise ArgumentError("lengths must be one whole number, 0 or more, for each sequence")
    return lengths.astype("int64")


def check_ragged(rows: int, lengths: HostArray) -> None:
    if lengths.sum() != rows:
        raise ArgumentError(f"the lengths add up to {lengths.sum()}, but data has {rows} rows")


def check_padded(shape: tuple[int, ...], lengths: HostArray) -> None:
    if len(shape) < 2 or len(lengths) != shape[0] or lengths.max(initial=0) > shape[1]:
        raise ArgumentError(
            f"data of shape {shape} is not (batch, time, ...) for {len(lengths)} sequences of up to "
            f"{lengths.max(initial=0)} steps"
        )


def not_a_sequence(what: str, x: object) -> ArgumentError:
    return ArgumentError(f"{what} must be a numeric array with time as an axis, not a {type(x).__name__}")


def _dense(x: object, what: str) -> tuple[Array, Arrays]:
    arrays = arrays_of(x)
    if arrays is None:
        raise not_a_sequence(what, x)
    try:
        plain, arrays = resolve(x, arrays)
    except UnsupportedArrayError as error:
        raise not_a_sequence(what, x) from error
    if not len(plain.shape) or not is_numeric(arrays.dtype(plain)):
        raise not_a_sequence(what, x)
    return plain, arrays


def _take(rows: Array, arrays: Arrays, index: HostArray) -> Array:
    if not index.size:
        return rows[:0]
    return arrays.plain(arrays.take(rows, from_host(index, arrays, arrays.device(rows))))
