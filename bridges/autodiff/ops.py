"""The array arithmetic of combinators, for every framework. It is all linear, so it has every derivative."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence

import numpy as np

from bridges.arrays.crossing import from_host
from bridges.arrays.dtypes import common_dtype
from bridges.arrays.framework import Array, Arrays
from bridges.arrays.memory import HostArray, alias
from bridges.autodiff.tape import Gradients, Pullback, Record, Tape
from bridges.autodiff.values import Slot, Value, zeros
from bridges.errors import ArgumentError

_Map = Callable[[list[Array]], list[Array]]


class _Transpose(Pullback):
    keeps = False

    def __init__(
        self, forward: _Map, transpose: _Map, inputs: list[Slot], outputs: list[Slot], unrelated: int = 0
    ) -> None:
        self.arrays = outputs[0].arrays
        self.forward, self.transpose, self.inputs, self.outputs = forward, transpose, inputs, outputs
        # A linear map's gradient does not depend on its inputs, which are the first so many sources.
        self.unrelated = unrelated

    def __call__(self, cotangents: Gradients, wanted: Sequence[bool], retain: bool) -> Gradients:
        given = cotangents[-len(self.outputs) :]
        filled = [slot.zeros() if array is None else array for array, slot in zip(given, self.outputs)]
        return [None] * self.unrelated + self.transpose(filled)

    def differentiate(self, cotangents: Gradients, wanted: Sequence[bool]) -> tuple[Gradients, Pullback]:
        unrelated = len(wanted) + len(cotangents) - len(self.outputs)
        second = _Transpose(self.transpose, self.forward, self.outputs, self.inputs, unrelated)
        return self(cotangents, wanted, True), second


def _linear(tape: Tape | None, inputs: list[Value], forward: _Map, transpose: _Map, new: bool) -> list[Value]:
    """Apply a linear map to values that are in one place. `new` says that it allocates its results."""
    arrays = inputs[0].arrays
    borrowed = not new and any(value.borrowed for value in inputs)
    results = forward([value.array for value in inputs])
    outputs = [
        Value(arrays.plain(array), arrays, None, new and arrays.mutable, borrowed) for array in results
    ]
    if not new:
        for value in inputs:
            value.fresh = False
    if tape is not None and any(value.slot for value in inputs):
        slots = [Slot(value) for value in outputs]
        for value, slot in zip(outputs, slots):
            value.slot = slot
        pullback = _Transpose(forward, transpose, [Slot(value) for value in inputs], slots)
        tape.append(Record([value.slot for value in inputs], slots, pullback, "(arithmetic)"))
    return outputs


def _together(values: Sequence[Value]) -> list[Value]:
    """Return the values in the place of the first, and in one dtype."""
    arrays, device = values[0].arrays, values[0].device
    dtype = arrays.narrowed(common_dtype({value.dtype for value in values}))
    return [value.moved(arrays, device, dtype) for value in values]


def add(tape: Tape | None, values: Sequence[Value]) -> Value:
    if len(values) == 1:
        return values[0]
    shapes, arrays = [value.shape for value in values], values[0].arrays
    try:
        np.broadcast_shapes(*([1 if n is None else n for n in shape] for shape in shapes))  # None is open.
    except ValueError:
        raise ArgumentError(
            f"cannot add arrays of shapes {shapes}. Make the branches end in one shape"
        ) from None
    return _linear(
        tape,
        _together(values),
        lambda terms: [functools.reduce(operator.add, terms)],
        lambda total: [_sum_to(arrays, total[0], shape) for shape in shapes],
        new=True,
    )[0]


def _sum_to(arrays: Arrays, x: Array, shape: tuple[int, ...]) -> Array:
    full = tuple(x.shape)
    if full == shape:
        return x
    padded = (1,) * (len(full) - len(shape)) + shape
    axes = tuple(axis for axis, (size, kept) in enumerate(zip(full, padded)) if size != kept)
    return arrays.plain(arrays.xp.reshape(arrays.xp.sum(x, axes) if axes else x, shape))


def _joiners(arrays: Arrays, sizes: Sequence[int], axis: int) -> tuple[_Map, _Map]:
    ends = list(itertools.accumulate(sizes))
    return (
        lambda parts: [arrays.xp.concatenate(parts, axis)],
        lambda whole: [
            whole[0][(slice(None),) * axis + (slice(end - size, end),)] for size, end in zip(sizes, ends)
        ],
    )


def concatenate(tape: Tape | None, values: Sequence[Value], axis: int) -> Value:
    shapes = [value.shape for value in values]
    rank = len(shapes[0])
    at = axis % rank if -rank <= axis < rank else None
    others = (set(sizes) - {None} for index, sizes in enumerate(zip(*shapes)) if index != at)
    if at is None or len(set(map(len, shapes))) > 1 or any(len(sizes) > 1 for sizes in others):
        raise ArgumentError(
            f"cannot join arrays of shapes {list(dict.fromkeys(shapes))[:6]} along axis {axis}. "
            "All other axes must have the same size"
        )
    if len(values) == 1:
        return values[0]
    join, cut = _joiners(values[0].arrays, [shape[at] or 0 for shape in shapes], at)
    return _linear(tape, _together(values), join, cut, new=True)[0]


def split_rows(tape: Tape | None, value: Value, sizes: Sequence[int]) -> list[Value]:
    join, cut = _joiners(value.arrays, sizes, 0)
    fresh = value.fresh
    parts = _linear(tape, [value], cut, join, new=False)
    for part in parts:
        part.fresh = fresh  # The parts do not overlap.
    return parts


def _relabel(tape: Tape | None, value: Value, forward: _Map, transpose: _Map) -> Value:
    fresh = value.fresh
    [result] = _linear(tape, [value], forward, transpose, new=False)
    result.fresh = fresh
    return result


def reshape(tape: Tape | None, value: Value, shape: tuple[int, ...]) -> Value:
    xp, before = value.arrays.xp, value.shape
    return _relabel(tape, value, lambda x: [xp.reshape(x[0], shape)], lambda y: [xp.reshape(y[0], before)])


def move_axes(tape: Tape | None, value: Value, axes: tuple[int, ...], to: tuple[int, ...]) -> Value:
    if axes == to:
        return value
    xp = value.arrays.xp
    return _relabel(
        tape, value, lambda x: [xp.moveaxis(x[0], axes, to)], lambda y: [xp.moveaxis(y[0], to, axes)]
    )


def permute(tape: Tape | None, value: Value, axes: Sequence[int]) -> Value:
    """Reorder all axes, as `numpy.transpose` does."""
    return move_axes(tape, value, tuple(axes), tuple(range(len(axes))))


def broadcast(tape: Tape | None, value: Value, shape: tuple[int, ...]) -> Value:
    arrays, before = value.arrays, value.shape

    def spread(given: list[Array]) -> list[Array]:
        wide = arrays.xp.broadcast_to(given[0], shape)
        # NumPy marks the result as read-only, for which it would be copied on the way to other frameworks.
        return [alias(wide, writable=True) if arrays.has_read_only and given[0].flags.writeable else wide]

    return _linear(tape, [value], spread, lambda y: [_sum_to(arrays, y[0], before)], new=False)[0]


def _stackers(arrays: Arrays) -> tuple[_Map, _Map]:
    return (
        lambda rows: [arrays.xp.stack(rows)],
        lambda whole: [arrays.plain(whole[0][index]) for index in range(whole[0].shape[0])],
    )


def stack(tape: Tape | None, values: Sequence[Value]) -> Value:
    if len({value.shape for value in values}) > 1:
        raise ArgumentError(
            f"cannot stack arrays of shapes {list(dict.fromkeys(v.shape for v in values))[:6]}"
        )
    return _linear(tape, _together(values), *_stackers(values[0].arrays), new=True)[0]


def unstack(tape: Tape | None, value: Value) -> list[Value]:
    join, cut = _stackers(value.arrays)
    return _linear(tape, [value], cut, join, new=False)


def pick_rows(tape: Tape | None, value: Value, rows: HostArray) -> Value:
    """Return the rows at these indices, each at most once. -1 stands for a row of zeros."""
    arrays, device = value.arrays, value.device
    inverse = np.full(value.shape[0], -1)
    inverse[rows[rows >= 0]] = np.flatnonzero(rows >= 0)

    def picker(index: HostArray) -> _Map:
        def pick(given: list[Array]) -> list[Array]:
            [x] = given
            if not index.size or not x.shape[0]:
                return [zeros(arrays, (len(index), *x.shape[1:]), arrays.dtype(x), device)]
            if index.min() < 0:
                x = arrays.xp.concatenate([x, zeros(arrays, (1, *x.shape[1:]), arrays.dtype(x), device)], 0)
            return [arrays.take(x, from_host(index % x.shape[0], arrays, device))]

        return pick

    return _linear(tape, [value], picker(rows), picker(inverse), new=True)[0]
