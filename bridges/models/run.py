"""What all stages of one forward pass have in common."""

import itertools
from collections.abc import Collection, Hashable, Iterator
from typing import Any

from bridges.arrays.framework import Arrays
from bridges.autodiff.stages import Watcher
from bridges.autodiff.tape import Tape
from bridges.autodiff.values import Value
from bridges.autodiff.weights import Weight


class Run:
    """One forward pass. A combinator that changes a setting for its stages passes on `but(...)`.

    Attributes:
        tape: Where stages record their pullbacks, or None for inference.
        wanted: The weights to differentiate by, or None for all that are trainable.
        seeds: One for each stage in turn, if the pass has a key.
        replayable: Whether stages must keep what a second derivative needs.
        is_pure: Whether the caller relies on the pass being repeatable.
        device: Where stages with no device of their own compute.
        caller: The framework of the first array argument.
        padded: Whether masks mark padding that `with_padded` has added.
        path: The names of the enclosing stages, each with a dot after it.
    """

    wanted: Collection[Weight] | None = None
    seeds: Iterator[int] | None = None
    watcher: Watcher | None = None
    shapes: dict[str, Any] | None = None
    device: str | None = None
    caller: Arrays | None = None
    replayable = is_pure = frozen = padded = False
    path = ""

    def __init__(self, training: bool, tape: Tape | None) -> None:
        self.training, self.tape = training, tape
        self.penalties: list[Value] = []
        self.regularized: set[Hashable] = set()

    @classmethod
    def for_host(
        cls, training: bool, key: Hashable, wanted: Collection[Weight] | None, is_pure: bool
    ) -> "Run":
        """A pass whose derivative can be differentiated again. `key` is None, or made of integers."""
        run = cls(training, [])
        run.replayable, run.is_pure, run.wanted = True, is_pure, wanted
        if key is not None:
            run.seeds = (hash((key, stage)) % 2**31 for stage in itertools.count())
        return run

    def but(self, **changes: Any) -> "Run":
        changed = object.__new__(Run)
        vars(changed).update(vars(self), **changes)
        return changed

    def label(self, name: str) -> str:
        return f"{self.path[:-1]} ({name})" if self.path else name
