"""`with_padded`: sequences of several lengths into a stage that wants one rectangular batch."""

from typing import Any, NamedTuple

import numpy as np

from bridges.arrays import trees
from bridges.arrays.crossing import from_host
from bridges.arrays.memory import HostArray
from bridges.arrays.sequences import mask_of
from bridges.autodiff import ops
from bridges.autodiff.values import Value
from bridges.errors import ArgumentError
from bridges.models.model import Args, Kwargs, Model
from bridges.models.passes import Pass
from bridges.models.shim import Shim
from bridges.pipelines.combinators import Chain, Select, Wrapper
from bridges.pipelines.sequences import pad, read_sequences, unpad

# In order of preference: torch's transformers also have a `mask`, which means something else.
_MARKS_PADDING = ("src_key_padding_mask", "key_padding_mask")
_KEYWORDS = (*_MARKS_PADDING, "lengths", "seq_lengths", "attention_mask", "mask")


class _Axes(NamedTuple):
    batch: int | None
    time: int | None


class WithPadded(Wrapper):
    name = "with_padded"
    batches, needs_values = False, True

    def __init__(self, stage: Any, time_major: bool | None) -> None:
        super().__init__(stage)
        first = self.stage
        while isinstance(first, Chain) or (isinstance(first, Wrapper) and first.name != "unpack"):
            first = next(iter(first.stages().values()))
        self.first = first if isinstance(first, Shim) else None
        self.time_major = (
            bool(self.first and self.first.guest.time_major) if time_major is None else time_major
        )
        self.axes: dict[trees.Structure, list[_Axes]] = {}

    def run(self, run: Pass, args: Args, kwargs: Kwargs) -> Any:
        if len(args) != 1:
            raise ArgumentError(
                f"stage {run.label(self.name)} takes the sequences as its one positional argument"
            )
        batch = read_sequences(run.tape, args[0])
        rows, lengths = batch.rows, batch.lengths
        if not lengths.any():
            raise ArgumentError(f"stage {run.label(self.name)} needs at least one sequence that is not empty")
        rows.fresh = False
        groups = self._groups(lengths)
        starts = lengths.cumsum() - lengths
        order = np.concatenate(
            [np.arange(starts[i], starts[i] + lengths[i]) for group in groups for i in group]
        )
        if len(groups) == 1:
            parts = [rows]
        else:
            sizes = [int(lengths[group].sum()) for group in groups]
            parts = ops.split_rows(run.tape, ops.pick_rows(run.tape, rows, order), sizes)
        results = [
            trees.flatten(self._feed(run, part, lengths[group], kwargs)) for part, group in zip(parts, groups)
        ]

        leaves, structure = results[0]
        if structure not in self.axes:
            self.axes[structure] = self._find_axes(run, parts[0], lengths[groups[0]], kwargs, leaves)
        merged = []
        for axes, pieces in zip(self.axes[structure], zip(*(result[0] for result in results))):
            if axes.batch is None:
                if len(pieces) > 1 and type(pieces[0]) is Value:
                    raise ArgumentError(
                        f"an output of stage {run.label(self.name)} has no batch axis, so its groups cannot be "
                        "joined. Move the reduction after with_padded, or give the stage a `mask` argument"
                    )
                merged.append(pieces[0])
            elif axes.time is None:
                merged.append(_join_pooled(run, pieces, axes.batch, groups, lengths))
            else:
                steps = [
                    unpad(
                        run.tape,
                        ops.move_axes(run.tape, piece, (axes.batch, axes.time), (0, 1)),
                        lengths[group],
                    )
                    for piece, group in zip(pieces, groups)
                ]
                joined = ops.concatenate(run.tape, steps, 0)
                if len(groups) > 1:
                    joined = ops.pick_rows(run.tape, joined, np.argsort(order))
                merged.append(batch.like(run.tape, joined))
        return structure.unflatten(merged)

    def _keyword(self) -> str | None:
        if self.first is None or self.first.guest.ignores_padding():
            return None
        return next((name for name in _KEYWORDS if name in self.first.guest.padding_arguments()), None)

    def _groups(self, lengths: HostArray) -> list[HostArray]:
        """The sequences to run together. Empty ones are left out, since most stages refuse them."""
        told = self.first if self._keyword() else None
        leaves = [stage for _, stage in self.stage.walk() if not stage.stages()]
        if all(
            isinstance(stage, Select)
            or (stage is told and leaves.count(stage) == 1)
            or (isinstance(stage, Shim) and stage.guest.ignores_padding() and not self.time_major)
            for stage in leaves
        ):
            return [np.flatnonzero(lengths)]
        return [np.flatnonzero(lengths == length) for length in np.unique(lengths[lengths > 0])[::-1]]

    def _feed(self, run: Pass, rows: Value, lengths: HostArray, kwargs: Kwargs) -> Any:
        x = pad(run.tape, rows, lengths)
        mask, keyword = mask_of(lengths, x.shape[1]), self._keyword()

        def constant(values: HostArray) -> Value:
            return Value(from_host(values, x.arrays, x.device), x.arrays)

        if self.time_major:
            x = ops.move_axes(run.tape, x, (0, 1), (1, 0))
        elif not mask.all():
            x.mask = constant(mask)
        if keyword is not None:
            given = lengths if keyword.endswith("lengths") else ~mask if keyword in _MARKS_PADDING else mask
            kwargs = kwargs | {keyword: constant(given)}
        return self.stage.run(run.but(padded=True), (x,), kwargs)

    def _find_axes(
        self, run: Pass, rows: Value, lengths: HostArray, kwargs: Kwargs, leaves: list[Any]
    ) -> list[_Axes]:
        """Tell batch and time from a feature axis of the same size, by one call on another shape."""
        before = len(lengths), int(lengths.max())
        steps = before[1] - 1 if before[1] > 1 else 2
        after = next(size for size in (2, 3, 4) if size not in (before[0], steps)), steps
        index = np.full(after[0] * after[1], -1)
        probe = run.but(
            tape=None, frozen=True, values=dict(run.values), penalties=[], seeds=None, watcher=None
        )
        other = self._feed(probe, ops.pick_rows(None, rows, index), np.full(after[0], after[1]), kwargs)
        found = []
        for leaf, twin in zip(leaves, trees.flatten(other)[0]):
            changes = list(zip(leaf.shape, twin.shape)) if type(leaf) is Value else []
            known = list(zip(before, after))
            batch, time = (changes.index(change) if change in changes else None for change in known)
            if sum(old != new for old, new in changes) > (batch is not None) + (time is not None):
                raise ArgumentError(
                    f"stage {run.label(self.name)} gave shape {leaf.shape} for {before[1]} steps. Each output "
                    "must have one row for each step, or one for each sequence"
                )
            found.append(_Axes(batch, time))
        return found


def _join_pooled(run: Pass, pieces: Args, axis: int, groups: list[HostArray], lengths: HostArray) -> Value:
    if len(groups) == 1 and lengths.all():
        return pieces[0]  # type: ignore[no-any-return]
    index = np.full(len(lengths), -1)
    members = np.concatenate(groups)
    index[members] = np.arange(len(members))
    joined = ops.concatenate(run.tape, [ops.move_axes(run.tape, piece, (axis,), (0,)) for piece in pieces], 0)
    return ops.move_axes(run.tape, ops.pick_rows(run.tape, joined, index), (0,), (axis,))


def with_padded(stage: Any, *, time_major: bool | None = None) -> Model:
    """Feed sequences of several lengths to a stage, so that padding changes nothing.

    They come as a list of arrays, a `Ragged` or a `Padded`, as Thinc's classes of those names, or as a
    ragged or nested tensor.

    The stage gets one (batch, time, ...) array, with a mask or lengths if it takes them, and is
    otherwise called once for each length. Outputs with a time axis come back in the form of the input.

    Args:
        time_major: Give the stage (time, batch, ...). By default, only torch's layers without
            `batch_first` get that.
    """
    return WithPadded(stage, time_major)
