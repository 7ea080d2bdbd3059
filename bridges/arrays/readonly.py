"""Remembers read-only memory that immutable frameworks share, so that it never becomes writable.

A read-only memory map may go to JAX without a copy. If that JAX array, or a slice of it, then went
to torch without one, a write would end the process.
"""

import threading
import weakref
from collections import Counter

from bridges.arrays.memory import HostArray, address

# A range of under 2**k bytes is listed under the one or two aligned cells of 2**k bytes that it
# touches, so a look-up costs the same however many ranges there are.
cells: dict[tuple[int, int], Counter[range]] = {}
_sizes: Counter[int] = Counter()  # how many cells there are for each k
_ended: list[range] = []  # finalizers can run at any point, so they only append here
_lock = threading.Lock()


def protect(loan: HostArray) -> None:
    """Mark the memory of a dense `alias` as read-only, for as long as it or a view of it lives."""
    span = range(address(loan), address(loan) + loan.nbytes)
    with _lock:
        _forget_ended()
        for cell in _cells_of(span):
            if cell not in cells:
                cells[cell] = Counter()
                _sizes[cell[0]] += 1
            cells[cell][span] += 1
    weakref.finalize(loan.base, _ended.append, span)


def is_protected(start: int) -> bool:
    with _lock:
        _forget_ended()
        return any(start in span for bits in _sizes for span in cells.get((bits, start >> bits), ()))


def _cells_of(span: range) -> set[tuple[int, int]]:
    bits = len(span).bit_length()
    return {(bits, span[0] >> bits), (bits, span[-1] >> bits)}


def _forget_ended() -> None:
    while _ended:
        span = _ended.pop()
        for cell in _cells_of(span):
            spans = cells[cell]
            spans[span] -= 1
            if not spans[span]:
                del spans[span]
            if not spans:
                del cells[cell]
                _sizes[cell[0]] -= 1
                if not _sizes[cell[0]]:
                    del _sizes[cell[0]]
