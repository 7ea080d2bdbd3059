"""Carries a pass from forward to backward through a compiled host, which can only carry arrays.

Forward keeps the pass and gives out a ticket for it. Nothing says whether backward will ever come, so
only the latest passes are kept. Without its pass, backward runs it again, with the same key.
"""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from bridges.arrays.convert import to_numpy
from bridges.autodiff.derivatives import Derivative
from bridges.autodiff.tape import Flags
from bridges.autodiff.values import as_value
from bridges.errors import BackwardError
from bridges.hosts.steps import Evaluated, Gradient, Spec, Step

MAX_PASSES = 4  # in the whole process
TICKET = Spec((), np.dtype("int32"))
_NO_TICKET = 0

_numbers = itertools.count()
_keepers: "weakref.WeakValueDictionary[int, Keeping]" = weakref.WeakValueDictionary()  # oldest ticket first
_lock = threading.Lock()


class Keeping(Step):
    """Takes the arrays of `parent`. Gives its results and then a ticket for their derivative by `wanted`.

    Args:
        locate: For a host whose arrays are valid only during a call: where they are. A pass is good
            for as long as backward finds the same arrays in the same places.

    Attributes:
        is_needed: False while the host knows that no backward will come.
    """

    is_needed = True

    def __init__(
        self, parent: Step, wanted: Flags, locate: Callable[[Sequence[Any]], Hashable] = len
    ) -> None:
        self.parent, self.wanted, self.locate = parent, wanted, locate
        self.model, self.training = parent.model, parent.training
        self._passes: dict[int, tuple[Derivative, Hashable]] = {}

    def evaluate(self, arrays: Sequence[Any], wanted: Flags) -> Evaluated:
        keeps = self.is_needed and not any(wanted)
        if keeps:  # first, so that the memory is free for this pass
            _make_room()
        results, derivative = self.parent.evaluate(arrays, self.wanted if keeps else wanted)
        ticket = _NO_TICKET
        if keeps and derivative is not None:
            ticket = 1 + next(_numbers) % 2**30
            self._passes[ticket], derivative = (derivative, self.locate(arrays)), None
            with _lock:
                _keepers[ticket] = self
        return [*results, as_value(np.array(ticket, TICKET.dtype))], derivative and derivative.padded(
            results=1
        )

    def take(self, ticket: int, arrays: Sequence[Any]) -> Derivative | None:
        with _lock:
            _keepers.pop(ticket, None)
        derivative, places = self._passes.pop(ticket, (None, None))
        return derivative if places == self.locate(arrays) else None

    def drop(self, ticket: int) -> None:
        """Takes no lock, since finalizers call it."""
        self._passes.pop(ticket, None)


def _make_room() -> None:
    with _lock:
        for ticket, keeper in list(_keepers.items())[: 1 - MAX_PASSES]:
            del _keepers[ticket]
            keeper.drop(ticket)


class Resuming(Step):
    """The `Gradient` of a kept step's parent. It takes the ticket as its last array."""

    def __init__(self, kept: Keeping) -> None:
        self.kept, self.model, self.training = kept, kept.model, kept.training

    def evaluate(self, arrays: Sequence[Any], wanted: Flags) -> Evaluated:
        parent, flags = self.kept.parent, self.kept.wanted
        derivative = self.kept.take(int(to_numpy(arrays[-1])), arrays[: len(flags)])
        if derivative is not None and not any(wanted):
            with contextlib.suppress(BackwardError):  # the model's own parameters have been written to
                return Gradient(parent, flags, derivative).evaluate(arrays[:-1], wanted[:-1])
        del derivative
        gradients, second = Gradient(parent, flags).evaluate(arrays[:-1], wanted[:-1])
        return gradients, second and second.padded(sources=1)
