"""Times contenders in turns, so that a noisy machine affects them alike."""

import statistics
import timeit
from collections.abc import Callable, Iterable
from typing import NamedTuple

from bridges.text import format_table

Row = tuple[str, ...]


class Comparison(NamedTuple):
    ours: float  # microseconds, median
    theirs: float
    speedup: float  # median of theirs / ours over the rounds
    spread: tuple[float, float]  # its quartiles

    def cells(self) -> tuple[str, str, str]:
        low, high = self.spread
        return f"{self.ours:,.1f}", f"{self.theirs:,.1f}", f"{self.speedup:.2f}x ({low:.2f}-{high:.2f})"


def compare(
    ours: Callable[[], object], theirs: Callable[[], object], seconds: float = 0.02, rounds: int = 11
) -> Comparison:
    timers = [timeit.Timer(ours), timeit.Timer(theirs)]
    counts = []
    for timer in timers:
        timer.timeit(3)
        counts.append(max(1, int(seconds * 3 / timer.timeit(3))))
    times = [[timer.timeit(n) / n * 1e6 for timer, n in zip(timers, counts)] for _ in range(rounds)]
    low, median, high = statistics.quantiles([theirs / ours for ours, theirs in times], n=4)
    return Comparison(*(statistics.median(column) for column in zip(*times)), median, (low, high))


def print_table(title: str, rows: Iterable[Row]) -> None:
    print(
        format_table((title, "against", "ours, us", "theirs, us", "speed-up (quartiles)"), rows),
        end="\n\n",
        flush=True,
    )
