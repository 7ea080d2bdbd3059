"""Checks that two contenders agree, then measures them in turns, so that a noisy machine affects both alike."""

import gc
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

from bridges.testing import assert_trees_close

Work = Callable[[], object]
# A row with a target gets more rounds. A slow row ends early, but not before it has quartiles.
ROUNDS, ROUNDS_WITH_TARGET, FEWEST_ROUNDS = 5, 11, 3
ROW_SECONDS = 4


class Case(NamedTuple):
    """One row. `ours` and `theirs` set the work up and return it, so a row costs nothing until it runs.

    The first results of the two must be equal.
    """

    work: str
    against: str
    ours: Callable[[], Work]
    theirs: Callable[[], Work]
    target: float | None = None  # the speed-up aimed for
    seconds: float = 0.1  # of each side in each round
    tolerance: float = 1e-3
    weighed: bool = False  # whether peak memory is compared too
    host_copy: int = 0  # the bytes of parameters that the host must hold a second time
    needs: tuple[str, ...] = ()  # the modules without which the GPU benchmark skips the row

    @property
    def name(self) -> str:
        return f"{self.work} / {self.against}"


class Timing(NamedTuple):
    work: str
    against: str
    target: float | None
    speedup: float  # the median over the rounds of their time over ours
    quartiles: tuple[float, float] | None = None
    seconds: tuple[float, float] | None = None  # ours and theirs


def check_case(case: Case) -> tuple[Work, Work]:
    """Set both sides up, check that they agree, and return them."""
    sides = case.ours(), case.theirs()
    assert_trees_close(*(work() for work in sides), rtol=case.tolerance, atol=case.tolerance)
    return sides


def time_case(case: Case) -> Timing:
    sides = check_case(case)
    counts = [_calls_within(case.seconds, work) for work in sides]
    gc.collect()
    rounds, end = [], time.perf_counter() + ROW_SECONDS
    for _ in range(ROUNDS_WITH_TARGET if case.target else ROUNDS):
        rounds.append([_mean_seconds(work, count) for work, count in zip(sides, counts)])
        if len(rounds) >= FEWEST_ROUNDS and time.perf_counter() > end:
            break
    return summarize_rounds(case, rounds)


def summarize_rounds(case: Case, rounds: list[list[float]]) -> Timing:
    ratios = [theirs / ours for ours, theirs in rounds]
    low, median, high = statistics.quantiles(ratios, n=4, method="inclusive")
    ours, theirs = map(statistics.median, zip(*rounds))
    return Timing(case.work, case.against, case.target, median, (low, high), (ours, theirs))


def geometric_mean(timings: list[Timing], work: str, target: float) -> Timing:
    return Timing(work, timings[0].against, target, statistics.geometric_mean(t.speedup for t in timings))


def _calls_within(seconds: float, work: Work) -> int:
    if _mean_seconds(work, 1) > 1:  # Work this slow gains nothing from more warming up.
        return 1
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
