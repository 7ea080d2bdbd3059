"""Makes the process's global random generators follow a call's key, and leaves them as they were.

There is one of each, so keyed calls that draw from them take turns.
"""

import random
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

from bridges.models.locks import GroupLock

_Result = TypeVar("_Result")

lock = GroupLock()
# Until the first keyed call, no other call needs the lock.
are_borrowed = False


class Generator(Protocol):
    """A global generator. Two of its states compare equal if they lead to the same numbers."""

    def read(self) -> Any: ...
    def write(self, state: Any) -> None: ...
    def seed(self, seed: int) -> None: ...


class _PythonGenerator:
    read, write, seed = (staticmethod(each) for each in (random.getstate, random.setstate, random.seed))


class _NumpyGenerator:
    def read(self) -> Any:
        state = np.random.get_state(legacy=False)
        return {key: _comparable(item) for key, item in state.items()}

    def write(self, state: Any) -> None:
        inner = {k: np.frombuffer(v, "uint32") if type(v) is bytes else v for k, v in state["state"].items()}
        np.random.set_state(state | {"state": inner})

    def seed(self, seed: int) -> None:
        np.random.seed(seed)


def _comparable(item: Any) -> Any:
    if type(item) is not dict:
        return item
    return {key: part.tobytes() if type(part) is np.ndarray else part for key, part in item.items()}


OF_PYTHON: tuple[Generator, ...] = (_PythonGenerator(), _NumpyGenerator())  # type: ignore[assignment]


class Draws:
    """Knows which generators one guest draws from in one mode, so that the others need no turn.

    A generator that is not seeded is watched. If it moves, the call is made again with it seeded.
    """

    def __init__(self, generators: Sequence[Generator], is_likely: bool) -> None:
        self.generators = generators
        self.used = list(generators) if is_likely else []
        self.is_tried = not is_likely

    def run(self, seed: int, work: Callable[[], _Result], can_repeat: bool) -> _Result:
        """Call `work` so that all of its draws follow `seed`."""
        while True:
            used = self.used
            watched = (
                [generator for generator in self.generators if generator not in used] if can_repeat else []
            )
            before = [generator.read() for generator in watched]
            result = self._seeded(used, seed, work, can_repeat) if used else work()
            moved = [generator for generator, state in zip(watched, before) if generator.read() != state]
            if not moved:
                return result
            self.used = [*used, *moved]

    def _seeded(
        self, used: list[Generator], seed: int, work: Callable[[], _Result], can_repeat: bool
    ) -> _Result:
        global are_borrowed
        are_borrowed = True

        def borrow() -> Callable[[], object]:
            states = [generator.read() for generator in used]
            for generator in used:
                generator.seed(seed)
            return lambda: [generator.write(state) for generator, state in zip(used, states)]

        def first_time() -> _Result:
            before = [generator.read() for generator in used]
            result = work()
            self.used = [generator for generator, state in zip(used, before) if generator.read() != state]
            self.is_tried = True
            return result

        return lock.run(None, first_time if can_repeat and not self.is_tried else work, borrow)
