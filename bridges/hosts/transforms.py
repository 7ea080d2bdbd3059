"""The steps that a host's transformations make from another: its gradient, its tangent and its batch."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

from bridges.arrays.framework import Array
from bridges.autodiff import ops
from bridges.autodiff.derivatives import Derivative
from bridges.autodiff.tape import Flags, Tape
from bridges.autodiff.values import Value, as_value
from bridges.hosts.steps import Batch, Evaluated, Step


@dataclass(eq=False)
class Gradient(Step):
    """Takes the arrays of `parent`, and then a gradient or None for each of its results.

    It gives the gradients of the `wanted` arrays, and None for the rest and for those that are zero.

    Attributes:
        derivative: That of a pass which has run. Without it, the pass runs again.
    """

    parent: Step
    wanted: Flags
    derivative: Derivative | None = None
    retain: bool = False

    def __post_init__(self) -> None:
        self.model, self.training = self.parent.model, self.parent.training

    def needs_axis(self, mapped: Flags) -> Flags:
        # Each example has a gradient of its own, also for an array that all of them share.
        own = self.parent.needs_axis(tuple(map(max, mapped, self.wanted)))
        return own + (True,) * (len(mapped) - len(own))

    def evaluate(self, arrays: Sequence[Any], wanted: Flags, batch: Batch | None = None) -> Evaluated:
        count = len(self.wanted)
        derivative = self.derivative or derivative_of(
            self.parent, arrays, tuple(map(max, self.wanted, wanted)), batch
        )
        if derivative is None:
            return Evaluated([None] * count)
        if any(wanted):
            return Evaluated(*derivative.differentiate(arrays[count:], self.wanted))
        gradients, is_fresh = derivative.pull(arrays[count:], self.wanted, self.retain)
        return Evaluated(gradients, None, is_fresh)


@dataclass(eq=False)
class Tangent(Step):
    """Forward mode. It takes the arrays of `parent`, and then a tangent for each that is `given`, else None.

    It gives the tangent of each result, or None. A backward pass is linear in the gradients that it is
    given, so differentiating it by those gives the forward derivative, in every framework alike.

    Attributes:
        derivative: That of a pass which has run. Without it, the pass runs again.
    """

    parent: Step
    given: Flags
    derivative: Derivative | None = None

    def __post_init__(self) -> None:
        self.model, self.training = self.parent.model, self.parent.training

    def needs_axis(self, mapped: Flags) -> Flags:
        return self.parent.needs_axis(tuple(map(max, mapped, self.given))) + self.given

    def evaluate(self, arrays: Sequence[Any], wanted: Flags, batch: Batch | None = None) -> Evaluated:
        count = len(self.given)
        tangents = arrays[count:]
        derivative = self.derivative or derivative_of(
            self.parent, arrays, tuple(map(max, self.given, wanted)), batch
        )
        assert derivative is not None
        zeros = [slot and slot.zeros() for slot in derivative.results]
        transposed = derivative.differentiate(zeros, self.given, at_zero=True)[1]
        by_zeros = (False,) * count + (True,) * len(zeros)
        if not any(wanted):
            return Evaluated(transposed.pull(tangents, by_zeros, False)[0][count:])
        results, again = transposed.differentiate(tangents, by_zeros)
        sources = [*again.sources[:count], *again.sources[count + len(zeros) :]]
        return Evaluated(results[count:], Derivative(again.tape, sources, again.results[count:]))


def derivative_of(step: Step, arrays: Sequence[Any], wanted: Flags, batch: Batch | None) -> Derivative | None:
    """Run a step on as many of the arrays as there are flags, and return its derivative."""
    own = batch and Batch(batch.size, batch.mapped[: len(wanted)])
    return step.evaluate(arrays[: len(wanted)], wanted, own).derivative


@dataclass(eq=False)
class Remembered(Step):
    """One call of `parent`. It keeps its pass for the first derivative, which would else run it again.

    Attributes:
        expected: The arrays by which that derivative is likely to be taken.
    """

    parent: Step
    expected: Flags

    def __post_init__(self) -> None:
        self.model, self.training = self.parent.model, self.parent.training
        self._pass: Derivative | None = None

    def needs_axis(self, mapped: Flags) -> Flags:
        return self.parent.needs_axis(mapped)

    def evaluate(self, arrays: Sequence[Any], wanted: Flags, batch: Batch | None = None) -> Evaluated:
        if batch is None and not any(wanted):
            evaluated = self.parent.evaluate(arrays, self.expected)
            self._pass = evaluated.derivative
            return evaluated._replace(derivative=None)
        kept, self._pass = self._pass, None
        if kept is not None and batch is None and all(compress(self.expected, wanted)):
            return Evaluated([], kept)  # Only a derivative asks again, and it reads no results.
        return self.parent.evaluate(arrays, wanted, batch)


@dataclass(eq=False)
class Batched(Step):
    """`vmap`. It takes the arrays of `parent`, the `mapped` ones with an extra leading axis of `size`.

    Every result has that axis. Each stage is called once, and only a model that cannot be batched loops.
    """

    parent: Step
    size: int
    mapped: Flags

    def __post_init__(self) -> None:
        self.model, self.training = self.parent.model, self.parent.training

    def needs_axis(self, mapped: Flags) -> Flags:
        return mapped

    def evaluate(self, arrays: Sequence[Any], wanted: Flags, batch: Batch | None = None) -> Evaluated:
        return self._evaluate(
            arrays, wanted, batch, lambda given, own: self.parent.evaluate(given, wanted, own)
        )

    def evaluate_into(
        self, arrays: Sequence[Any], targets: Mapping[int, Array], batch: Batch | None = None
    ) -> Evaluated:
        def parent(given: list[Any], own: Batch) -> Evaluated:
            return self.parent.evaluate_into(given, {} if batch else targets, own)

        return self._evaluate(arrays, (False,) * len(arrays), batch, parent)

    def _evaluate(
        self,
        arrays: Sequence[Any],
        wanted: Flags,
        batch: Batch | None,
        parent: Callable[[list[Any], Batch], Evaluated],
    ) -> Evaluated:
        """Under an outer `batch`, the two axes become one for the parent."""
        outer, sizes = (
            ((False,) * len(arrays), (self.size,))
            if batch is None
            else (batch.mapped, (batch.size, self.size))
        )
        needs = self.parent.needs_axis(tuple(map(max, self.mapped, outer)))
        tape: Tape = []
        given, replaced = list(arrays), {}
        for index in compress(range(len(arrays)), needs):
            value = given[index] = as_value(arrays[index])
            if type(value) is Value:
                if wanted[index]:
                    value.track()
                replaced[index] = value.slot
                axes = (outer[index], self.mapped[index])[-len(sizes) :]
                given[index] = _with_one_axis(tape, value, sizes, axes)
        results, derivative, is_fresh = parent(given, Batch(math.prod(sizes), needs))
        if derivative is not None:
            tape += derivative.tape
        slots = list(derivative.results) if derivative else [None] * len(results)
        for index, result in enumerate(results) if batch else ():
            if result is not None:
                value = as_value(result)
                value.slot = slots[index]
                results[index] = ops.reshape(tape, value, (*sizes, *value.shape[1:]))
                slots[index] = results[index].slot
        if derivative is not None:
            sources = list(map(replaced.get, range(len(arrays)), derivative.sources))
            derivative = Derivative(tape, sources, slots)
        return Evaluated(results, derivative, is_fresh)


def _with_one_axis(tape: Tape, value: Value, sizes: tuple[int, ...], has_axes: Flags) -> Value:
    """Give a value those of the batch axes that it lacks, and join them all into one."""
    rest = value.shape[sum(has_axes) :]
    if not all(has_axes):
        present = tuple(size if has_axis else 1 for size, has_axis in zip(sizes, has_axes))
        value = ops.reshape(tape, value, present + rest) if has_axes[0] else value
        value = ops.broadcast(tape, value, sizes + rest)
    return value if len(sizes) == 1 else ops.reshape(tape, value, (math.prod(sizes), *rest))
