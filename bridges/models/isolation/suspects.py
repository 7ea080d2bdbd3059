"""Tells a guest's own draws from Python's and NumPy's generators from those that another thread made meanwhile.

JAX runs a guest while the user's thread goes on, often to draw the next batch. Seeding a generator for a guest
that does not use it would hand that thread the same numbers again and again.
"""

import random
import sys
from collections.abc import Callable
from types import CodeType, FrameType, ModuleType
from typing import TypeVar

import numpy as np

_Result = TypeVar("_Result")


def run_and_ask(work: Callable[[], _Result]) -> tuple[_Result, bool]:
    """Call `work`, and also say whether any code that it ran on this thread could have drawn from either."""
    seen: set[CodeType] = set()
    suspects: list[CodeType] = []

    def on_call(frame: FrameType, event: str, argument: object) -> None:
        if not suspects and frame.f_code not in seen:
            seen.add(frame.f_code)
            if _could_draw(frame):
                suspects.append(frame.f_code)

    before = sys.gettrace()
    sys.settrace(on_call)
    try:
        return work(), bool(suspects)
    finally:
        sys.settrace(before)


def _could_draw(frame: FrameType) -> bool:
    names, variables = frame.f_code.co_names, frame.f_locals
    if "random" in names:
        return True
    owner = variables.get("self")
    attributes = object.__getattribute__(owner, "__dict__") if type(owner).__dictoffset__ else {}
    found = [*variables.values(), *map(frame.f_globals.get, names), *map(attributes.get, names)]
    return any(map(_leads_to_a_generator, found))


def _leads_to_a_generator(value: object) -> bool:
    cls = type(value)
    if cls is ModuleType:
        return value is random or value is np.random
    if "method" in cls.__name__ or "function" in cls.__name__:
        cls = type(getattr(value, "__self__", None))
    return issubclass(cls, random.Random | np.random.RandomState)
