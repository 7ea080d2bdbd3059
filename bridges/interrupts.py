"""Holds Ctrl-C back while a change to a model is half made."""

import _signal  # type: ignore[import-not-found]
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class InterruptGuard:
    """A SIGINT handler that waits while one of some functions runs, and otherwise acts as the old one did.

    Python can deliver a signal before a function's first statement, so no `try` inside it could do this.
    """

    __slots__ = ("pending", "previous", "protected")

    def __init__(self, *protected: CodeType) -> None:
        self.protected = protected
        self.pending: tuple[int, FrameType | None] | None = None
        # The `signal` module wraps these two in enum conversions that take longer than a small step.
        self.previous: Any = _signal.getsignal(_signal.SIGINT)
        try:
            if callable(self.previous):
                _signal.signal(_signal.SIGINT, self)
        except ValueError:  # Only the main thread gets signals.
            self.previous = None

    def __call__(self, number: int, frame: FrameType | None) -> None:
        caller = frame
        while caller is not None and caller.f_code not in self.protected:
            caller = caller.f_back
        if caller is None:
            self.previous(number, frame)
        else:
            self.pending = number, frame

    def remove(self) -> None:
        """Put the old handler back, and give it the signal that was held back, if there was one."""
        if callable(self.previous) and _signal.getsignal(_signal.SIGINT) is self:
            _signal.signal(_signal.SIGINT, self.previous)
        if self.pending is not None:
            self.deliver()

    def deliver(self) -> None:
        if self.pending is not None:
            pending, self.pending = self.pending, None
            self.previous(*pending)


def uninterrupted(
    work: Callable[_Arguments, _Result], *args: _Arguments.args, **kwargs: _Arguments.kwargs
) -> _Result:
    """Call `work`. A Ctrl-C that comes meanwhile takes effect when it has returned."""
    guard = InterruptGuard(uninterrupted.__code__)
    try:
        return work(*args, **kwargs)
    finally:
        guard.remove()


class temporarily:
    """Makes a change on entry and undoes it on exit, each whole, whenever Ctrl-C comes.

    Args:
        change: Makes the change, or raises and makes none. It returns the function that undoes it.
    """

    def __init__(self, change: Callable[[], Callable[[], object]]) -> None:
        self._change = change

    def __enter__(self) -> None:
        self._guard = InterruptGuard(temporarily.__enter__.__code__, temporarily.__exit__.__code__)
        self._undo: Callable[[], object] = tuple
        try:
            self._undo = self._change()
            self._guard.deliver()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *exception: object) -> None:
        try:
            self._undo()
        finally:
            self._guard.remove()
