"""The forms that a batch of sequences takes inside a pass, and the differentiable moves between them."""

import math
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from bridges.arrays import trees
from bridges.arrays.memory import HostArray
from bridges.arrays.parts import RaggedParts
from bridges.arrays.registry import arrays_of
from bridges.arrays.sequences import (
    Padded,
    Ragged,
    check_padded,
    check_ragged,
    mask_of,
    not_a_sequence,
    padding_index,
    read_lengths,
)
from bridges.autodiff import ops
from bridges.autodiff.tape import Tape
from bridges.autodiff.values import Value, as_value
from bridges.errors import ArgumentError


class Sequences(Protocol):
    """A batch in any form.

    Attributes:
        rows: The steps of all sequences end to end.
    """

    rows: Value
    lengths: HostArray

    def like(self, tape: Tape | None, rows: Value) -> object:
        """Return other steps for the same sequences, in the form of this batch."""


def read_sequences(tape: Tape | None, batch: Any) -> Sequences:
    if isinstance(batch, list | tuple):
        return _Listed(tape, batch)
    if isinstance(batch, Ragged):
        return _Joined(batch)
    if isinstance(batch, Padded):
        return _Stacked(tape, batch)
    if (arrays := arrays_of(batch)) and isinstance(parts := arrays.take_apart(batch), RaggedParts):
        return _Joined(Ragged(parts.data, parts.lengths))  # torch's strided nested tensors are leaves.
    # Thinc's two containers are known by their fields, since only its own folder may import it.
    fields = trees.children(batch) or {}
    if fields.keys() >= {"data", "lengths", "data_shape"}:
        return _Flattened(tape, batch, fields)
    if fields.keys() >= {"data", "lengths", "size_at_t", "indices"}:
        return _Sorted(tape, batch, fields)
    raise ArgumentError(
        "sequences come as a list of arrays, a Ragged or a Padded. For an array that is already "
        "padded, pass bridges.Padded(x, lengths)"
    )


class _Listed:
    def __init__(self, tape: Tape | None, batch: Sequence[object]) -> None:
        if not batch:
            raise ArgumentError("a batch needs at least one sequence")
        values = [_value(item, f"sequence {index}") for index, item in enumerate(batch)]
        self.rows = ops.concatenate(tape, values, 0)
        self.lengths: HostArray = np.array([value.shape[0] for value in values])

    def like(self, tape: Tape | None, rows: Value) -> list[Value]:
        return ops.split_rows(tape, rows, self.lengths.tolist())


class _Joined:
    def __init__(self, batch: Ragged) -> None:
        self.batch, self.rows, self.lengths = batch, _value(batch.data, "data"), _lengths(batch.lengths)
        check_ragged(self.rows.shape[0], self.lengths)

    def like(self, tape: Tape | None, rows: Value) -> Ragged:
        return self.batch.with_data(rows)


class _Stacked:
    def __init__(self, tape: Tape | None, batch: Padded) -> None:
        data, self.batch, self.lengths = _value(batch.data, "data"), batch, _lengths(batch.lengths)
        check_padded(data.shape, self.lengths)
        self.rows, self.steps = unpad(tape, data, self.lengths), data.shape[1]

    def like(self, tape: Tape | None, rows: Value) -> Padded:
        return Padded(pad(tape, rows, self.lengths, self.steps), self.batch.lengths)


class _Flattened:
    """Thinc's `Ragged`, which keeps each step as a flat row, and its real shape in `data_shape`."""

    def __init__(self, tape: Tape | None, batch: object, fields: dict[str, Any]) -> None:
        data, self.lengths = _value(fields["data"], "data"), _lengths(fields["lengths"])
        check_ragged(data.shape[0], self.lengths)
        self.batch, self.fields = batch, fields
        self.rows = ops.reshape(tape, data, (data.shape[0], *fields["data_shape"][1:]))

    def like(self, tape: Tape | None, rows: Value) -> object:
        count, *step = rows.shape
        changed = {"data": ops.reshape(tape, rows, (count, math.prod(step))), "data_shape": (-1, *step)}
        return trees.rebuild(self.batch, list((self.fields | changed).values()))


class _Sorted:
    """Thinc's `Padded`, which is (time, batch, ...) with the longest sequence first.

    The stage gets the sequences in their original order, so that one row for each comes out in that order.
    """

    def __init__(self, tape: Tape | None, batch: object, fields: dict[str, Any]) -> None:
        data, lengths = _value(fields["data"], "data"), _lengths(fields["lengths"])
        check_padded((*data.shape[1::-1], *data.shape[2:]), lengths)
        self.batch, self.fields = batch, fields
        self.steps, count, *step = data.shape
        columns = np.argsort(_lengths(fields["indices"]))
        self.lengths: HostArray = lengths[columns]
        self.places = (np.arange(self.steps) * count + columns[:, None])[mask_of(self.lengths, self.steps)]
        self.rows = ops.pick_rows(tape, ops.reshape(tape, data, (self.steps * count, *step)), self.places)

    def like(self, tape: Tape | None, rows: Value) -> object:
        index = np.full(self.steps * len(self.lengths), -1)
        index[self.places] = np.arange(len(self.places))
        shape = (self.steps, len(self.lengths), *rows.shape[1:])
        changed = {"data": ops.reshape(tape, ops.pick_rows(tape, rows, index), shape)}
        return trees.rebuild(self.batch, list((self.fields | changed).values()))


def pad(tape: Tape | None, rows: Value, lengths: HostArray, steps: int | None = None) -> Value:
    index = padding_index(lengths, steps)
    return ops.reshape(tape, ops.pick_rows(tape, rows, index.ravel()), (*index.shape, *rows.shape[1:]))


def unpad(tape: Tape | None, data: Value, lengths: HostArray) -> Value:
    batch, steps, *rest = data.shape
    flat = ops.reshape(tape, data, (batch * steps, *rest))
    return ops.pick_rows(tape, flat, np.flatnonzero(mask_of(lengths, steps)))


def _value(x: object, what: str) -> Value:
    value = x if type(x) is Value else as_value(x)
    if type(value) is not Value or not value.shape:
        raise not_a_sequence(what, x)
    return value


def _lengths(given: object) -> HostArray:
    return read_lengths(given.array if type(given) is Value else given)
