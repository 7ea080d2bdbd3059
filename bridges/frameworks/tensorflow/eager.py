"""A pass under a gradient tape, for what cannot be traced and for second derivatives."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import tensorflow as tf

from bridges.arrays import trees
from bridges.autodiff.tape import Gradients, Pullback
from bridges.frameworks.tensorflow.arrays import ARRAYS
from bridges.models.calls import Call, Result
from bridges.models.guest import Guest


def is_float(leaf: Any) -> bool:
    return isinstance(leaf, tf.Tensor) and (leaf.dtype.is_floating or leaf.dtype.is_complex)


class TapePullback(Pullback):
    arrays = ARRAYS

    def __init__(self, tapes: list[Any], outputs: list[Any], sources: list[Any]) -> None:
        self.tapes, self.outputs, self.sources = tapes, outputs, sources

    def __call__(self, cotangents: Gradients, wanted: Sequence[bool], retain: bool) -> Gradients:
        pairs = [(y, dy) for y, dy in zip(self.outputs, cotangents) if dy is not None and is_float(y)]
        if not pairs:
            return [None] * len(wanted)
        outputs, arrays = zip(*pairs)
        sources = [source for source, flag in zip(self.sources, wanted) if flag]
        found = iter(self.tapes[-1].gradient(list(outputs), sources, list(arrays)))
        gradients = [next(found) if flag else None for flag in wanted]
        return [
            None if g is None else tf.convert_to_tensor(g) for g in gradients
        ]  # IndexedSlices become dense

    def differentiate(self, cotangents: Gradients, wanted: Sequence[bool]) -> tuple[Gradients, Pullback]:
        given = [None if array is None else tf.stop_gradient(array) for array in cotangents]
        outer = self.tapes[:-1]
        if not outer:
            return super().differentiate(cotangents, wanted)
        with _recording(outer, [array for array in given if array is not None]):
            gradients = self(given, wanted, True)
        return gradients, TapePullback(outer, gradients, self.sources + given)


def record(guest: Guest, call: Call, leaves: list[Any], tapes: int = 1) -> Result:
    """Run the guest on `leaves`, eagerly or inside a trace. Each tape allows one more derivative."""
    leaves = list(leaves)
    if not (call.tracked or call.weights):
        return Result(*_flatten(guest(call.structure.unflatten(leaves), call.mode)))
    for index in call.tracked:  # two arguments may be one tensor, and each has a gradient of its own
        leaves[index] = tf.stop_gradient(leaves[index])
    sources = [leaves[index] for index in call.tracked] + [weight.holder for weight in call.weights]
    stack = [tf.GradientTape(persistent=True, watch_accessed_variables=False) for _ in range(tapes)]
    with _recording(stack, sources):
        outputs, structure = _flatten(guest(call.structure.unflatten(leaves), call.mode))
    return Result(list(outputs), structure, TapePullback(stack, outputs, sources))


def _flatten(outputs: Any) -> tuple[list[Any], trees.Structure]:
    leaves, structure = trees.flatten(outputs)
    return [tf.convert_to_tensor(y) if _is_variable(y) else y for y in leaves], structure


def _is_variable(leaf: Any) -> bool:
    return not isinstance(leaf, tf.Tensor) and hasattr(leaf, "assign") and hasattr(leaf, "trainable")


@contextmanager
def _recording(tapes: list[Any], watched: list[Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for tape in tapes:
            stack.enter_context(tape).watch(watched)
        yield
