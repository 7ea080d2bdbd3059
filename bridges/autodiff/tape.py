"""Reverse-mode differentiation across frameworks.

Each stage leaves one record, with a pullback from its own framework. Combinators therefore only
have to run forward, and summing at a fan-out, skipping unwanted work and second derivatives are
written once, here.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from bridges.arrays.framework import Array, Arrays
from bridges.autodiff.stages import Watcher, as_stage
from bridges.autodiff.values import Slot, Value, slot_of
from bridges.errors import UnsupportedOperationError

Gradients = list[Array | None]
Flags = tuple[bool, ...]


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
        """Whether nothing else holds the memory of a gradient that the last call returned."""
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
            needed.update(filter(None, record.outputs))
    totals: dict[Hashable, Value] = {}
    for slot, seed in seeds:
        totals[slot] = _sum(slot, totals[slot], seed, onto) if slot in totals else seed
    remaining = list(tape) if retain else tape
    while remaining:
        record = remaining.pop()
        incoming = [totals.pop(slot, None) for slot in record.outputs]
        mask = list(map(needed.__contains__, record.sources))
        if any(mask) and any(incoming):
            outgoing = as_stage(
                record.stage, "backward", watcher, _pull, record, incoming, mask, retain, onto
            )
            for source, gradient in zip(record.sources, outgoing):
                if gradient is not None:
                    known = totals.get(source)
                    totals[source] = gradient if known is None else _sum(source, known, gradient, onto)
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


def _sum(source: Hashable, first: Value, second: Value, onto: Tape | None) -> Value:
    from bridges.autodiff.ops import add  # ops are recorded on tapes in turn

    if isinstance(source, Slot):
        first, second = (part.moved(source.arrays, source.device, source.dtype) for part in (first, second))
    return add(onto, [first, second])
