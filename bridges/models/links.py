"""Keeps a host's writable array and a guest's weight on one piece of memory."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence

from bridges.arrays.framework import Array, Arrays
from bridges.models.values import Value
from bridges.models.weights import Weight


class Link:
    """The host writes in place. The guest may at any time move its weight to other memory.

    An immutable guest takes for granted that its memory never changes, and so shares it freely, with a
    target network for one. Such a guest gets a new loan of the host's memory at each `synchronize`. If the
    old loan then lives on, someone else holds it, and the host moves to a copy before it writes again.
    """

    def __init__(self, weight: Weight, host: Arrays) -> None:
        self.weight, self.host = weight, host
        self.array: Array = None
        self._loan: Callable[[], object] = lambda: None

    def _lend(self) -> tuple[Array, Callable[[], object]]:
        guest, device = self.weight.arrays, self.host.device(self.array)
        if device == "cpu":
            view = self.host.view(self.array)
            return guest.share(view), weakref.ref(view)
        lent = Value(self.array, self.host).to(guest, device)
        return lent, weakref.ref(lent) if guest.is_one_object_a_buffer else lambda: True

    def _take_over(self, current: Array) -> None:
        """Move the host to the guest's value."""
        guest = self.weight.arrays
        why = None if guest.mutable else "the host writes to its parameters"
        self.array = Value(current, guest).to(self.host, self.weight.device, why=why)
        if not guest.mutable and 0 not in self.array.shape:
            lent, self._loan = self._lend()
            self.weight.bind(lent)

    def _is_on(self, current: Array) -> bool:
        if self.array is None or 0 in self.array.shape:
            return self.array is not None
        return self.weight.arrays.address(current) == self.host.address(self.array)


def synchronize(links: Sequence[Link]) -> list[Link]:
    """Bring both sides together, the guest's change first. Returns the links whose `array` is a new one."""
    moved = []
    groups: defaultdict[type[Weight], list[Link]] = defaultdict(list)
    for link in links:
        if link.array is not None and not link.weight.arrays.mutable and 0 not in link.array.shape:
            groups[type(link.weight)].append(link)
        elif not link._is_on(current := link.weight.read()):
            link._take_over(current)
            moved.append(link)
    for kind, group in groups.items():
        arrays, loans = zip(*(link._lend() for link in group))
        previous = kind.exchange([link.weight for link in group], list(arrays))
        changed = [None if link._is_on(current) else current for link, current in zip(group, previous)]
        del previous
        for link, current, array, loan in zip(group, changed, arrays, loans):
            is_held_elsewhere, link._loan = link._loan() is not None, loan
            if current is not None or is_held_elsewhere:
                link._take_over(array if current is None else current)
                moved.append(link)
    return moved
