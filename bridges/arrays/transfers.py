"""The log of crossings."""

import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from bridges.text import format_bytes, format_table


@dataclass(frozen=True)
class Transfer:
    """One array's crossing. `reason` says why it was copied, and is None if it was shared."""

    source: str
    target: str
    nbytes: int
    copied: bool
    reason: str | None
    source_device: str = "cpu"
    target_device: str = "cpu"
    seconds: float = field(default=0.0, compare=False)

    @property
    def route(self) -> str:
        ends = (self.source, self.source_device), (self.target, self.target_device)
        return " -> ".join(name if device == "cpu" else f"{name} ({device})" for name, device in ends)


class TransferLog(list[Transfer]):
    """A list of `Transfer`s that prints as a table, with like crossings on one row."""

    @property
    def copies(self) -> list[Transfer]:
        """The crossings that copied."""
        return [entry for entry in self if entry.copied]

    def __str__(self) -> str:
        counts: Counter[tuple[str, str]] = Counter()
        sizes: Counter[tuple[str, str]] = Counter()
        for entry in self:
            row = entry.route, f"copied: {entry.reason}" if entry.copied else "shared"
            counts[row] += 1
            sizes[row] += entry.nbytes
        rows = [(row[0], count, format_bytes(sizes[row]), row[1]) for row, count in counts.items()]
        copied = len(self.copies)
        table = format_table(("crossing", "count", "size", "memory"), rows)
        return f"{table}\n{len(self) - copied} shared, {copied} copied"


# (thread, log) pairs. The list is empty nearly always, which is all that the shortcuts check.
open_logs: list[tuple[int, TransferLog]] = []


@contextmanager
def record_transfers() -> Iterator[TransferLog]:
    """Log each crossing, and each copy, that this thread makes inside the block."""
    log = TransferLog()
    thread = threading.get_ident()
    with _lock:
        open_logs.append((thread, log))
    try:
        yield log
    finally:
        with _lock:
            open_logs[:] = [entry for entry in open_logs if entry[1] is not log]


_lock = threading.Lock()


def record(
    source: str, target: str, nbytes: int, reason: str | None, here: str, there: str, started: float
) -> None:
    seconds = time.perf_counter() - started
    entry = Transfer(source, target, nbytes, reason is not None, reason, here, there, seconds)
    for thread, log in tuple(open_logs):
        if thread == threading.get_ident():
            log.append(entry)
