"""A guest as a function of flat tensors, which is what gets traced."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from bridges.arrays import trees
from bridges.arrays.framework import Array
from bridges.autodiff.weights import Weight
from bridges.frameworks.tensorflow import eager
from bridges.models.calls import Call
from bridges.models.tracing.traces import static_key
from bridges.models.tracing.watched import WatchedGuest


class FlatGuest:
    """The guest for one kind of call. Its arguments are the input tensors, then the values of `passed`.

    Attributes:
        passed: The weights whose values come as arguments. All others are read from variables.
        sources: The call's sources, each as the position of an argument or as a variable.
        structure: The structure of the outputs, once it has been called.
        constants: The outputs that are no tensors, and None for the others.
        updated: The weights among `passed` whose new values follow the outputs.
    """

    structure: trees.Structure
    constants: list[Any]
    updated: list[Weight]

    def __init__(self, guest: WatchedGuest, call: Call, positions: list[int], passed: list[Weight]) -> None:
        self.guest, self.positions, self.passed = guest, positions, passed
        self._mode, self._inputs = call.mode, call.structure
        self._statics = [None if isinstance(leaf, tf.Tensor) else leaf for leaf in call.leaves]
        self.is_batched = call.batch is not None
        self._mapped = [index for index, weight in enumerate(passed) if weight in call.mapped]
        places = {weight: len(positions) + index for index, weight in enumerate(passed)}
        self.sources = [*map(positions.index, call.tracked), *(places.get(w, w.holder) for w in call.weights)]

    def __call__(self, arguments: Sequence[Array]) -> list[Array | None]:
        """Return one entry for each output leaf, None where it is no tensor, and then the new state."""
        count = len(self.positions)
        tensors, values = list(arguments[:count]), list(arguments[count:])
        results = self._run_batch(tensors, values) if self.is_batched else self._run(tensors, values)
        remaining = iter(results)
        return [*(next(remaining) if is_tensor else None for is_tensor in self._are_tensors), *remaining]

    def _run(self, tensors: Sequence[Array], values: Sequence[Array]) -> list[Array]:
        leaves = list(self._statics)
        for position, tensor in zip(self.positions, tensors):
            leaves[position] = tensor
        inputs = self._inputs.unflatten(leaves)
        if self.passed:
            outputs, after = self.guest.call_with(dict(zip(self.passed, values)), inputs, self._mode)
        else:
            outputs, after = self.guest(inputs, self._mode), []
        leaves, self.structure = eager.flatten(outputs)
        self._are_tensors = [isinstance(y, tf.Tensor) for y in leaves]
        self.constants = [None if isinstance(y, tf.Tensor) else _constant(y) for y in leaves]
        state = {
            w: new for w, old, new in zip(self.passed, values, after) if new is not old and not w.is_parameter
        }
        self.updated = list(state)
        return [*(y for y in leaves if isinstance(y, tf.Tensor)), *state.values()]

    def _run_batch(self, tensors: list[Array], values: list[Array]) -> list[Array]:
        def run_example(example: list[Array]) -> list[Array]:
            own = dict(zip(self._mapped, example[len(tensors) :]))
            return self._run(example[: len(tensors)], [own.get(i, value) for i, value in enumerate(values)])

        batched = tensors + [values[index] for index in self._mapped]
        return list(tf.vectorized_map(run_example, batched, warn=False))


def _constant(leaf: Any) -> Any:
    if tf.is_tensor(leaf) or static_key(leaf) is None:
        raise TypeError(f"a trace cannot return a {type(leaf).__name__}")
    return leaf
