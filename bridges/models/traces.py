"""Decides which calls are worth a trace, for the frameworks that compile."""

import enum
import types
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from bridges.arrays.memory import HostArray
from bridges.models.calls import Call
from bridges.models.settings import PLAIN

FREE_TRACES = 12  # made at first sight
PATIENCE = 20  # after those, how often a call must come back before it is traced
MAX_KEPT = 32

_Trace = TypeVar("_Trace")


class TraceCache(Generic[_Trace]):
    """Keeps the number of traces small when a setting or an argument changes at every step.

    Attributes:
        count: How many traces were made.
    """

    def __init__(self) -> None:
        self.traces: dict[Hashable, _Trace] = {}
        self.count = 0
        self._misses: Counter[Hashable] = Counter()

    def is_worth_tracing(self, key: Hashable) -> bool:
        if self.count < FREE_TRACES:
            return True
        if len(self._misses) > 1024:
            self._misses.clear()
        self._misses[key] += 1
        return self._misses[key] >= PATIENCE

    def add(self, key: Hashable, trace: _Trace) -> None:
        self.count += 1
        self._misses.pop(key, None)
        remembered(self.traces, key, lambda: trace)


def remembered(cache: dict[Any, _Trace], key: Hashable, make: Callable[[], _Trace]) -> _Trace:
    """What `cache` has for `key`, or else what `make` gives. The oldest entry makes room for it."""
    if key not in cache:
        cache[key] = make()
        if len(cache) > MAX_KEPT:
            del cache[next(iter(cache))]
    return cache[key]


def static_key(leaf: Any) -> Hashable | None:
    """What a trace may take for granted about an argument that is no array. None if it may change unseen."""
    if isinstance(leaf, (*PLAIN, enum.Enum, type, np.dtype, range, types.BuiltinFunctionType)):
        return type(leaf), leaf
    if isinstance(leaf, types.FunctionType) and not leaf.__closure__:
        return leaf
    return None


def call_key(call: Call, settings: Hashable, positions: list[int], arrays: Hashable) -> Hashable | None:
    """What a trace of `call` is good for, or None if none can be. Its arrays are at `positions`."""
    statics: list[Hashable] = []
    if len(positions) < len(call.leaves):
        dynamic = set(positions)
        statics = [index in dynamic or static_key(leaf) for index, leaf in enumerate(call.leaves)]
        if None in statics:
            return None
    return (
        settings,
        call.mode,
        call.structure,
        tuple(statics),
        arrays,
        tuple(call.tracked),
        tuple(call.weights),
    )


def common_shape(first: Sequence[int | None], second: Sequence[int | None]) -> tuple[int | None, ...]:
    """None for each axis in which they differ."""
    return tuple(size if size == other else None for size, other in zip(first, second))


def same_results(first: HostArray, second: HostArray) -> bool:
    """Whether two runs of one computation differ by no more than rounding."""
    tolerance = 1e-3 if first.itemsize >= 4 else 5e-2
    first, second = first.astype("complex128"), second.astype("complex128")
    scale = np.abs(first[np.isfinite(first)]).max(initial=0)
    return first.shape == second.shape and np.allclose(first, second, 0, tolerance * scale, equal_nan=True)
