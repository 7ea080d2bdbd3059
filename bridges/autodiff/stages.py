"""Names the running stage: in errors, in the frameworks' profilers, and for `profile`."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from operator import itemgetter

from bridges.arrays.ranges import range_makers

Watcher = Callable[[str, str], AbstractContextManager[object]]

# Picks from a range maker the function that says whether its profiler is on.
IS_LISTENING = itemgetter(0)


@contextmanager
def watching(stage: str, direction: str, watcher: Watcher | None) -> Iterator[None]:
    with ExitStack() as ranges:
        for is_listening, make in range_makers:
            if is_listening():
                ranges.enter_context(make(f"{stage} {direction}"))
        if watcher is not None:
            ranges.enter_context(watcher(stage, direction))
        yield


def note_stage(error: BaseException, stage: str, direction: str) -> None:
    error.add_note(f"bridges: raised in the {direction} pass of stage {stage}")
