"""Keeps a host's writable arrays and a guest's weights on the same memory.

A host writes in place, so its guest sees each write at once. A guest may move a weight to other memory at
any time, and the host then follows it. TensorFlow and JAX also take for granted that their memory never
changes, and share it freely, with a target network for one. They therefore get the host's memory as a loan.
Before the host writes, they get a new loan. If the old one lives on, someone else holds that memory, and
the host moves to a copy.
"""

import functools
import time
import weakref
from collections.abc import Collection, Iterable, Sequence
from itertools import compress, repeat
from operator import attrgetter, call, is_not, ne
from typing import Any

import numpy as np

from bridges.arrays import dlpack, ordering
from bridges.arrays.dtypes import STANDARD
from bridges.arrays.framework import Array, Arrays
from bridges.arrays.memory import HostArray, is_shareable
from bridges.autodiff.values import Value, to_host
from bridges.autodiff.weights import Weight
from bridges.errors import ConflictingWritesError
from bridges.interrupts import uninterrupted
from bridges.models.isolation.locks import ModelLock, with_locks

_ADDRESS, _VIEW, _LOAN = attrgetter("address"), attrgetter("memory.view"), attrgetter("loan")
_EARLIER_LOANS, _LAYOUT = attrgetter("memory.earlier_loans"), attrgetter("shape", "dtype", "strides")
_WRITTEN = "the host writes to its parameters"
_PAUSE, _MAX_PAUSES = 1e-5, 4


class _Loan(np.ndarray[Any, Any]):
    """Lives as long as a guest uses memory that NumPy cannot describe. It is an array so that NumPy can export it."""

    capsule: dlpack.Capsule


class _Memory:
    """The memory of one of the host's arrays.

    Attributes:
        view: The memory as NumPy can lend it, if it can.
        earlier_loans: Loans that the weight has given up, and that were alive when last seen.
        when_left: The contents at the moment when the guest let go of it by itself.
    """

    def __init__(self, view: HostArray | None) -> None:
        self.view = view
        self.earlier_loans: list[weakref.ref[HostArray]] = []
        self.when_left: HostArray | None = None

    def note_departure(self, loan: object) -> None:
        self.when_left = None if self.view is None else self.view.copy()


class SharedParameter:
    """One weight of a guest, and the host's array for it. `SharedParameters` keeps the two in step.

    Attributes:
        array: The host's array. It is None until the first `synchronize`, which may replace it at any time.
        address: Where the guest's array was when last seen.
        is_shared: False if the two cannot be on one memory. The host must then `assign` what it writes.
    """

    def __init__(self, name: str, weight: Weight, host: Arrays, locks: Collection[ModelLock]) -> None:
        self.loan: Any = type(None)
        self.name, self.weight, self.host, self.locks = name, weight, host, locks
        self.array: Array = None
        self.address, self.is_shared = -1, False
        self.memory = _Memory(None)
        self._held: Array = None

    def move_to(self, array: Array) -> None:
        """Make `array` the host's array. The guest gets it with the next loan."""
        self.array, self.loan = array, type(None)
        view = self.host.view(array) if self.host.device(array) == self.weight.device == "cpu" else None
        is_ordinary = view is not None and view.dtype in STANDARD and is_shareable(view)
        self.memory = _Memory(view if is_ordinary else None)

    def follow(self, current: Array) -> bool:
        """Take over the array that the guest has moved to. Return False if a write of the host's is lost."""
        value, before = Value(current, self.weight.arrays), self.memory.when_left
        self.memory.when_left = None
        was_written = before is not None and not _same_bytes(before, self.memory.view)
        if was_written and _same_bytes(before, to_host(value)):
            return True  # The guest has only moved, as TensorFlow does for a sparse read.
        why = None if self.weight.arrays.mutable else _WRITTEN
        self.move_to(value.to(self.host, self.host.home(value.device), why=why))
        return not was_written

    def lend(self) -> tuple[Array, HostArray]:
        """Return the host's array as one of the guest's, and an object that lives as long as that memory is used."""
        host, guest = self.host, self.weight.arrays
        if self.memory.view is not None:
            view = self.memory.view.view()
            return guest.from_capsule(view.__dlpack__()), view
        loan = _Loan(1, np.uint8)
        loan.capsule = host.capsule(self.array)
        alias = host.from_capsule(dlpack.reissue(loan.capsule, loan))
        return Value(alias, host).to(guest, self.weight.device), loan

    def note_place(self, current: Array, address: int) -> None:
        """Record where the guest's array is, now that it has the host's value."""
        self.address = address
        self.is_shared = 0 in self.array.shape or address == self.host.address(self.array)
        # While an array is held, no other can get its address. A loan does the same for shared memory.
        self._held = None if self.is_shared else current


def _same_bytes(first: Any, second: Any) -> bool:
    return bool(first.shape == second.shape and first.tobytes() == second.tobytes())


def _are_alive(loans: Iterable[weakref.ref[HostArray]]) -> list[bool]:
    return list(map(is_not, map(call, loans), repeat(None)))


def _held_elsewhere(links: Iterable[SharedParameter]) -> list[SharedParameter]:
    return [link for link in filter(_EARLIER_LOANS, links) if any(_are_alive(_EARLIER_LOANS(link)))]


class _Group:
    """Shared parameters of one class of weight, which their framework can read or bind in one call."""

    def __init__(self, links: list[SharedParameter]) -> None:
        self.links, self.weights = links, [link.weight for link in links]
        self.guest, self.locks = self.weights[0].arrays, {lock for link in links for lock in link.locks}
        self.read = functools.partial(self.weights[0].read_all, self.weights)
        self.is_on_host = all(weight.device == "cpu" for weight in self.weights)

    def locate(self, arrays: list[Array]) -> list[int]:
        return list(self.guest.addresses(arrays))

    def has_moved(self) -> bool:
        return self.locate(self.read()) != list(map(_ADDRESS, self.links))

    def follow(self, lost: list[SharedParameter]) -> None:
        current = self.read()
        addresses = self.locate(current)
        if self._take_over(current, addresses, list(map(_ADDRESS, self.links)), lost):
            self.lend(lost, addresses)

    def _take_over(
        self, arrays: list[Array], found: list[int], expected: list[int], lost: list[SharedParameter]
    ) -> bool:
        """Follow those of the guest's arrays that are not where they were expected, and say if there were any."""
        for link, array in compress(zip(self.links, arrays), map(ne, found, expected)):
            if not link.follow(array):
                lost.append(link)
        return found != expected

    def lend(self, lost: list[SharedParameter], expected: list[int]) -> None:
        """Give the guest the host's arrays, in place of those at the `expected` addresses."""
        links, guest = self.links, self.guest
        if guest.mutable:
            self._note_places(self.read())
            return
        views = list(map(_VIEW, links))
        if type(None) in map(type, views):
            arrays, loans = map(list, zip(*map(SharedParameter.lend, links)))
        else:
            loans = list(map(np.ndarray.view, views))
            arrays = guest.from_capsules(map(dlpack.capsule_of, loans))
        previous = self.weights[0].exchange(self.weights, arrays)
        found = self.locate(previous)
        old_loans = self._replace_loans(loans)
        if len(old_loans) < len(links):
            arrays = self.read()  # A weight that mirrors another keeps a copy, and not the loan.
            self._note_places(arrays)
        has_moved = found != expected  # If so, the exchange has taken the guest's new values away.
        if has_moved:
            uninterrupted(self._take_over, previous, found, expected, lost)
        del previous  # That ends the old loans, unless something else holds them.
        for memory, loan in compress(old_loans.items(), _are_alive(old_loans.values())):
            memory.earlier_loans = [*compress(memory.earlier_loans, _are_alive(memory.earlier_loans)), loan]
        if has_moved:
            self.lend(lost, self.locate(arrays))

    def _replace_loans(self, loans: list[HostArray]) -> dict[_Memory, weakref.ref[HostArray]]:
        """Give each link its new loan, and return the old ones that were alive."""
        old_loans = {}
        for link, loan in zip(self.links, loans):
            memory, old = link.memory, link.loan()
            link.loan, memory.when_left = weakref.ref(loan, memory.note_departure), None
            if old is not None:
                old_loans[memory] = weakref.ref(old)
        return old_loans

    def _note_places(self, arrays: list[Array]) -> None:
        for link, array, address in zip(self.links, arrays, self.guest.addresses(arrays)):
            link.note_place(array, address)

    def make_exclusive(self, lost: list[SharedParameter]) -> None:
        """Make sure that nothing of the guest's but its weights is on the host's memory."""
        if type(None) in map(type, map(call, map(_LOAN, self.links))):
            self.follow(lost)
        self.lend(lost, list(map(_ADDRESS, self.links)))
        if not self.is_on_host:
            ordering.settle()
        held = _held_elsewhere(self.links)
        for _ in range(_MAX_PAUSES if held else 0):
            # XLA's threads let go of a call's arguments only just after they have announced its results.
            time.sleep(_PAUSE)
            if not (held := _held_elsewhere(held)):
                break
        for link in held:
            value = Value(link.array, link.host)
            link.move_to(value.to(link.host, value.device, why="another array shares the parameter's memory"))
        if held:
            self.lend(lost, list(map(_ADDRESS, self.links)))


class SharedParameters:
    """Any number of shared parameters, kept in step with no Python call for each while nothing changes."""

    def __init__(self, links: Iterable[SharedParameter]) -> None:
        groups: dict[tuple[type, bool], list[SharedParameter]] = {}
        for link in links:
            groups.setdefault((type(link.weight), link.weight.is_parameter), []).append(link)
        self._groups = list(map(_Group, groups.values()))

    def synchronize(self, before_writing: bool = False, is_routine: bool = False) -> None:
        """Make the host follow every weight that its guest has moved. That replaces the link's `array`.

        Args:
            before_writing: Also move the host off memory that the guest has shared with anything else.
            is_routine: No write is announced, but one to the parameters may follow the next backward pass.

        Raises:
            ConflictingWritesError: The host wrote to a weight that the guest had already replaced.
        """
        lost: list[SharedParameter] = []
        for group in self._groups:
            may_write = before_writing and (group.weights[0].is_parameter or not is_routine)
            if may_write and not group.guest.mutable:
                with_locks(group.locks, functools.partial(group.make_exclusive, lost))
            elif group.has_moved():
                with_locks(group.locks, functools.partial(uninterrupted, group.follow, lost))
        if lost:
            raise conflict([link.name for link in lost])


def assign(link: SharedParameter, array: Array) -> None:
    """Give both sides a new value, on the memory of the host's `array` if possible. The old memory stays as it is."""
    group, weight, value = _Group([link]), link.weight, Value(array, link.host)

    def bind() -> None:
        link.move_to(array)
        if weight.arrays.mutable:
            weight.bind(value.to(weight.arrays, weight.device))
        group.lend([], group.locate(group.read()))

    with_locks(link.locks, functools.partial(uninterrupted, bind))


def is_on(link: SharedParameter, array: Array) -> bool:
    """Tell whether `array` is the memory that the guest's weight was on at the last `synchronize`."""
    host, own = link.host, link.array
    if not link.is_shared or array is own:
        return link.is_shared
    is_alike = host.owns(type(array)) and _LAYOUT(array) == _LAYOUT(own)
    return is_alike and host.address(array) == link.address


def has_moved(link: SharedParameter) -> bool:
    return _Group([link]).has_moved()


def conflict(names: Sequence[str]) -> ConflictingWritesError:
    return ConflictingWritesError(
        f"{', '.join(names[:4])} got a new value in the guest, and was then written to through the host's older "
        "array. Both sides now have the guest's value. Make the write again; after changing the guest, fetch "
        "the host's parameters anew or call its refresh()"
    )
