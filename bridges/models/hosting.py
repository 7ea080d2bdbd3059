"""A model as functions of flat lists of arrays, which is the form that every host's autograd takes.

The gradient of a `Step` is a `Step` again, so a host that can call one has every derivative.
"""

import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from bridges.arrays import trees
from bridges.arrays.dtypes import DType
from bridges.arrays.framework import Array
from bridges.arrays.registry import arrays_of, framework_named
from bridges.errors import UnsupportedOperationError
from bridges.models.arguments import ArgsKwargs
from bridges.models.derivatives import Derivative
from bridges.models.model import Model
from bridges.models.shim import Shim
from bridges.models.values import Value, as_value, to_host
from bridges.models.wrap import wrap

Flags = tuple[bool, ...]

_locks: "weakref.WeakKeyDictionary[Model, threading.RLock]" = weakref.WeakKeyDictionary()


def lock_of(model: Model) -> "threading.RLock":
    """A step swaps the model's weights while it runs, and compiled hosts call it from threads of their own."""
    return _locks.setdefault(model, threading.RLock())


def in_another_thread(function: Callable[..., Any], *args: Any) -> Any:
    """Traces, tapes and Keras's call context belong to a thread. In another, the guest is free of the host's."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


class Spec(NamedTuple):
    shape: tuple[int | None, ...]
    dtype: DType


class Step:
    model: Model

    def evaluate(self, arrays: Sequence[Any], wanted: Flags) -> tuple[list[Array | None], Derivative | None]:
        """The results, and their derivative by the `wanted` arrays."""
        raise NotImplementedError


@dataclass
class Invocation(Step):
    """Takes the input arrays, the `params`, the `state` and a key or None.

    Gives the output leaves (None for those that are no arrays), the penalty or None, and the new state.

    Attributes:
        state: None runs on the model's own state, and updates it.
        own: Arrays that are known to be the model's own parameters, and need no swapping in.
    """

    model: Model
    structure: trees.Structure
    constants: list[Any]
    positions: list[int]
    params: Sequence[str]
    state: Sequence[str] | None
    training: bool
    own: Mapping[str, Array] = field(default_factory=dict)
    outputs: Any = None  # the structure and the other leaves of the last outputs

    def evaluate(self, arrays: Sequence[Any], wanted: Flags) -> tuple[list[Array | None], Derivative | None]:
        count = len(self.positions)
        leaves, flags = list(self.constants), [False] * len(self.constants)
        for position, array, flag in zip(self.positions, arrays, wanted):
            leaves[position], flags[position] = array, flag
        call = self.structure.unflatten(leaves)
        params = dict(zip(self.params, arrays[count:]))
        state = None if self.state is None else dict(zip(self.state, arrays[count + len(params) :]))
        names = [name for name, flag in zip(self.params, wanted[count:]) if flag]
        key = None if arrays[-1] is None else abs(hash(tuple(to_host(as_value(arrays[-1])).ravel().tolist())))
        with lock_of(self.model):
            y, updated, penalty, vjp = self.model.apply(
                call.args,
                call.kwargs,
                params={name: array for name, array in params.items() if array is not self.own.get(name)},
                state=state,
                key=key,
                training=self.training,
                wanted=names,
                inputs=flags,
            )
        found, structure = trees.flatten(y)
        self.outputs = structure, [None if arrays_of(leaf) else leaf for leaf in found]
        results = [*(leaf if arrays_of(leaf) else None for leaf in found), penalty]
        results += [updated[name] for name in self.state] if updated and self.state else []
        whole = vjp.derivative
        sources = [whole.sources[position] for position in self.positions] + [
            vjp.names[n] for n in self.params
        ]
        sources += [None] * (len(arrays) - len(sources))
        slots = [*whole.results, *[None] * len(self.state or ())]
        return results, Derivative(whole.tape, sources, slots, whole.params)

    def rebuild(self, results: Sequence[Any]) -> tuple[Any, Any, dict[str, Any]]:
        """The outputs in their structure, the penalty and the state."""
        structure, constants = self.outputs
        y = structure.unflatten(
            [other if array is None else array for array, other in zip(results, constants)]
        )
        return y, results[len(constants)], dict(zip(self.state or (), results[len(constants) + 1 :]))

    def infer(self, specs: Sequence[Spec | None]) -> list[Spec | None]:
        """The shapes of the results, from a call on ones. An open axis is tried at two sizes."""
        is_open = any(None in spec.shape for spec in specs if spec)
        trials: list[list[Any]] = []
        for batch, other in ((2, 32), (3, 48))[: 1 + is_open]:
            arrays = [
                spec
                and np.ones(
                    [(other if axis else batch) if n is None else n for axis, n in enumerate(spec.shape)],
                    spec.dtype,
                )
                for spec in specs
            ]
            own = self.model.weights()
            for place, name in enumerate([*self.params, *(self.state or ())], len(self.positions)):
                arrays[place] = own[name].read()
            results = self.evaluate(arrays, (False,) * len(arrays))[0]
            trials.append([None if array is None else as_value(array) for array in results])
        return [
            first and Spec(tuple(a if a == b else None for a, b in zip(first.shape, last.shape)), first.dtype)
            for first, last in zip(trials[0], trials[-1])
        ]


@dataclass
class Gradient(Step):
    """Takes the arrays of `parent` and a gradient or None for each of its results.

    Gives the gradients of the `wanted` arrays, and None for the rest and for those that are zero.
    """

    parent: Step
    wanted: Flags
    derivative: Derivative | None = None  # of the pass that has run; without it, the pass runs again
    retain: bool = True

    def __post_init__(self) -> None:
        self.model = self.parent.model

    def evaluate(self, arrays: Sequence[Any], wanted: Flags) -> tuple[list[Array | None], Derivative | None]:
        primals, cotangents = arrays[: len(self.wanted)], arrays[len(self.wanted) :]
        with lock_of(self.model):
            derivative, second = self.derivative, None
            if derivative is None:
                derivative = self.parent.evaluate(primals, tuple(map(max, self.wanted, wanted)))[1]
            assert derivative is not None
            if any(wanted):
                gradients, second = derivative.differentiate(cotangents, self.wanted)
            else:
                gradients = derivative.pull(
                    cotangents, self.wanted, self.retain and self.derivative is not None
                )
        return [gradient and _like(gradient, primal) for gradient, primal in zip(gradients, primals)], second


def _like(gradient: Value, primal: Any) -> Array:
    example = primal if type(primal) is Value else as_value(primal)
    if getattr(gradient.array, "is_sparse", False) is True:
        gradient = Value(gradient.array.to_dense(), gradient.arrays, fresh=True)
    return gradient.give(example.arrays, example.device, example.dtype)


def split_call(args: Any, kwargs: Any) -> tuple[trees.Structure, list[Any], list[int], list[Any]]:
    """The structure, the leaves that are no arrays, and the positions and values of those that are."""
    leaves, structure = trees.flatten(ArgsKwargs(tuple(args), kwargs))
    positions = [index for index, leaf in enumerate(leaves) if arrays_of(leaf)]
    constants = [None if arrays_of(leaf) else leaf for leaf in leaves]
    return structure, constants, positions, [leaves[position] for position in positions]


def unbuilt_stage(model: Model) -> str | None:
    stages = (stage for _, stage in model.walk() if isinstance(stage, Shim))
    return next((stage.name for stage in stages if not stage.guest.is_built()), None)


def require_built(model: Model) -> None:
    if name := unbuilt_stage(model):
        raise UnsupportedOperationError(f"{name} has no weights yet. Call it once on a batch first")


def as_torch(model: Any) -> Any:
    """The model as a `torch.nn.Module`, whose parameters share memory with the model's."""
    return framework_named("torch").load("host").TorchHost(wrap(model))


def as_keras(model: Any, **layer_options: Any) -> Any:
    """The model as a `keras.Layer`, on any backend. The options, such as `name`, are those of any layer."""
    return framework_named("keras").load("host").KerasHost(wrap(model), **layer_options)


def as_jax(model: Any) -> Any:
    """The model as a pure JAX function: `y = fn(fn.params, x)`. See `fn.train` and `fn.assign`."""
    return framework_named("jax").load("host").JaxHost(wrap(model))


def as_thinc(model: Any) -> Any:
    """The model as a `thinc.api.Model`."""
    return framework_named("thinc").load("host").ThincHost(wrap(model))
