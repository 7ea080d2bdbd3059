"""Checks that two contenders agree, then measures them in turns, so that a noisy machine affects both alike."""

import gc
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

from bridges.testing import assert_trees_close

Work = Callable[[], object]
ROUNDS = 11


class Case(NamedTuple):
    """`ours` and `theirs` set the work up and return it. The first results of the two must be equal."""

    work: str
    against: str
    ours: Callable[[], Work]
    theirs: Callable[[], Work]
    target: float | None = None  # the speed-up aimed for
    seconds: float = 0.1  # of each side in each round
    tolerance: float = 1e-3
    weighed: bool = False  # whether peak memory is compared too


class Timing(NamedTuple):
    work: str
    against: str
    target: float | None
    speedup: float  # the median over the rounds of their time over ours
    quartiles: tuple[float, float] | None = None
    seconds: tuple[float, float] | None = None  # ours and theirs


def time_case(case: Case) -> Timing:
    sides = case.ours(), case.theirs()
    assert_trees_close(*(work() for work in sides), rtol=case.tolerance, atol=case.tolerance)
    counts = [_calls_within(case.seconds, work) for work in sides]
    gc.collect()
    rounds = [[_mean_seconds(work, count) for work, count in zip(sides, counts)] for _ in range(ROUNDS)]
    return summarize_rounds(case, rounds)


def summarize_rounds(case: Case, rounds: list[list[float]]) -> Timing:
    low, median, high = statistics.quantiles([theirs / ours for ours, theirs in rounds], n=4)
    ours, theirs = map(statistics.median, zip(*rounds))
    return Timing(case.work, case.against, case.target, median, (low, high), (ours, theirs))


def geometric_mean(timings: list[Timing], work: str, target: float) -> Timing:
    return Timing(work, timings[0].against, target, statistics.geometric_mean(t.speedup for t in timings))


def _calls_within(seconds: float, work: Work) -> int:
    work()
    count = 1
    while (each := _mean_seconds(work, count)) * count < seconds / 4:
        count *= 4
    return max(1, round(seconds / each))


def _mean_seconds(work: Work, count: int) -> float:
    # `timeit` would turn off the garbage collector, which users have on.
    started = time.perf_counter()
    for _ in range(count):
        work()
    return (time.perf_counter() - started) / count
