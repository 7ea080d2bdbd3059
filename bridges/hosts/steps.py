"""A model as functions of flat lists of arrays, which is the form that every host's autograd takes.

The gradient of a `Step` is a `Step` again, so a host that can call one has every derivative.
"""

import threading
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from bridges.arrays import trees
from bridges.arrays.convert import to_numpy
from bridges.arrays.dtypes import DType
from bridges.arrays.framework import Array
from bridges.arrays.registry import arrays_of
from bridges.autodiff.derivatives import Derivative
from bridges.autodiff.tape import Flags
from bridges.autodiff.values import Value, as_value
from bridges.autodiff.weights import Weight
from bridges.hosts.constants import check_unchanged, fixed
from bridges.models.model import Model
from bridges.models.run import Run
from bridges.models.traces import common_shape

Evaluated = tuple[list[Value | None], Derivative | None]

_locks: "weakref.WeakKeyDictionary[Model, threading.RLock]" = weakref.WeakKeyDictionary()


def lock_of(model: Model) -> "threading.RLock":
    """A step swaps the model's weights while it runs, and compiled hosts call it from threads of their own."""
    return _locks.get(model) or _locks.setdefault(model, threading.RLock())


class Spec(NamedTuple):
    shape: tuple[int | None, ...]
    dtype: DType


class Signature(NamedTuple):
    """A call without its arrays, which are the leaves at `positions`."""

    structure: trees.Structure
    constants: list[Any]
    positions: list[int]


def split_call(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Signature, list[Array]]:
    leaves, structure = trees.flatten((tuple(args), dict(kwargs)))
    positions = [index for index, leaf in enumerate(leaves) if arrays_of(leaf)]
    arrays = [leaves[position] for position in positions]
    for position in positions:
        leaves[position] = None
    return Signature(structure, leaves, positions), arrays


class Step:
    model: Model
    training: bool

    def evaluate(self, arrays: Sequence[Any], wanted: Flags) -> Evaluated:
        """The results, each where it was computed, and their derivative by the `wanted` arrays."""
        raise NotImplementedError


@dataclass
class Invocation(Step):
    """Takes the input arrays, the `params`, the `state` and a key or None.

    Gives the output leaves (None for those that are no arrays), the penalty or None, and the new state.

    Attributes:
        state: None runs on the model's own state, and updates it.
        weights: The model's weights, if the host has just listed them.
        own: Arrays that are known to be the model's own parameters, and need no swapping in.
        outputs: The structure of the last outputs, and their leaves that are no arrays.
        is_inferred: Whether `outputs` comes from `infer`, and must hold for every call.
    """

    model: Model
    signature: Signature
    params: Sequence[str]
    state: Sequence[str] | None
    training: bool
    weights: Mapping[str, Weight] | None = None
    own: Mapping[str, Array] = field(default_factory=dict)
    outputs: Any = None
    is_inferred: bool = False

    def evaluate(self, arrays: Sequence[Any], wanted: Flags) -> Evaluated:
        structure, constants, positions = self.signature
        leaves, flags = list(constants), [False] * len(constants)
        for position, array, flag in zip(positions, arrays, wanted):
            leaves[position], flags[position] = array, flag
        count, own = len(positions), self.own
        params = {name: x for name, x in zip(self.params, arrays[count:]) if x is not own.get(name)}
        state = None if self.state is None else dict(zip(self.state, arrays[count + len(self.params) :]))
        key = None if arrays[-1] is None else tuple(to_numpy(arrays[-1]).ravel().tolist())
        with lock_of(self.model):
            weights = self.weights or self.model.weights()
            handles = list(map(weights.get, self.params))
            chosen = {weight for weight, flag in zip(handles, wanted[count:]) if flag and weight}
            run = Run.for_host(self.training, key, chosen, state is not None)
            args, kwargs = structure.unflatten(leaves)
            done, updated = self.model.perform_on(weights, params, state, run, args, kwargs, flags)
        others = [None if type(leaf) is Value else leaf for leaf in done.outputs]
        if self.is_inferred:
            check_unchanged(self.outputs, others)
        else:
            self.outputs = done.structure, others
        results = [leaf if type(leaf) is Value else None for leaf in done.outputs]
        results.append(done.penalty)
        if updated and self.state:
            results += [as_value(updated[name]) for name in self.state]
        if not any(wanted):
            return results, None
        sources = [done.sources[position] for position in positions] + handles
        derivative = done.derivative(sources + [None] * (len(arrays) - len(sources)))
        return results, derivative.padded(results=len(self.state or ()))

    def rebuild(self, results: Sequence[Any]) -> tuple[Any, Any, dict[str, Any]]:
        """The outputs in their structure, the penalty and the state."""
        structure, constants = self.outputs
        y = structure.unflatten([other if x is None else x for x, other in zip(results, constants)])
        return y, results[len(constants)], dict(zip(self.state or (), results[len(constants) + 1 :]))

    def infer(self, inputs: Sequence[Spec]) -> list[Spec | None]:
        """The shapes of the results, from a call on ones. An open axis is tried at two sizes."""
        is_open = any(None in spec.shape for spec in inputs)
        trials = []
        for batch, other in ((2, 32), (3, 48))[: 1 + is_open]:
            shapes = [
                [(other if i else batch) if n is None else n for i, n in enumerate(s.shape)] for s in inputs
            ]
            weights = self.model.weights()
            own = {name: weights[name].read() for name in (*self.params, *(self.state or ()))}
            ones = [np.ones(shape, spec.dtype) for shape, spec in zip(shapes, inputs)]
            arrays = [*ones, *own.values(), None if self.state is None else np.zeros(2, "int32")]
            trial = replace(self, own=own, is_inferred=False)
            trials.append(trial.evaluate(arrays, (False,) * len(arrays))[0])
        structure, others = trial.outputs
        known = [fixed(leaf, self.signature.constants) for leaf in others]
        self.outputs, self.is_inferred = (structure, known), True
        return [_common_spec(a, b) if a and b else None for a, b in zip(trials[0], trials[-1])]


def _common_spec(first: Value, second: Value) -> Spec:
    return Spec(common_shape(first.shape, second.shape), first.dtype)


@dataclass
class Gradient(Step):
    """Takes the arrays of `parent` and a gradient or None for each of its results.

    Gives the gradients of the `wanted` arrays, and None for the rest and for those that are zero.
    """

    parent: Step
    wanted: Flags
    derivative: Derivative | None = None  # of the pass that has run; without it, the pass runs again
    retain: bool = False

    def __post_init__(self) -> None:
        self.model, self.training = self.parent.model, self.parent.training

    def evaluate(self, arrays: Sequence[Any], wanted: Flags) -> Evaluated:
        primals, cotangents = arrays[: len(self.wanted)], arrays[len(self.wanted) :]
        with lock_of(self.model):
            derivative, second = self.derivative, None
            if derivative is None:
                derivative = self.parent.evaluate(primals, tuple(map(max, self.wanted, wanted)))[1]
            if derivative is None:
                return [None] * len(primals), None
            if any(wanted):
                gradients, second = derivative.differentiate(cotangents, self.wanted)
            else:
                gradients = derivative.pull(cotangents, self.wanted, self.retain)
        for index, (gradient, source) in enumerate(zip(gradients, derivative.sources)):
            if (
                gradient
                and isinstance(source, Weight)
                and (dense := source.densify(gradient.array)) is not gradient.array
            ):
                gradients[index] = Value(dense, gradient.arrays, fresh=True)
        return gradients, second
