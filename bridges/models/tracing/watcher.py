"""Runs a trace, and says for how long replaying it gives what an eager call would."""

import random
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

from bridges.autodiff.weights import Weight
from bridges.models.tracing.calls import CallObserver, Stop
from bridges.models.tracing.contents import Buffer
from bridges.models.tracing.places import Attributes, Place, Snapshot
from bridges.models.tracing.reads import Reads
from bridges.models.tracing.watched import WatchedGuest

_Result = TypeVar("_Result")

# These rough costs, in nanoseconds, only choose between two ways that are both right.
_TO_COMPARE_AN_ITEM, _TO_COMPARE_A_BYTE, _OF_A_PYTHON_CALL, _ALWAYS_AFFORDABLE = 8, 0.2, 200, 500_000


_UNNAMED = ("", "cell_contents")  # Such a change goes by the name of its place.


class NeedsEager(Exception):
    """The call cannot be traced exactly. What the attempt wrote has been undone."""


class _Running(threading.local):
    observer: CallObserver | None = None


_running = _Running()


def stop_enclosing_trace() -> None:
    """Send a model that is being traced back to eager calls, since it cannot see into the wrapped one."""
    if _running.observer is not None:
        _running.observer.stop("it calls another wrapped model")


class Watcher:
    """Follows all the tracing that is done for one kind of call.

    Attributes:
        reason: Why that kind of call has to run eagerly, once that is known.
        has_failed: Whether that reason is an error, which a bad input may have caused.
        written: The places that the trace wrote to.
    """

    def __init__(
        self, guest: WatchedGuest, engine: str, arguments: Iterable[object], lock: "threading.RLock"
    ) -> None:
        self.guest, self.lock = guest, lock
        self.reason: str | None = None
        self.has_failed = False
        self._is_mixed = False  # Whether its traces have seen different states of the model.
        self.written: list[Place] = []
        self._reads = Reads(guest, engine, [*guest.roots(), *arguments])
        self._observer = CallObserver(self._reads)
        self._sort_places()

    @property
    def ran_user_code(self) -> bool:
        return self._observer.ran_user_code

    def run(self, trace: Callable[[], _Result]) -> _Result:
        """Return what `trace` returns, or raise `NeedsEager`."""
        if _running.observer is self._observer:
            return trace()
        with self.lock:
            if self.reason is None:
                try:
                    return self._run(trace)
                except Stop:
                    pass
                except Exception as error:  # Code fails on tracers in every way. A real fault recurs eagerly.
                    self.has_failed = self.reason is None and not isinstance(error, NeedsEager)
                    self.reason = self.reason or failure(error)
        raise NeedsEager(self.reason)

    def rehearse(self, work: Callable[[], _Result]) -> _Result:
        """Return what `work` returns, whatever it calls, and undo its writes and draws."""
        self._observer.can_stop, weights = False, self.guest.known_weights
        with self.lock:
            try:
                with self._observer.observing():
                    return work()
            finally:
                self._undo(set(), weights)

    def _run(self, trace: Callable[[], _Result]) -> _Result:
        reads, enclosing, weights = self._reads, _running.observer, self.guest.known_weights
        # A backward pass is traced later than its forward pass, and the user may have written in between.
        earlier = {id(part) for part in self._changed_parts()}
        for generator in reads.generators.values():
            generator.mark()
        try:
            _running.observer = self._observer
            if reads.obstacle is None:
                with self._observer.observing():
                    result = trace()
        finally:
            _running.observer = enclosing
            effect = self._undo(earlier, weights)
            self.guest.weights()
            self._sort_places()
            self.reason = reads.obstacle or effect
        self.reason = self.reason or self._too_costly()
        if self.reason is not None:
            raise Stop
        return result

    def _changed_parts(self) -> list[Place | Buffer]:
        places = [place for place in self._reads.places.values() if place.changes()]
        return [*places, *(buffer for buffer in self._reads.buffers.values() if buffer.has_changed())]

    def _undo(self, earlier: set[int], weights: Mapping[str, Weight]) -> str | None:
        """Put back what the trace wrote or drew, so that the eager call does it once, and say what it was.

        A change that the user's code cannot have made is a library's or another thread's. It stays, and makes
        the trace stale.
        """
        if not self.guest.weights().keys() <= weights.keys():
            return None  # It has built a part of the model, and half of that cannot be undone.
        reads, effect = self._reads, None
        for part in self._changed_parts():
            for name in [""] if isinstance(part, Buffer) else part.changes():
                if id(part) not in earlier and self._is_own_write(part, name):
                    part.restore() if isinstance(part, Buffer) else part.restore(name)
                    self.written += [part] if isinstance(part, Place) else []
                    effect = (
                        f"it writes to `{reads.labels.get(id(part.owner)) if name in _UNNAMED else name}`"
                    )
                elif isinstance(part, Attributes) and name not in part.before and part.read()[name] is None:
                    part.before[name] = None  # A library has cleared a cache that it had never filled.
                else:
                    self._is_mixed = True
        if self._observer.random_state is not None:
            random.setstate(self._observer.random_state)
        for generator in reads.generators.values():
            if generator.has_changed():
                generator.restore()
                effect = "it draws NumPy's random numbers"
        return effect

    def _is_own_write(self, part: Place | Buffer, name: str) -> bool:
        reads = self._reads
        if isinstance(part, Attributes) and _is_symbolic(part.read().get(name)):
            return True
        is_in_reach = id(part.owner) in reads.labels if name in _UNNAMED else reads.is_mentioned(name)
        return is_in_reach and (name in reads.stored or threading.active_count() == 1)

    def _too_costly(self) -> str | None:
        items = sum(len(place.before) for place in self._beyond.places if place.holders)
        cost = items * _TO_COMPARE_AN_ITEM + self._reads.nbytes * _TO_COMPARE_A_BYTE
        if cost > max(_ALWAYS_AFFORDABLE, self._observer.count * _OF_A_PYTHON_CALL):
            return (
                "comparing all the data that it can read, at each call, would cost more than compiling gains"
            )
        return None

    def _sort_places(self) -> None:
        """Set apart the places that the guest compares at each call anyway, to find its weights."""
        places = self._reads.places
        self._revision: int | None = None
        theirs = self.guest.settings.places if self.guest.has_weights_as_attributes else {}
        shared = {key for key in places.keys() & theirs.keys() if places[key].ignored == theirs[key].ignored}
        self._shared = [places[key] for key in shared]
        self._beyond = Snapshot([place for key, place in places.items() if key not in shared])
        self._buffers = list(self._reads.buffers.values())

    def is_current(self) -> bool:
        """Whether all that the traces read is as it was. The guest has just looked for its weights."""
        if self._revision != self.guest.settings.revision:
            if any(place.changes() for place in self._shared):
                return False
            self._sort_places()
            self._revision = self.guest.settings.revision
        return not (
            self._is_mixed or self._beyond.has_changed() or any(map(Buffer.has_changed, self._buffers))
        )


class Promise:
    """Stands in for the watcher under `compile=True`. Only the model's own attributes are followed."""

    ran_user_code = has_failed = False
    written: tuple[Place, ...] = ()

    def __init__(self, guest: WatchedGuest, lock: "threading.RLock") -> None:
        self.guest, self.lock = guest, lock
        self.reason: str | None = None
        self._edits = guest.settings.edits

    def run(self, trace: Callable[[], _Result]) -> _Result:
        with self.lock:
            try:
                return trace()
            except Exception as error:  # A real fault recurs eagerly.
                self.reason, self.has_failed = failure(error), not isinstance(error, NeedsEager)
            finally:
                self.guest.settings.refresh(by_user=False)
        raise NeedsEager(self.reason)

    def is_current(self) -> bool:
        return self._edits == self.guest.settings.edits


def _is_symbolic(value: object) -> bool:
    """Whether `value` stands for an array in a trace, so that nothing outside the trace can use it."""
    return any(base.__name__ in ("Tracer", "SymbolicTensor") for base in type(value).__mro__)


def failure(error: Exception) -> str:
    if isinstance(error, NeedsEager):
        return str(error)
    return f"tracing it raised {type(error).__name__}: {' '.join(str(error).split())[:400]}"
