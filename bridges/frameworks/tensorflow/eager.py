"""A pass under gradient tapes, for what cannot be traced."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import tensorflow as tf

from bridges.arrays import trees
from bridges.arrays.framework import Array
from bridges.autodiff.tape import Gradients, Pullback
from bridges.autodiff.weights import Weight, stale_pass
from bridges.errors import UnsupportedOperationError
from bridges.frameworks.tensorflow import internals
from bridges.frameworks.tensorflow.arrays import ARRAYS
from bridges.frameworks.tensorflow.effects import EagerDraws
from bridges.models.calls import Call, Result
from bridges.models.guest import Outputs
from bridges.models.tracing.watched import WatchedGuest

# Each tape allows one more derivative. A Hessian by forward mode takes four.
MAX_TAPES = 5

Scope = Callable[[], AbstractContextManager[object]]


def is_float(leaf: object) -> bool:
    return isinstance(leaf, tf.Tensor) and (leaf.dtype.is_floating or leaf.dtype.is_complex)


class TapePullback(Pullback):
    """The innermost tape gives the gradients, and the others record that for higher derivatives.

    Args:
        scope: Opens what a gradient function needs if it runs a part of the model again.
    """

    arrays = ARRAYS

    def __init__(
        self, tapes: list[tf.GradientTape], outputs: list[Any], sources: list[Any], scope: Scope = nullcontext
    ) -> None:
        self.tapes, self.outputs, self.sources, self.scope = tapes, outputs, sources, scope

    def __call__(self, cotangents: Gradients, wanted: Sequence[bool], retain: bool) -> Gradients:
        pairs = [(y, dy) for y, dy in zip(self.outputs, cotangents) if dy is not None and is_float(y)]
        flags = [flag and source is not None for source, flag in zip(self.sources, wanted)]
        if not pairs or not any(flags):
            return [None] * len(wanted)
        outputs, arrays = zip(*pairs)
        sources = [source for source, flag in zip(self.sources, flags) if flag]
        with self.scope():
            found = iter(self.tapes[-1].gradient(list(outputs), sources, list(arrays)))
        gradients = [next(found) if flag else None for flag in flags]
        return [None if g is None else tf.convert_to_tensor(g) for g in gradients]  # Sparse ones get dense.

    def differentiate(self, cotangents: Gradients, wanted: Sequence[bool]) -> tuple[Gradients, Pullback]:
        outer = self.tapes[:-1]
        if not outer:
            raise UnsupportedOperationError(
                f"an eager TensorFlow stage has at most {MAX_TAPES} nested derivatives, and forward mode "
                "counts as two. Use reverse mode, or a model that can be traced"
            )
        given = [None if array is None else tf.stop_gradient(array) for array in cotangents]
        with recording(outer, [array for array in given if array is not None]):
            gradients = self(given, wanted, True)
        return gradients, TapePullback(outer, gradients, self.sources + given, self.scope)


def run(guest: WatchedGuest, call: Call, must_repeat: bool = False) -> Result:
    """Run the guest. Only a Keras 3 guest can be given `call.values`.

    Args:
        must_repeat: Whether to raise if the same call could give other results.
    """
    # Gradient functions that run layers again look for variables, so plain tensors would not do.
    standins = {weight: tf.Variable(value) for weight, value in call.values.items()}
    leaves = list(call.leaves)
    for index in call.tracked:  # Two arguments may be one tensor, and each has a gradient of its own.
        leaves[index] = tf.stop_gradient(leaves[index])
    inputs = call.structure.unflatten(leaves)
    sources = [leaves[index] for index in call.tracked] + [standins.get(w, w.holder) for w in call.weights]
    held = [w for w in call.parameters if w not in standins] if sources else []
    before = {id(weight.holder): weight.read() for weight in held}
    add_new_weights = call.add_new_weights if call.builds else None
    count = 0 if not (sources or add_new_weights) else MAX_TAPES if call.replayable else 1
    # Only a tape that watches every variable sees those that the call creates.
    tapes = [new_tape(watches_all=call.builds) for _ in range(count)]
    known = guest.known_weights
    draws = EagerDraws([*standins.values(), *(w.holder for w in known.values())] if must_repeat else ())

    with recording(tapes, sources), internals.listing_operations(draws) if must_repeat else nullcontext():
        outputs = guest.call_with(standins, inputs, call.mode)[0] if standins else guest(inputs, call.mode)
        leaves, structure = flatten(outputs)
    if add_new_weights is not None:
        add_new_weights()
        sources[len(call.tracked) :] = [weight.holder for weight in call.weights]
        before = {id(weight.holder): weight.read() for weight in call.parameters}
    if draws.were_global() and len(guest.weights()) == len(known):  # Initialisers draw too.
        raise unrepeatable(guest.name)
    call.values.update({weight: v.value() for weight, v in standins.items() if not weight.is_parameter})
    pullback = TapePullback(tapes, leaves, sources, lambda: _as_in_forward(guest, standins, before))
    return Result(list(leaves), structure, pullback if sources else None)


def unrepeatable(name: str) -> UnsupportedOperationError:
    return UnsupportedOperationError(
        f"{name} draws from a global generator, so its pass cannot be repeated. Use Keras 3's random layers "
        "or a SeedGenerator of the model's own, or tf.random.stateless_* with a seed as an input"
    )


@contextmanager
def _as_in_forward(
    guest: Any, standins: Mapping[Weight, tf.Variable], before: Mapping[int, Array]
) -> Iterator[None]:
    """A tape holds the values that it needs, but `tf.recompute_grad` and the like read variables again."""
    with guest.scope(standins) if standins else nullcontext(), internals.variable_watcher() as watcher:
        yield
    for variable in watcher.watched_variables():
        if id(variable) in before and not are_identical(variable, before[id(variable)]):
            raise stale_pass()


def are_identical(first: Array, second: Array) -> bool:
    return bool(first.numpy().tobytes() == second.numpy().tobytes())


def flatten(outputs: Outputs) -> tuple[list[Any], trees.Structure]:
    """Flatten a guest's outputs, and read the variables among them."""
    leaves, structure = outputs.flatten()
    return [tf.convert_to_tensor(y) if _is_variable(y) else y for y in leaves], structure


def _is_variable(leaf: object) -> bool:
    return not isinstance(leaf, tf.Tensor) and hasattr(leaf, "assign") and hasattr(leaf, "trainable")


def new_tape(watches_all: bool = False) -> tf.GradientTape:
    return tf.GradientTape(persistent=True, watch_accessed_variables=watches_all)


@contextmanager
def recording(tapes: Sequence[tf.GradientTape], watched: list[Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for tape in tapes:
            stack.enter_context(tape).watch(watched)
        yield
