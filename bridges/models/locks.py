"""Locks that belong to a user's model, however many wrappers and hosts it has."""

import threading
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

_Result = TypeVar("_Result")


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

    def run(
        self,
        group: Hashable,
        work: Callable[[], _Result],
        prepare: Callable[[], Callable[[], object] | None] | None = None,
    ) -> _Result:
        """Call `work` inside the lock.

        Args:
            group: None asks to be alone.
            prepare: The first thread of a group calls this, and the last one calls what it returned.
        """
        thread = threading.get_ident()
        if thread in self._inside:
            undo = prepare and prepare()
            try:
                return work()
            finally:
                if undo:
                    undo()
        try:
            with self._turnstile, self._changed:
                while self._inside and (group is None or group != self._group):
                    self._changed.wait()
                is_first = not self._inside
                self._inside.add(thread)
                if is_first:
                    self._group, self._undo = group, prepare and prepare()
            return work()
        finally:
            try:
                self._leave(thread)
            except KeyboardInterrupt:
                self._leave(thread)
                raise

    def _leave(self, thread: int) -> None:
        with self._changed:
            if self._inside == {thread} and self._undo is not None:
                self._undo()
                self._undo = None
            self._inside.discard(thread)
            self._changed.notify_all()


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


_locks: weakref.WeakValueDictionary[int, ModelLock] = weakref.WeakValueDictionary()
_creating = threading.RLock()


def lock_of(owner: object) -> ModelLock:
    with _creating:
        return _locks.setdefault(id(owner), ModelLock(owner))


def with_locks(locks: Iterable[ModelLock], work: Callable[[], _Result]) -> _Result:
    """Call `work` while no other thread writes to these models, or has changed one for a call."""
    # Taking locks in one order everywhere rules out a deadlock.
    remaining = sorted(set(locks), key=id)

    def enter(index: int) -> _Result:
        if index == len(remaining):
            return work()
        with remaining[index].writing:
            return remaining[index].running.run(None, lambda: enter(index + 1))

    return enter(0)
