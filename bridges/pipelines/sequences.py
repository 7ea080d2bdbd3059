"""Batches of sequences that differ in length."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bridges.arrays.framework import Array
from bridges.arrays.memory import HostArray
from bridges.autodiff import ops
from bridges.autodiff.tape import Tape
from bridges.autodiff.values import Value, as_value, from_host, to_host
from bridges.errors import ArgumentError


@dataclass
class Ragged:
    """Sequences end to end: `data` is (total length, ...), and `lengths` has one integer for each."""

    data: Array
    lengths: Array

    @classmethod
    def from_list(cls, sequences: Sequence[Array]) -> "Ragged":
        """From arrays that differ only in their first axis."""
        rows, lengths = rows_of(None, list(sequences))
        return cls(rows.array, from_host(lengths, rows.arrays, rows.device))

    def to_list(self) -> list[Array]:
        """One array for each sequence."""
        rows, lengths = rows_of(None, self)
        return [part.array for part in ops.split_rows(None, rows, lengths.tolist())]

    def to_padded(self) -> "Padded":
        """Filled up with zeros to the longest length."""
        return Padded(pad(None, *rows_of(None, self)).array, self.lengths)


@dataclass
class Padded:
    """Sequences filled up at the end: `data` is (batch, time, ...), and `lengths` has one integer for each."""

    data: Array
    lengths: Array

    @classmethod
    def from_list(cls, sequences: Sequence[Array]) -> "Padded":
        """From arrays that differ only in their first axis."""
        return Ragged.from_list(sequences).to_padded()

    def to_list(self) -> list[Array]:
        """One array for each sequence."""
        return self.to_ragged().to_list()

    def to_ragged(self) -> Ragged:
        """Without the padding."""
        return Ragged(rows_of(None, self)[0].array, self.lengths)

    @property
    def mask(self) -> Array:
        """(batch, time), and True where there is data."""
        data = _value(self.data, "data")
        return from_host(mask_of(_lengths(self.lengths), data.shape[1]), data.arrays, data.device)


def mask_of(lengths: HostArray, steps: int) -> HostArray:
    return np.arange(steps) < lengths[:, None]


def rows_of(tape: Tape | None, batch: Any) -> tuple[Value, HostArray]:
    """The steps of a list, `Ragged` or `Padded` end to end, and the lengths."""
    if isinstance(batch, list | tuple):
        if not batch:
            raise ArgumentError("a batch needs at least one sequence")
        values = [_value(item, f"sequence {index}") for index, item in enumerate(batch)]
        return ops.concatenate(tape, values, 0), np.array([value.shape[0] for value in values])
    if not isinstance(batch, Ragged | Padded):
        raise ArgumentError(
            "sequences come as a list of arrays, a Ragged or a Padded. For an array that is already "
            "padded, pass bridges.Padded(x, lengths)"
        )
    data, lengths = _value(batch.data, "data"), _lengths(batch.lengths)
    if isinstance(batch, Ragged):
        if lengths.sum() != data.shape[0]:
            raise ArgumentError(f"the lengths add up to {lengths.sum()}, but data has {data.shape[0]} rows")
        return data, lengths
    if len(data.shape) < 2 or len(lengths) != data.shape[0] or lengths.max(initial=0) > data.shape[1]:
        raise ArgumentError(
            f"data of shape {data.shape} is not (batch, time, ...) for {len(lengths)} sequences of up to "
            f"{lengths.max(initial=0)} steps"
        )
    return unpad(tape, data, lengths), lengths


def pad(tape: Tape | None, rows: Value, lengths: HostArray, steps: int | None = None) -> Value:
    mask = mask_of(lengths, int(lengths.max(initial=0)) if steps is None else steps)
    index = np.where(mask.ravel(), mask.cumsum() - 1, -1)
    return ops.reshape(tape, ops.pick_rows(tape, rows, index), (*mask.shape, *rows.shape[1:]))


def unpad(tape: Tape | None, data: Value, lengths: HostArray) -> Value:
    batch, steps, *rest = data.shape
    flat = ops.reshape(tape, data, (batch * steps, *rest))
    return ops.pick_rows(tape, flat, np.flatnonzero(mask_of(lengths, steps)))


def _value(x: Any, what: str) -> Value:
    value = x if type(x) is Value else as_value(x)
    if type(value) is not Value or not value.shape:
        raise ArgumentError(f"{what} must be a numeric array with time as an axis, not a {type(x).__name__}")
    return value


def _lengths(given: Any) -> HostArray:
    value = given if type(given) is Value else as_value(given)
    lengths = np.array(to_host(value) if type(value) is Value else given)
    if lengths.ndim != 1 or (lengths.size and (lengths.dtype.kind not in "iu" or lengths.min() < 0)):
        raise ArgumentError("lengths must be one whole number, 0 or more, for each sequence")
    return lengths.astype("int64")
