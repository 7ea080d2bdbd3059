"""Keeps the traces of the frameworks that compile, and decides which calls are worth one."""

import enum
import threading
import types
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from bridges.arrays.memory import HostArray
from bridges.arrays.registry import arrays_of
from bridges.models.calls import Call
from bridges.models.tracing.places import PLAIN
from bridges.models.tracing.watched import WatchedGuest
from bridges.models.tracing.watcher import NeedsEager, Promise, Watcher

FREE_TRACES = 12  # This many are made at first sight.
PATIENCE = 20  # After those, a call has to come back this often before it is traced.
MAX_KEPT = 32
_ABSENT: Any = object()

_Trace = TypeVar("_Trace")
_Result = TypeVar("_Result")


@dataclass(eq=False)
class _Kept(Generic[_Trace]):
    key: Hashable
    watcher: Watcher | Promise
    trace: _Trace | None = None


class _Refusal:
    """Keeps a kind of call eager until it is worth another attempt, since a cache is written only once."""

    def __init__(self, watcher: Watcher | Promise, previous: "_Refusal | None") -> None:
        self.reason, self.written, self.has_failed = watcher.reason, watcher.written, watcher.has_failed
        self.patience: int = PATIENCE * (previous.patience if previous else 1)
        self.quiet_calls = 0

    def is_over(self) -> bool:
        self.quiet_calls += 1
        for place in self.written:
            if place.changes():
                place.before, self.quiet_calls = place.read(), 0
        return self.quiet_calls >= self.patience


class TraceCache(Generic[_Trace]):
    """The traces of one guest. Any thread may use it.

    Args:
        engine: The name of the framework that traces.
        is_promised: Whether the caller has passed `compile=True`, so that nothing is watched.

    Attributes:
        count: How many traces were attempted.
        eager_reason: Why the last call ran eagerly, or None if it was compiled.
    """

    def __init__(self, guest: WatchedGuest, engine: str, is_promised: bool = False) -> None:
        self.guest, self.engine, self.is_promised = guest, engine, is_promised
        self.count = 0
        self.eager_reason: str | None = None
        self._kept: dict[Hashable, list[_Kept[_Trace]]] = {}  # In each list, the last one used comes first.
        self._oldest_first: list[_Kept[_Trace]] = []
        self._refusals: dict[Hashable, _Refusal] = {}
        self._misses: Counter[Hashable] = Counter()
        self.lock = threading.RLock()

    def values(self) -> list[_Trace]:
        return [kept.trace for kept in self._oldest_first if kept.trace is not None]

    def find(
        self, key: Hashable | None, call: Call, make: Callable[[Watcher | Promise], _Trace]
    ) -> _Trace | None:
        """Return a trace for `key` that is right at this moment, or None if the call has to run eagerly.

        `make` builds a missing trace. It does all its tracing, then and later, through the watcher's `run`.
        """
        if key is None:
            self.eager_reason = "one of its arguments is an object that can change unseen"
            return None
        with self.lock:
            variants = self._kept.get(key, [])
            for kept in variants:
                if kept.watcher.reason is not None:
                    return self._refuse(kept)
                if kept.watcher.is_current():
                    if kept is not variants[0]:
                        variants.remove(kept)
                        variants.insert(0, kept)
                    self.eager_reason = None
                    return kept.trace
            return self._trace(key, call, make) if self._is_worth_tracing(key) else None

    def forget(self, key: Hashable) -> None:
        """Try `key` again at its next call, since it was a bad input that stopped its trace."""
        with self.lock:
            for kept in self._kept.get(key, ()):
                if kept.watcher.has_failed:
                    kept.watcher.reason, kept.watcher.has_failed = None, False
            if key in self._refusals and self._refusals[key].has_failed:
                del self._refusals[key]
                self.count -= 1

    def rehearse(self, call: Call, work: Callable[[], _Result]) -> _Result:
        """Run `work` to its end, and then undo what the guest's Python code wrote and drew."""
        return Watcher(self.guest, self.engine, _statics(call), self.lock).rehearse(work)

    def _is_worth_tracing(self, key: Hashable) -> bool:
        if (refusal := self._refusals.get(key)) is not None and not refusal.is_over():
            self.eager_reason = refusal.reason
            return False
        if self.count < FREE_TRACES:
            return True
        if len(self._misses) > 1024:
            self._misses.clear()
        self._misses[key] += 1
        # Something that changes at every step has left one stale trace after another.
        if self._misses[key] >= PATIENCE * max(1, len(self._kept.get(key, ()))):
            return True
        self.eager_reason = "its settings, arguments or shapes change too often for a trace to pay"
        return False

    def _trace(self, key: Hashable, call: Call, make: Callable[[Watcher | Promise], _Trace]) -> _Trace | None:
        self.count += 1
        self._misses.pop(key, None)
        kept: _Kept[_Trace] = _Kept(
            key,
            Promise(self.guest, self.lock)
            if self.is_promised
            else Watcher(self.guest, self.engine, _statics(call), self.lock),
        )
        try:
            kept.trace = make(kept.watcher)
        except NeedsEager:
            return self._refuse(kept)
        self._kept.setdefault(key, []).insert(0, kept)
        self._oldest_first.append(kept)
        if len(self._oldest_first) > MAX_KEPT:
            self._drop(self._oldest_first[0])
        self.eager_reason = None
        return kept.trace

    def _refuse(self, kept: _Kept[_Trace]) -> _Trace | None:
        if kept in self._oldest_first:
            self._drop(kept)
        refusal = _Refusal(kept.watcher, self._refusals.pop(kept.key, None))
        self.eager_reason = remembered(self._refusals, kept.key, lambda: refusal).reason
        return None

    def _drop(self, kept: _Kept[_Trace]) -> None:
        self._oldest_first.remove(kept)
        self._kept[kept.key].remove(kept)
        if not self._kept[kept.key]:
            del self._kept[kept.key]


def _statics(call: Call) -> list[object]:
    return [leaf for leaf in call.leaves if arrays_of(leaf) is None]


def remembered(cache: dict[Any, _Trace], key: Hashable, make: Callable[[], _Trace]) -> _Trace:
    """Return what `cache` has for `key`, or else what `make` gives. The oldest entry makes room for it."""
    found = cache.get(key, _ABSENT)
    if found is _ABSENT:
        found = cache[key] = make()
        for oldest in list(cache)[:-MAX_KEPT]:
            cache.pop(oldest, None)  # Another thread may have been quicker.
    return found


def static_key(leaf: Any) -> Hashable | None:
    """Return what a trace may take for granted about an argument, or None if it may change unseen."""
    if isinstance(leaf, float | complex):
        return repr(leaf), type(leaf).__name__  # As numbers, 0.0 equals -0.0, and NaN does not equal itself.
    if isinstance(leaf, (*PLAIN, enum.Enum, type, np.dtype, range, types.BuiltinFunctionType)):
        return type(leaf), leaf
    if isinstance(leaf, types.FunctionType) and not leaf.__closure__:
        return leaf
    return None


def call_key(call: Call, positions: list[int], details: Hashable) -> Hashable | None:
    """Say what a trace of `call` is good for, or None if none can be. Its arrays are at `positions`."""
    statics: list[Hashable] = []
    if len(positions) < len(call.leaves):
        dynamic = set(positions)
        statics = [index in dynamic or static_key(leaf) for index, leaf in enumerate(call.leaves)]
        if None in statics:
            return None
    return call.mode, call.structure, tuple(statics), details, tuple(call.tracked), tuple(call.weights)


def common_shape(first: Sequence[int | None], second: Sequence[int | None]) -> tuple[int | None, ...]:
    """Return the shape that has None for each axis in which the two differ."""
    return tuple(size if size == other else None for size, other in zip(first, second))


def same_results(first: HostArray, second: HostArray) -> bool:
    """Whether two runs of one computation differ by no more than rounding."""
    tolerance = 1e-3 if first.itemsize >= 4 else 5e-2
    first, second = first.astype("complex128"), second.astype("complex128")
    scale = np.abs(first[np.isfinite(first)]).max(initial=0)
    return first.shape == second.shape and np.allclose(first, second, 0, tolerance * scale, equal_nan=True)
