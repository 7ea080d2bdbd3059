"""Combinators in which a value fans out."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from bridges.arrays import trees
from bridges.arrays.sequences import Padded, Ragged
from bridges.autodiff import ops
from bridges.autodiff.values import Value
from bridges.errors import ArgumentError
from bridges.models.model import Args, Kwargs, Model
from bridges.models.passes import Pass
from bridges.pipelines.combinators import Combinator, Wrapper


def _fan_out(args: Args, kwargs: Kwargs) -> None:
    """Mark the arguments as shared, so that no branch writes to what the others read."""
    for leaf in trees.flatten((args, kwargs))[0]:
        if type(leaf) is Value:
            leaf.fresh = False


def _merge(label: str, outputs: list[Any], combine: Callable[[list[Value]], Value]) -> Any:
    """Combine the outputs leaf by leaf."""
    first = outputs[0]
    if all(type(output) is Value for output in outputs):
        try:
            merged = combine(outputs)
        except ArgumentError as error:
            error.locate(f"stage {label}")
            raise
        masks = (output.mask for output in outputs if output.mask)
        merged.mask = next((mask for mask in masks if mask.shape == merged.shape[: len(mask.shape)]), None)
        return merged
    if isinstance(first, Ragged | Padded) and all(type(output) is type(first) for output in outputs):
        return type(first)(_merge(label, [output.data for output in outputs], combine), first.lengths)
    if all(output is None for output in outputs):
        return None
    levels = [trees.children(output) for output in outputs]
    if any(level is None or level.keys() != levels[0].keys() for level in levels):  # type: ignore[union-attr]
        kinds = ["array" if type(output) is Value else type(output).__name__ for output in outputs]
        raise ArgumentError(
            f"stage {label} needs arrays in the same structure from every branch, but got {kinds}. "
            "Pick the part that you mean with bridges.select"
        )
    merged_parts = [_merge(label, [level[key] for level in levels], combine) for key in levels[0]]  # type: ignore[index, union-attr]
    return trees.rebuild(first, merged_parts)


def _add(run: Pass, values: list[Value]) -> Value:
    terms = values
    if run.batch is not None:  # The batch axes must meet, whatever the ranks.
        rank = max(len(value.shape) for value in values)
        shapes = [(run.batch, *[1] * (rank - len(value.shape)), *value.shape[1:]) for value in values]
        terms = [ops.reshape(run.tape, value, shape) for value, shape in zip(values, shapes)]
    total = ops.add(run.tape, terms)
    if run.observer is not None and len(values) > 1:
        run.observer.operation("add", values, [total])
    return total


def _concatenate(run: Pass, axis: int, values: list[Value]) -> Value:
    joined = ops.concatenate(run.tape, values, axis + (run.batch is not None and axis >= 0))
    if run.observer is not None and len(values) > 1:
        run.observer.operation("concatenate", values, [joined], axis=axis)
    return joined


class Parallel(Combinator):
    def run(self, run: Pass, args: Args, kwargs: Kwargs) -> Any:
        packed = args[0] if len(args) == 1 and isinstance(args[0], list | tuple | Mapping) else None
        given = (trees.children(packed) or {}) if packed is not None else dict(enumerate(args))
        inputs = {str(key): value for key, value in (given | kwargs).items()}
        if isinstance(packed, list | tuple) or (packed is None and not kwargs):
            inputs = dict(zip(self._stages, given.values())) if len(given) == len(self._stages) else {}
        if inputs.keys() != self._stages.keys():
            raise ArgumentError(
                f"stage {run.label(self.name)} needs one input for each of {list(self._stages)}, but got "
                f"{list(given | kwargs)}. To give all stages the same input, use bridges.fork"
            )
        _fan_out(args, kwargs)
        return self.collect([self.run_stage(key, run, (inputs[key],), {}) for key in self._stages])

    def collect(self, outputs: list[Any]) -> Any:
        return tuple(outputs) if "0" in self._stages else dict(zip(self._stages, outputs))


def parallel(*stages: Any, **named: Any) -> Combinator:
    """Give one input to each stage: several arguments, or one tuple or mapping of them.

    Returns a tuple of the outputs, or a dict if all stages are given as keywords.
    """
    return Parallel("parallel", stages, named)


class Fork(Parallel):
    def run(self, run: Pass, args: Args, kwargs: Kwargs) -> Any:
        return self.collect(self.branch(run, args, kwargs))

    def branch(self, run: Pass, args: Args, kwargs: Kwargs) -> list[Any]:
        _fan_out(args, kwargs)
        return [self.run_stage(key, run, args, kwargs) for key in self._stages]


def fork(*stages: Any, **named: Any) -> Combinator:
    """Give the same arguments to every stage, and return their outputs as `parallel` does."""
    return Fork("fork", stages, named)


class Add(Fork):
    def run(self, run: Pass, args: Args, kwargs: Kwargs) -> Any:
        outputs = self.branch(run, args, kwargs)
        return _merge(run.label(self.name), outputs, functools.partial(_add, run))


def add(*stages: Any, **named: Any) -> Combinator:
    """Give the same arguments to every stage, and return the sum of their outputs, which broadcast."""
    return Add("add", stages, named)


class Concatenate(Fork):
    axis = -1

    def run(self, run: Pass, args: Args, kwargs: Kwargs) -> Any:
        outputs = self.branch(run, args, kwargs)
        return _merge(run.label(self.name), outputs, functools.partial(_concatenate, run, self.axis))


def concatenate(*stages: Any, axis: int = -1, **named: Any) -> Combinator:
    """Give the same arguments to every stage, and join their outputs along an axis."""
    model = Concatenate("concatenate", stages, named)
    model.axis = axis
    return model


class Residual(Wrapper):
    name = "residual"

    def run(self, run: Pass, args: Args, kwargs: Kwargs) -> Any:
        if not args:
            raise ArgumentError(f"stage {run.label(self.name)} needs the input to add as its first argument")
        _fan_out(args, kwargs)
        outputs = [self.stage.run(run, args, kwargs), args[0]]
        return _merge(run.label(self.name), outputs, functools.partial(_add, run))


def residual(stage: Any) -> Model:
    """Add a stage's first argument to its output."""
    return Residual(stage)
