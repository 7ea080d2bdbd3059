"""Carries a pass from forward to backward through a compiled host, which can only carry arrays.

Forward saves the pass and gives out a ticket for it. Nothing says whether backward will ever come, so each
host keeps passes only up to a budget. Without its pass, backward runs it again and checks that it is the same.
"""

import contextlib
import itertools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from bridges.arrays.convert import to_numpy
from bridges.arrays.dtypes import is_differentiable
from bridges.autodiff.derivatives import Derivative
from bridges.autodiff.tape import Flags
from bridges.autodiff.values import Value, as_value, to_host
from bridges.errors import BackwardError
from bridges.hosts.shapes import Spec
from bridges.hosts.steps import Batch, Evaluated, Step
from bridges.hosts.transforms import Gradient
from bridges.models.traces import remembered, same_results

BUDGET = 2**30  # The bytes that one host may hold in passes, beyond the latest.
MIN_PASS_BYTES = 2**16  # Python's objects and the framework's graph take memory too.
TICKET = Spec((), np.dtype("int32"))
NO_TICKET = 0


class _Saved(NamedTuple):
    derivative: Derivative
    condition: Hashable
    nbytes: int


class PassStore:
    """The passes that one host has saved, oldest first."""

    def __init__(self) -> None:
        self._passes: dict[int, _Saved] = {}
        self._numbers = itertools.count()
        self._lock = threading.RLock()  # A finalizer may drop a pass while its thread is in here.
        self.nbytes = 0

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return PassStore, ()

    def make_room(self, nbytes: int) -> None:
        with self._lock:
            while self._passes and self.nbytes + nbytes > BUDGET:
                self.drop(next(iter(self._passes)))

    def save(self, derivative: Derivative, condition: Hashable, nbytes: int) -> int:
        with self._lock:
            ticket = 1 + next(self._numbers) % 2**30
            self._passes[ticket] = _Saved(derivative, condition, nbytes)
            self.nbytes += nbytes
        return ticket

    def take(self, ticket: int, condition: Hashable) -> Derivative | None:
        """Remove a pass, and return it if it was saved under the same condition."""
        saved = self.drop(ticket)
        return saved.derivative if saved and saved.condition == condition else None

    def drop(self, ticket: int) -> _Saved | None:
        with self._lock:
            saved = self._passes.pop(ticket, None)
            self.nbytes -= saved.nbytes if saved else 0
        return saved


class SavedForward(Step):
    """Takes the arrays of `parent`. It gives its results, and then a ticket for their derivative by `wanted`.

    Args:
        locate: For a host whose arrays are valid only during a call: where they are. A pass is good
            for as long as backward finds the same arrays in the same places.

    Attributes:
        is_needed: False while the host knows that no backward will come.
    """

    is_needed = True

    def __init__(
        self, parent: Step, wanted: Flags, store: PassStore, locate: Callable[[Sequence[Any]], Hashable] = len
    ) -> None:
        self.parent, self.wanted, self.store, self.locate = parent, wanted, store, locate
        self.model, self.training = parent.model, parent.training
        self._sizes: dict[Hashable, int] = {}
        self._latest_size = 0

    def needs_axis(self, mapped: Flags) -> Flags:
        return self.parent.needs_axis(tuple(map(max, mapped, self.wanted)))

    def evaluate(self, arrays: Sequence[Any], wanted: Flags, batch: Batch | None = None) -> Evaluated:
        saves = self.is_needed and not any(wanted)
        if saves:  # This comes first, so that the memory is free for the new pass.
            self.store.make_room(self._latest_size)
        results, derivative, is_fresh = self.parent.evaluate(arrays, self.wanted if saves else wanted, batch)
        ticket = NO_TICKET
        if saves and derivative is not None:
            shapes = tuple([slot and slot.shape for slot in derivative.results])
            self._latest_size = max(remembered(self._sizes, shapes, derivative.nbytes), MIN_PASS_BYTES)
            ticket, derivative = (
                self.store.save(derivative, (batch, self.locate(arrays)), self._latest_size),
                None,
            )
        results.append(as_value(np.full(batch.size if batch else (), ticket, TICKET.dtype)))
        return Evaluated(results, derivative and derivative.padded(results=1), is_fresh)

    def resume(self, arrays: Sequence[Any], ticket: Any, batch: Batch | None) -> Derivative | None:
        """Take the pass of a ticket, if it is still there and good for these arrays of `parent`."""
        number = to_numpy(ticket.array if type(ticket) is Value else ticket).flat[0]
        return self.store.take(int(number), (batch, self.locate(arrays)))

    def repeat(
        self, arrays: Sequence[Any], wanted: Flags, before: Sequence[Any], batch: Batch | None
    ) -> Derivative | None:
        """Run the pass again. It must give the results that it gave `before`, where those are not None."""
        results, derivative, _ = self.parent.evaluate(arrays, wanted, batch)
        for new, old in zip(results, map(as_value, before)):
            is_float = type(new) is type(old) is Value and is_differentiable(new.dtype)
            if is_float and not same_results(np.broadcast_to(to_host(old), new.shape), to_host(new)):
                raise BackwardError(
                    f"backward had to run {self.model.name} again, and that gave other outputs, so its "
                    "gradient is lost. Either its weights have changed, or it has a counter or a random "
                    "generator of its own. Draw from its framework's generator, which follows the key"
                )
        return derivative


class SavedGradient(Step):
    """The `Gradient` of a saved step's parent.

    It takes the parent's arrays, a gradient or None for each of its results, those results, and the ticket.
    """

    def __init__(self, saved: SavedForward) -> None:
        self.saved, self.model, self.training = saved, saved.model, saved.training

    def needs_axis(self, mapped: Flags) -> Flags:
        count = len(self.saved.wanted)
        return self.saved.needs_axis(mapped[:count]) + (True,) * (len(mapped) - 1 - count) + mapped[-1:]

    def evaluate(self, arrays: Sequence[Any], wanted: Flags, batch: Batch | None = None) -> Evaluated:
        saved, count = self.saved, len(self.saved.wanted)
        end = count + (len(arrays) - count) // 2
        own = batch and Batch(batch.size, batch.mapped[:count])
        derivative = saved.resume(arrays[:count], arrays[-1], own)
        if derivative is not None and not any(wanted):
            with contextlib.suppress(BackwardError):  # The model's own parameters have been written to.
                return Gradient(saved.parent, saved.wanted, derivative).evaluate(arrays[:end], wanted[:end])
        del derivative
        again = saved.repeat(arrays[:count], tuple(map(max, saved.wanted, wanted)), arrays[end:-1], own)
        gradients, second, is_fresh = Gradient(saved.parent, saved.wanted, again).evaluate(
            arrays[:end], wanted[:end]
        )
        return Evaluated(gradients, second and second.padded(sources=len(arrays) - end), is_fresh)
