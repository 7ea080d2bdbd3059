"""Locks that belong to a user's model, however many wrappers and hosts it has."""

import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import ExitStack, nullcontext
from operator import attrgetter
from typing import TypeVar

from bridges.interrupts import temporarily, uninterrupted

Change = Callable[[], Callable[[], object]]  # It makes a change, and returns the function that undoes it.
_Result = TypeVar("_Result")
_RUNNING, _IS_RUN_IN_PLACE = attrgetter("running"), attrgetter("is_run_in_place")


class GroupLock:
    """Lets in any number of threads that name the same group, or one thread that names none.

    A thread that is inside may enter again. Waiting threads get in before later ones of the present group.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition(threading.Lock())
        self._turnstile = threading.Lock()
        self._inside: set[int] = set()
        self._group: Hashable = None
        self._undo: Callable[[], object] | None = None

    def run(self, group: Hashable, work: Callable[[], _Result], change: Change | None = None) -> _Result:
        """Call `work` inside the lock.

        Args:
            group: None asks to be alone.
            change: The first thread of a group makes this change, and the last one undoes it.
        """
        thread = threading.get_ident()
        if thread in self._inside:
            with temporarily(change) if change else nullcontext():
                return work()
        try:
            self._enter(thread, group, change)
            return work()
        finally:
            try:
                self._leave(thread)
            except BaseException:  # Ctrl-C came before the thread had left.
                self._leave(thread)
                raise

    def step_aside(self, work: Callable[[], _Result]) -> _Result:
        """Call `work` with the lock open to others, since `work` may wait for a thread that needs it."""
        thread = threading.get_ident()
        if thread not in self._inside:
            return work()
        with self._changed:
            group, undo = self._group, self._undo
            self._inside.remove(thread)
            self._undo = self._undo if self._inside else None
            self._changed.notify_all()
        try:
            return work()
        finally:
            self._enter(thread, group, undo and (lambda: undo))

    def _enter(self, thread: int, group: Hashable, change: Change | None) -> None:
        with self._turnstile, self._changed:
            while self._inside and (group is None or group != self._group):
                self._changed.wait()
            is_first, self._group = not self._inside, group
            self._inside.add(thread)
            if is_first and change is not None:
                uninterrupted(self._make, change)

    def _leave(self, thread: int) -> None:
        with self._changed:
            if self._undo is not None and self._inside == {thread}:
                uninterrupted(self._unmake)
            self._inside.discard(thread)
            self._changed.notify_all()

    def _make(self, change: Change) -> None:
        self._undo = change()

    def _unmake(self) -> None:
        undo, self._undo = self._undo, None
        if undo is not None:
            undo()


class ModelLock:
    """The two locks of one underlying model.

    Attributes:
        writing: Held by whatever changes or saves all the weights: `step`, `load`, `save`, `use_params`.
        running: Held by calls that cannot run off the user's object, and so change it while they run.
        is_run_in_place: Whether any call has needed `running`. Until then nobody else needs it either.
    """

    def __init__(self, owner: object) -> None:
        self.owner = owner  # While the lock lives, no other object can get the owner's id.
        self.writing, self.running = threading.RLock(), GroupLock()
        self.is_run_in_place = False
        self._parts: list[ModelLock] = []

    def cover(self, parts: Sequence[object]) -> None:
        """Make the wrappers of these parts of the model wait while a call has changed it, and it for them."""
        with _creating:
            self._parts = [lock_of(part) for part in parts if part is not self.owner]
            self.running = next((lock.running for lock in self._parts if lock.is_run_in_place), self.running)
            for lock in self._parts:
                lock.running, lock.is_run_in_place = self.running, True
            self.is_run_in_place = True


_locks: weakref.WeakValueDictionary[int, ModelLock] = weakref.WeakValueDictionary()
_creating = threading.RLock()


def lock_of(owner: object) -> ModelLock:
    with _creating:
        return _locks.setdefault(id(owner), ModelLock(owner))


def hold_for_writing(locks: Iterable[ModelLock]) -> ExitStack:
    """Take the models' `writing` locks, and return what releases them."""
    with ExitStack() as held:
        # Taking locks in one order everywhere rules out a deadlock.
        for lock in sorted(set(locks), key=id):
            held.enter_context(lock.writing)
        return held.pop_all()


def with_locks(locks: Iterable[ModelLock], work: Callable[[], _Result], writes: bool = True) -> _Result:
    """Call `work` while no other thread has changed these models for a call, nor, with `writes`, writes to them."""
    ordered = sorted(set(locks), key=id)
    for running in sorted(set(map(_RUNNING, filter(_IS_RUN_IN_PLACE, ordered))), key=id):
        work = functools.partial(running.run, None, work)
    if not writes:
        return work()
    if len(ordered) == 1:
        with ordered[0].writing:
            return work()
    with temporarily(lambda: hold_for_writing(ordered).close):
        return work()
