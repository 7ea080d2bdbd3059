"""The log of crossings."""

import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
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


# The logs of all threads. The list is nearly always empty, which is all that the shortcuts check.
open_logs: list[TransferLog] = []
_own_logs: ContextVar[tuple[TransferLog, ...]] = ContextVar("bridges_transfer_logs", default=())
_lock = threading.Lock()


@contextmanager
def record_transfers() -> Iterator[TransferLog]:
    """Log each crossing, and each copy, that this thread makes inside the block.

    The log also gets what the frameworks' own threads do meanwhile, since backward passes and the
    callbacks of compiled programs run there. It does not get the work of your other threads.
    """
    log, outer = TransferLog(), _own_logs.get()
    _own_logs.set((*outer, log))
    with _lock:
        open_logs.append(log)
    try:
        yield log
    finally:
        _own_logs.set(tuple(other for other in _own_logs.get() if other is not log))
        with _lock:
            open_logs[:] = [other for other in open_logs if other is not log]


def record(
    source: str, target: str, nbytes: int, reason: str | None, here: str, there: str, started: float
) -> None:
    seconds = time.perf_counter() - started
    entry = Transfer(source, target, nbytes, reason is not None, reason, here, there, seconds)
    # Python gives this class to every thread that it has not started itself.
    is_frameworks_thread = type(threading.current_thread()).__name__ == "_DummyThread"
    own = set(map(id, _own_logs.get()))
    for log in tuple(open_logs):
        if is_frameworks_thread or id(log) in own:
            log.append(entry)
