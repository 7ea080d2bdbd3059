"""A forward and a backward graph for one kind of call.

The backward function is traced inside the forward one, so whatever it needs of the forward pass (the
dropout mask, the weights as they were) shows up as its captures. The forward function returns those,
and each pass hands its own to the backward function. No tape runs at call time.
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from bridges.arrays.framework import Array
from bridges.autodiff.tape import Flags, Gradients, Pullback
from bridges.frameworks.tensorflow import eager
from bridges.frameworks.tensorflow.arrays import ARRAYS
from bridges.frameworks.tensorflow.functions import Graph
from bridges.models.calls import Call, Result
from bridges.models.guest import Guest
from bridges.models.traces import static_key

Shapes = tuple[tuple[int | None, ...], ...]


class _Backward:
    """The gradients of the `wanted` sources, from those of the outputs that are `given`."""

    def __init__(self, pullback: Any, given: Flags, wanted: Flags) -> None:
        self.given = given

        def backward(*cotangents: Array) -> list[Array]:
            remaining = iter(cotangents)
            gradients = pullback([next(remaining) if flag else None for flag in given], wanted, True)
            self.found = [gradient is not None for gradient in gradients]
            return [gradient for gradient in gradients if gradient is not None]

        specs = [tf.TensorSpec(y.shape, y.dtype) for y, flag in zip(pullback.outputs, given) if flag]
        self.function = Graph(backward, specs)
        self.captures = self.function.captures

    def connect(self, residuals: list[Array]) -> bool:
        """Find the captures among the forward function's outputs. False if one is missing."""
        places = {id(tensor): place for place, tensor in enumerate(residuals)}
        self.places = [places.get(id(tensor)) for tensor in self.captures]
        return not any(
            place is None and tf.is_symbolic_tensor(t) for place, t in zip(self.places, self.captures)
        )

    def __call__(self, cotangents: Gradients, residuals: Sequence[Array]) -> Gradients:
        captures = [
            own if place is None else residuals[place] for place, own in zip(self.places, self.captures)
        ]
        arguments = [array for array, flag in zip(cotangents, self.given) if flag]
        found = iter(self.function(arguments, captures))
        return [next(found) if flag else None for flag in self.found]


class Trace:
    def __init__(self, guest: Guest, call: Call, positions: list[int], shapes: Shapes) -> None:
        def forward(*tensors: Array) -> list[Array]:
            leaves = list(call.leaves)
            for position, tensor in zip(positions, tensors):
                leaves[position] = tensor
            outputs, self.structure, self.pullback, _ = eager.record(guest, call, leaves)
            self.places = [place for place, y in enumerate(outputs) if isinstance(y, tf.Tensor)]
            self.constants = [None if isinstance(y, tf.Tensor) else _constant(y) for y in outputs]
            self.residuals: list[Array] = []
            if self.pullback is not None:
                floats = tuple(map(eager.is_float, outputs))
                everything = (True,) * (len(call.tracked) + len(call.weights))
                self.complete = _Backward(self.pullback, floats, everything)
                self.residuals = list(filter(tf.is_symbolic_tensor, self.complete.captures))
                self.complete.connect(self.residuals)
                self.backwards = {(floats, everything): self.complete}
            return [outputs[place] for place in self.places] + self.residuals

        specs = [
            tf.TensorSpec(shape, call.leaves[position].dtype) for position, shape in zip(positions, shapes)
        ]
        self.forward = Graph(forward, specs)
        graph = self.forward.concrete.graph.as_graph_def()
        operations = {
            node.op for body in (graph.node, *(f.node_def for f in graph.library.function)) for node in body
        }
        self.uses_global_generator = any(
            op.startswith(("Random", "TruncatedNormal", "Multinomial", "ParameterizedTruncatedNormal"))
            for op in operations
        )
        call = call._replace(leaves=[])  # the closure above must not keep the first batch alive

    def __call__(self, tensors: list[Array]) -> Result:
        results = self.forward(tensors)
        leaves = list(self.constants)
        for place, tensor in zip(self.places, results):
            leaves[place] = tensor
        if self.pullback is None:
            return Result(leaves, self.structure)
        return Result(leaves, self.structure, TracedPullback(self, list(leaves), results[len(self.places) :]))

    def backward(self, given: Flags, wanted: Flags) -> _Backward:
        """Leaving out an output is not the same as zeros: zero times an infinite derivative is NaN."""
        if (given, wanted) not in self.backwards:
            with self.forward.concrete.graph.as_default():
                partial = _Backward(self.pullback, given, wanted)
            self.backwards[given, wanted] = partial if partial.connect(self.residuals) else self.complete
        return self.backwards[given, wanted]


def _constant(leaf: Any) -> Any:
    if tf.is_tensor(leaf) or static_key(leaf) is None:
        raise TypeError(f"a trace cannot return a {type(leaf).__name__}")
    return leaf


class TracedPullback(Pullback):
    arrays = ARRAYS

    def __init__(self, trace: Trace, outputs: list[Any], residuals: Sequence[Array]) -> None:
        self.trace, self.outputs, self.residuals = trace, outputs, residuals

    def __call__(self, cotangents: Gradients, wanted: Sequence[bool], retain: bool) -> Gradients:
        given = tuple(array is not None for array in cotangents)
        backward = self.trace.backward(given, tuple(wanted))
        if backward.given != given:
            cotangents = [
                tf.zeros_like(y) if flag and array is None else array
                for y, array, flag in zip(self.outputs, cotangents, backward.given)
            ]
        return backward(cotangents, self.residuals)
