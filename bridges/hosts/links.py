"""Keeps a host's writable array and a guest's weight on one piece of memory."""

import weakref
from collections.abc import Callable, Iterable

from bridges.arrays.framework import Array, Arrays
from bridges.autodiff.values import Value
from bridges.autodiff.weights import Weight, by_class


class Link:
    """The host writes in place. The guest may at any time move its weight to other memory.

    An immutable guest takes for granted that its memory never changes, and so shares it freely, with a
    target network for one. Such a guest gets a new loan of the host's memory at each `synchronize`. If the
    old loan then lives on, someone else holds it, and the host moves to a copy before it writes again.
    """

    def __init__(self, weight: Weight, host: Arrays) -> None:
        self.weight, self.host = weight, host
        self._loan: Callable[[], object] = lambda: None
        self.reset()

    def reset(self) -> None:
        """Make the next `synchronize` start from the guest's value."""
        self.array: Array = None
        self.is_lent = False

    def _lend(self) -> tuple[Array, Callable[[], object]]:
        guest = self.weight.arrays
        if self._view is not None:
            view = self._view.view()
            return guest.share(view), weakref.ref(view)
        lent = Value(self.array, self.host).to(guest, self.host.device(self.array))
        return lent, weakref.ref(lent) if guest.is_one_object_a_buffer else lambda: True

    def _take_over(self, current: Array) -> None:
        """Move the host to the guest's value."""
        guest, device = self.weight.arrays, self.weight.device
        why = None if guest.mutable else "the host writes to its parameters"
        self.array = Value(current, guest).to(self.host, device, why=why)
        self._address = None if 0 in self.array.shape else self.host.address(self.array)
        self.is_lent = not guest.mutable and self._address is not None
        if self.is_lent:
            self._view = self.host.view(self.array) if device == "cpu" else None
            lent, self._loan = self._lend()
            self.weight.bind(lent)

    def _is_on(self, current: Array) -> bool:
        return self.array is not None and (
            self._address is None or self._address == self.weight.arrays.address(current)
        )


def synchronize(links: Iterable[Link]) -> list[Link]:
    """Bring both sides together, the guest's change first. Returns the links whose `array` is a new one."""
    moved, lent = [], {}
    for link in links:
        if link.is_lent:
            lent[link.weight] = link
        elif not link._is_on(current := link.weight.read()):
            link._take_over(current)
            moved.append(link)
    for weights in by_class(lent):
        group = [lent[weight] for weight in weights]
        arrays, loans = zip(*[link._lend() for link in group])
        previous = weights[0].exchange(weights, list(arrays))
        changed = [None if link._is_on(current) else current for link, current in zip(group, previous)]
        del previous
        for link, current, array, loan in zip(group, changed, arrays, loans):
            is_held_elsewhere, link._loan = link._loan() is not None, loan
            if current is not None or is_held_elsewhere:
                link._take_over(array if current is None else current)
                moved.append(link)
    return moved
