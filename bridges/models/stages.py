"""Names the running stage: in errors, in the frameworks' profilers, and for `profile`."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from types import TracebackType

from bridges.arrays.ranges import range_makers

Watcher = Callable[[str, str], AbstractContextManager[object]]

_NOTE = "bridges: raised in the "


class stage_scope:
    __slots__ = ("direction", "ranges", "stage", "watcher")

    def __init__(self, stage: str, direction: str, watcher: Watcher | None) -> None:
        self.stage, self.direction, self.watcher = stage, direction, watcher
        self.ranges: ExitStack | None = None

    def __enter__(self) -> None:
        for is_on, make in range_makers:
            if is_on():
                self._open(make(f"{self.stage} {self.direction}"))
        if self.watcher is not None:
            self._open(self.watcher(self.stage, self.direction))

    def _open(self, context: AbstractContextManager[object]) -> None:
        self.ranges = self.ranges or ExitStack()
        self.ranges.enter_context(context)

    def __exit__(self, cls: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self.ranges is not None:
            self.ranges.close()
        if error is not None:
            error.add_note(f"{_NOTE}{self.direction} pass of stage {self.stage}")
