"""The shapes of a step's results, which a compiled host must know before it has any values."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bridges.arrays import trees
from bridges.arrays.dtypes import FLOAT32, DType, parse_dtype
from bridges.autodiff.values import Value
from bridges.errors import ArgumentError, BridgesError, UnsupportedOperationError
from bridges.hosts.constants import fixed
from bridges.hosts.steps import Evaluated, Forward
from bridges.models.tracing.traces import common_shape

# The pairs of sizes at which an open axis is tried, until the model accepts one. The batch axis gets 2 and 3.
OPEN_SIZES = ((64, 192), (32, 48), (4, 8), (512, 1536), (16384, 49152))
MAX_TRIAL_ENTRIES = 2**26


class Spec(NamedTuple):
    """The shape and dtype of an array. None is an open axis."""

    shape: tuple[int | None, ...]
    dtype: DType


def infer(step: Forward, inputs: Sequence[Spec], output_shapes: Any = None) -> list[Spec | None]:
    """Find the shapes of the step's results, and fix the structure of its outputs.

    Each stage is evaluated abstractly where its framework can do that, and else on ones. The model stays
    as it was. `output_shapes` is the user's declaration, which replaces all that.
    """
    specs = _tried(step, inputs) if output_shapes is None else _declared(step, inputs, output_shapes)
    step.is_inferred = True
    return specs


def _tried(step: Forward, inputs: Sequence[Spec]) -> list[Spec | None]:
    has_open_axes = any(None in spec.shape[1:] for spec in inputs)
    first_error = None
    for sizes in OPEN_SIZES if has_open_axes else OPEN_SIZES[:1]:
        shapes = [[_closed(spec.shape, batch, size) for spec in inputs] for batch, size in zip((2, 3), sizes)]
        if first_error and sum(map(math.prod, shapes[1])) > MAX_TRIAL_ENTRIES:
            continue
        try:
            trials = [
                _trial(step, inputs, each) for each in (shapes[:1] if shapes[0] == shapes[1] else shapes)
            ]
        except BridgesError:
            raise
        except Exception as error:  # The model's own error, in any framework. Another size may suit it.
            first_error = first_error or error
        else:
            return [
                a and b and Spec(common_shape(a.shape, b.shape), a.dtype)
                for a, b in zip(trials[0], trials[-1])
            ]
    raise UnsupportedOperationError(
        f"the shapes of {step.model.name}'s outputs could not be found: on arrays of ones, in the shapes "
        f"{[spec.shape for spec in inputs]}, it raised {type(first_error).__name__}: {first_error}. If those "
        "shapes are right, declare those of the outputs with output_shapes="
    ) from first_error


def _closed(shape: Sequence[int | None], batch: int, size: int) -> tuple[int, ...]:
    return tuple((size if axis else batch) if n is None else n for axis, n in enumerate(shape))


def _trial(step: Forward, inputs: Sequence[Spec], shapes: Sequence[tuple[int, ...]]) -> list[Spec | None]:
    trial = dataclasses.replace(step, params=(), state=(), is_inferred=False, is_trial=True)
    ones = [
        np.full(shape, "a" if spec.dtype.kind in "OSUT" else 1, spec.dtype)
        for shape, spec in zip(shapes, inputs)
    ]
    results = trial.evaluate([*ones, np.zeros(2, "int32")], (False,) * (len(ones) + 1)).results
    structure, others = trial.outputs
    step.outputs = structure, [fixed(leaf, step.arguments.constants) for leaf in others]
    return [*(value and Spec(value.shape, value.dtype) for value in results), *_state_specs(step)]


def _state_specs(step: Forward) -> list[Spec]:
    return [Spec(weight.shape, weight.dtype) for weight in step.plan.layout.state.weights]


def _declared(step: Forward, inputs: Sequence[Spec], output_shapes: Any) -> list[Spec | None]:
    if callable(output_shapes):
        structure, leaves, positions = step.arguments
        given = dict(zip(positions, inputs))
        args, kwargs = structure.unflatten(
            [given[i].shape if i in given else leaf for i, leaf in enumerate(leaves)]
        )
        output_shapes = output_shapes(*args, **kwargs)
    dtypes = [weight.dtype for weight in step.plan.layout.weights.values() if weight.is_parameter]
    dtype = next(
        (dtype for dtype in (*dtypes, *(spec.dtype for spec in inputs)) if dtype.kind in "fV"), FLOAT32
    )
    batch = inputs[0].shape[0] if inputs and inputs[0].shape else None
    specs: list[Spec | None] = []

    def read(node: Any) -> Any:
        shape = getattr(node, "shape", node)
        if node is not shape or (
            isinstance(node, tuple | list) and all(n is None or type(n) is int for n in node)
        ):
            shape = tuple(batch if axis == 0 and n is None else n for axis, n in enumerate(shape))
            specs.append(Spec(shape, parse_dtype(getattr(node, "dtype", dtype))))
            return None
        if (below := trees.children(node)) is None:
            raise ArgumentError(
                "output_shapes takes shapes, or objects with a shape and a dtype, in the structure of the "
                f"outputs, or a function from the inputs' shapes to those. It cannot read {node!r}"
            )
        return trees.rebuild(node, list(map(read, below.values())))

    others, outputs = trees.flatten(read(output_shapes))
    step.outputs = outputs, others
    # Nothing says whether the model has a penalty, so there is room for one. Hosts give zero for None.
    return [*specs, Spec((), dtype), *_state_specs(step)]


def check_shapes(evaluated: Evaluated, shapes: Sequence[Sequence[int | None] | None]) -> None:
    """Raise if an output does not have the shape that a compiled host has made room for."""
    for index, (result, expected) in enumerate(zip(evaluated.results, shapes)):
        if type(result) is not Value or expected is None or (found := result.shape) == expected:
            continue
        if len(found) != len(expected) or any(n not in (None, m) for n, m in zip(expected, found)):
            raise UnsupportedOperationError(
                f"output {index} of the model has shape {found}, but a compiled host expected {tuple(expected)}. "
                "A shape that depends on the values works only in eager calls: pad the output to a fixed "
                "size, or correct output_shapes="
            )
