"""Makes the process's global random generators follow a call's key, and leaves them as they were.

There is one of each, so keyed calls that draw from them take turns.
"""

import functools
import random
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

from bridges.arrays.transfers import open_logs
from bridges.autodiff.values import Value, as_value
from bridges.autodiff.weights import Weight
from bridges.models.calls import Call, CannotBatch, Result
from bridges.models.isolation.locks import GroupLock
from bridges.models.isolation.suspects import run_and_ask
from bridges.models.seeds import draw_states

_Result = TypeVar("_Result")

_lock = GroupLock()
# Until the first keyed call, no other call needs the lock.
are_borrowed = False


class Generator(Protocol):
    """A global generator. Two of its states compare equal if they lead to the same numbers."""

    def read(self) -> Any: ...
    def write(self, state: Any) -> None: ...
    def seed(self, seed: int) -> None: ...


class _PythonGenerator:
    def read(self) -> tuple[Any, ...]:
        return random.getstate()

    def write(self, state: tuple[Any, ...]) -> None:
        random.setstate(state)

    def seed(self, seed: int) -> None:
        random.seed(seed)


class _NumpyGenerator:
    def read(self) -> dict[str, Any]:
        state = np.random.get_state(legacy=False)
        if "key" in state["state"]:
            state["state"]["key"] = state["state"]["key"].tobytes()
        return state

    def write(self, state: dict[str, Any]) -> None:
        inner = {k: np.frombuffer(v, "uint32") if type(v) is bytes else v for k, v in state["state"].items()}
        np.random.set_state(state | {"state": inner})

    def seed(self, seed: int) -> None:
        np.random.seed(seed)


class Randomness:
    """The random numbers of one guest.

    A keyed call seeds the generators that the guest has been seen to draw from, and watches the others. If
    one of those moves, the call is made again with that one seeded too.

    Args:
        is_eager: Whether the guest's Python runs at each call. If not, it is unlikely to draw from these.
    """

    def __init__(self, generators: Sequence[Generator], is_eager: bool) -> None:
        self.of_framework, self.is_eager = list(generators), is_eager
        self.generators = [*generators, _PythonGenerator(), _NumpyGenerator()]
        self._used: dict[bool, list[Generator]] = {}  # These are by mode.
        self._could_draw: dict[bool, bool] = {}  # Whether the code can reach Python's or NumPy's, once asked.

    def call(
        self, execute: Callable[[Call], Result | None], call: Call, seed: int | None, own: list[Weight]
    ) -> Result | None:
        """Execute a call so that its draws follow the seed, or stay clear of calls that have one.

        Args:
            own: The states of the generators inside the guest.
        """
        training = call.mode.training
        work: Callable[[], Result | None] = functools.partial(execute, call)
        if not self.is_eager:  # A compiled guest may call a hosted one on another thread.
            work = functools.partial(_lock.step_aside, work)
        if seed is None:
            return _lock.run("unkeyed", work) if training and self.is_eager else work()
        if own:
            call.values.update(draw_states(own, np.random.default_rng(seed)))
        if call.is_trial or not call.keyed:  # It cannot be made again, or its draws say nothing.
            return _seeded(self.generators, seed, work) if self.is_eager else work()

        values = dict(call.values)
        used = self._used.get(training)
        if used is None and training and self.is_eager:
            result, used = _seeded(self.generators, seed, lambda: _watching(self.generators, work))
            self._used[training] = used
        else:
            used = used or []
            while True:
                suspects = self.generators if self._could_draw.get(training, True) else self.of_framework
                watched = [generator for generator in suspects if generator not in used]
                run = work
                spares = list(map(_spare, call.leaves)) if call.writes and watched else call.leaves
                if training not in self._could_draw and not set(used) <= set(self.of_framework):
                    run = functools.partial(self._run_and_ask, work, training)
                result, moved = _watching(
                    watched, functools.partial(_seeded, used, seed, run) if used else run
                )
                if not self._could_draw.get(training, True):
                    used = self._used[training] = [each for each in used if each in self.of_framework]
                if not moved:
                    break
                used = self._used[training] = [*used, *moved]
                call.values.update(values)
                call.leaves[:] = spares
        if used and call.batch is not None:  # Each example needs numbers of its own.
            raise CannotBatch
        return result

    def _run_and_ask(self, work: Callable[[], Result | None], training: bool) -> Result | None:
        result, self._could_draw[training] = run_and_ask(work)
        return result


def _spare(leaf: Any) -> Any:
    """Return a copy of an input, for a call that may write to it and then be made again."""
    value = as_value(leaf)
    if type(value) is not Value:
        return leaf
    copy = None if open_logs else value.arrays.clone(value.array)
    return value.to(value.arrays, value.device, why="the call may be made again") if copy is None else copy


def _watching(generators: list[Generator], work: Callable[[], _Result]) -> tuple[_Result, list[Generator]]:
    """Call `work`, and also return the generators that moved meanwhile."""
    before = [generator.read() for generator in generators]
    result = work()
    return result, [generator for generator, state in zip(generators, before) if generator.read() != state]


def _seeded(generators: list[Generator], seed: int, work: Callable[[], _Result]) -> _Result:
    global are_borrowed
    are_borrowed = True

    def borrow() -> Callable[[], None]:
        states = [generator.read() for generator in generators]

        def give_back() -> None:
            for generator, state in zip(generators, states):
                generator.write(state)

        for generator in generators:
            generator.seed(seed)
        return give_back

    return _lock.run(None, work, borrow)
