"""Reverse-mode differentiation across frameworks.

Each stage leaves one record, with a pullback from its own framework. Combinators therefore only
have to run forward, and summing at a fan-out, skipping unwanted work and second derivatives are
written once, here.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from bridges.arrays.framework import Array, Arrays
from bridges.errors import UnsupportedOperationError
from bridges.models.stages import Watcher, stage_scope
from bridges.models.values import Slot, Value, slot_of

Gradients = list[Array | None]


class Pullback:
    """Maps the gradients of one call's outputs to those of its sources, inside one framework.

    Attributes:
        arrays: The framework of the gradients that it returns.
        writes: Whether it may write to the gradients that it is given.
        keeps: Whether its results may share their memory with no way to tell.
        trusting: Whether the caller has promised not to write to anything.
    """

    arrays: Arrays
    writes = False
    keeps = True
    trusting = False

    def __call__(self, cotangents: Gradients, wanted: Sequence[bool], retain: bool) -> Gradients:
        """None is zero, in and out. Without `retain`, it is not called again."""
        raise NotImplementedError

    def differentiate(self, cotangents: Gradients, wanted: Sequence[bool]) -> tuple[Gradients, "Pullback"]:
        """The same gradients, and their own pullback to the sources followed by the cotangents."""
        raise UnsupportedOperationError(
            "this stage has no second derivative. Write it in torch, TensorFlow or JAX to get one"
        )

    def is_fresh(self, gradient: Array) -> bool:
        return False


class Record(NamedTuple):
    sources: Sequence[Hashable | None]  # slots and weights
    outputs: Sequence[Slot | None]
    pullback: Pullback
    stage: str


Tape = list[Record]

ALWAYS = "always"  # as a source, it makes a pullback run for its side effects


def backpropagate(
    tape: Tape,
    seeds: Sequence[tuple[Slot, Value]],
    wanted: set[Hashable],
    retain: bool,
    onto: Tape | None = None,
    watcher: Watcher | None = None,
) -> dict[Hashable, Value]:
    """The gradients of the `wanted` slots and weights. With `onto`, this is itself recorded there."""
    needed = {*wanted, ALWAYS}
    for record in tape:
        if not needed.isdisjoint(record.sources):
            needed.update(slot for slot in record.outputs if slot is not None)
    totals: dict[Hashable, Value] = {}
    for slot, seed in seeds:
        _accumulate(totals, slot, seed, onto)
    remaining = list(tape) if retain else tape
    while remaining:
        record = remaining.pop()
        incoming = [totals.pop(slot, None) for slot in record.outputs]
        mask = [source in needed for source in record.sources]
        if any(mask) and any(incoming):
            with stage_scope(record.stage, "backward", watcher):
                outgoing = _pull(record, incoming, mask, retain, onto)
            for source, gradient in zip(record.sources, outgoing):
                if gradient is not None:
                    _accumulate(totals, source, gradient, onto)
    return totals


def _pull(
    record: Record, incoming: list[Value | None], mask: list[bool], retain: bool, onto: Tape | None
) -> list[Value | None]:
    pullback = record.pullback
    keeps = (pullback.keeps or onto is not None) and not pullback.trusting
    cotangents = [
        value.lend(slot.arrays, slot.device, slot.dtype, pullback.writes, keeps, False)
        if value and slot
        else None
        for value, slot in zip(incoming, record.outputs)
    ]
    if onto is None:
        gradients = pullback(cotangents, mask, retain)
    else:
        gradients, second = pullback.differentiate(cotangents, mask)
    borrowed = not keeps and any(value.borrowed for value in incoming if value)
    outgoing: list[Value | None] = []
    for gradient, is_wanted in zip(gradients, mask):
        if gradient is None or not is_wanted:
            outgoing.append(None)
        elif type(gradient) is Value:  # from any framework
            outgoing.append(gradient)
        else:
            fresh = pullback.trusting or pullback.is_fresh(gradient)
            outgoing.append(Value(gradient, pullback.arrays, None, fresh, borrowed and not fresh))
    if onto is not None:
        for value in filter(None, outgoing):
            value.track()
        sources = [*record.sources, *map(slot_of, incoming)]
        onto.append(Record(sources, list(map(slot_of, outgoing)), second, record.stage))
    return outgoing


def _accumulate(totals: dict[Hashable, Value], key: Hashable, gradient: Value, onto: Tape | None) -> None:
    if key not in totals:
        totals[key] = gradient
        return
    from bridges.models.ops import add  # ops are recorded on tapes in turn

    first = totals[key]
    if isinstance(key, Slot):
        first, gradient = (part.moved(key.arrays, key.device, key.dtype) for part in (first, gradient))
    totals[key] = add(onto, [first, gradient])
