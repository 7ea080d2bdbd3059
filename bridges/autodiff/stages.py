"""Names the running stage: in errors, in the frameworks' profilers, and for `profile`."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, TypeVar

from bridges.arrays.ranges import range_makers

Watcher = Callable[[str, str], AbstractContextManager[object]]

_Result = TypeVar("_Result")


def as_stage(
    stage: str, direction: str, watcher: Watcher | None, work: Callable[..., _Result], *args: Any
) -> _Result:
    try:
        for is_on, _ in range_makers:
            if is_on():
                break
        else:
            if watcher is None:
                return work(*args)
        with ExitStack() as ranges:
            for is_on, make in range_makers:
                if is_on():
                    ranges.enter_context(make(f"{stage} {direction}"))
            if watcher is not None:
                ranges.enter_context(watcher(stage, direction))
            return work(*args)
    except BaseException as error:
        error.add_note(f"bridges: raised in the {direction} pass of stage {stage}")
        raise
