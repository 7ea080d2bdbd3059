"""Notes on where an array's memory comes from, so that a round trip does not lengthen a chain of owners.

A shared array keeps its source alive. Were that all, a loop that converts one buffer back and forth
would keep every array that it ever made. So an array that we make over second-hand memory gets a note
of the NumPy view that it was lent. When that memory crosses again, the new array holds the earliest
such view, and the arrays in between are free to go.
"""

import numpy as np

from bridges.arrays.framework import LOAN, Array, Arrays
from bridges.arrays.memory import HostArray, alias, holder_of
from bridges.arrays.registry import arrays_of


def earliest_loan(view: HostArray) -> HostArray | None:
    """Return the earliest view that was lent to a framework on the way of this memory to `view`."""
    earliest = None
    while (holder := holder_of(view)) is not None and (arrays := arrays_of(holder)) is not None:
        loan = arrays.notes(holder).get(LOAN)
        # Some frameworks can give an array other memory, which leaves its note behind.
        if not isinstance(loan, np.ndarray) or loan is view or not np.may_share_memory(loan, view):
            break
        earliest = view = loan
    return earliest


def share_second_hand(view: HostArray, target: Arrays) -> Array:
    """Share a writable view whose memory may have come from another framework."""
    loan = earliest_loan(view)
    shared = target.share(view if loan is None else alias(view, writable=True, owner=loan))
    target.notes(shared)[LOAN] = view if loan is None else loan
    return shared
