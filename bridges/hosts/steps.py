"""A model as functions of flat lists of arrays, which is the form that every host's autograd takes.

The gradient, the tangent and the batch of a `Step` are steps again, so a host that can call one has them all.
"""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress, repeat
from operator import is_not
from typing import Any, NamedTuple

from bridges.arrays import trees
from bridges.arrays.convert import to_numpy
from bridges.arrays.framework import Array
from bridges.arrays.registry import arrays_of
from bridges.autodiff import ops
from bridges.autodiff.derivatives import Derivative
from bridges.autodiff.tape import Flags
from bridges.autodiff.values import Masked, Value, as_value
from bridges.autodiff.weights import Weight
from bridges.hosts.constants import check_unchanged
from bridges.models.model import Model
from bridges.models.plans import Key, Layout, Signature

_ONE_ARGUMENT = trees.flatten(((None,), {}))[1]


class Batch(NamedTuple):
    """Under `vmap`, the `mapped` arrays of a step have an extra leading axis, and so have all its results."""

    size: int
    mapped: Flags


class Evaluated(NamedTuple):
    """What a step gives. `delivery.hand_over` turns the results into the host's arrays.

    Attributes:
        results: Each is None, a `Value`, or the bare array of a weight's gradient or new state.
        derivative: That of the results by the step's arrays, if any was wanted.
        is_fresh: Whether nothing else holds the memory of the bare arrays.
    """

    results: list[Any]
    derivative: Derivative | None = None
    is_fresh: bool = False


class Step:
    """A pure function from a list of arrays to a list of arrays. None stands for no array, or for zeros."""

    model: Model
    training: bool

    def evaluate(self, arrays: Sequence[Any], wanted: Flags, batch: Batch | None = None) -> Evaluated:
        """Compute the results, each where its stage left it, and their derivative by the `wanted` arrays."""
        raise NotImplementedError

    def evaluate_into(
        self, arrays: Sequence[Any], targets: Mapping[int, Array], batch: Batch | None = None
    ) -> Evaluated:
        """Compute only the results. Some of them may be written into `targets`, by index, and then are those."""
        return self.evaluate(arrays, (False,) * len(arrays), batch)

    def needs_axis(self, mapped: Flags) -> Flags:
        """Say which arrays must have the batch axis, if the `mapped` ones have it."""
        raise NotImplementedError


class Arguments(NamedTuple):
    """The arguments of a call without their arrays, which are the leaves at `positions`."""

    structure: trees.Structure
    constants: list[Any]
    positions: list[int]


def split_call(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Arguments, list[Array]]:
    """Take the arrays out of a call. An array that has a mask can be given as `Masked`."""
    if not kwargs and len(args) == 1 and type(args[0]) in trees.leaf_types and arrays_of(args[0]):
        return Arguments(_ONE_ARGUMENT, [None], [0]), [args[0]]
    leaves, structure = trees.flatten((tuple(args), dict(kwargs)))
    positions = [index for index, leaf in enumerate(leaves) if arrays_of(leaf)]
    arrays = [leaves[position] for position in positions]
    for position in positions:
        leaves[position] = None
    return Arguments(structure, leaves, positions), arrays


@dataclass(eq=False)
class Forward(Step):
    """One call of a model's plan. It takes the input arrays, the `params`, the `state`, and a key.

    The key is an array or a tuple of integers, or None for the frameworks' own generators.

    It gives the output leaves (None for those that are no arrays), the penalty or None, and the new state.
    An array for a parameter may be None, which means the model's own, and can still be differentiated by.

    Attributes:
        state: None runs on the model's own state, and updates it.
        thaws: Whether a wanted parameter that is used only inside `frozen` gets its gradient.
        has_masks: Whether inputs may be `Masked`. An output that has a mask then comes as `Masked` too.
        widens: Whether int32 inputs may stand for int64 ones, which the host lacks.
        regularized: The regularisers that the host has counted already.
        settings: Attributes of an enclosing `Pass` that hold for this one too, such as `frozen`.
        layout: That of the plan, if the host has just checked that it holds.
        outputs: The structure of the last outputs, and their leaves that are no arrays.
        is_inferred: Whether `outputs` was fixed beforehand, and must hold for every call.
    """

    model: Model
    arguments: Arguments
    params: Sequence[str]
    state: Sequence[str] | None
    training: bool
    thaws: bool = False
    has_masks: bool = False
    widens: bool = False
    regularized: Collection[Hashable] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)
    layout: Layout | None = field(default=None, repr=False)
    outputs: Any = None
    is_inferred: bool = False
    is_trial: bool = field(default=False, repr=False)

    def __post_init__(self) -> None:
        state = None if self.state is None else tuple(self.state)
        self.plan = self.model.plan(Signature(self.training, True, True, tuple(self.params), state))

    def needs_axis(self, mapped: Flags) -> Flags:
        count = len(self.arguments.positions)
        return (True,) * count + mapped[count:]

    def evaluate(self, arrays: Sequence[Any], wanted: Flags, batch: Batch | None = None) -> Evaluated:
        structure, constants, positions = self.arguments
        first, last = len(positions), len(positions) + len(self.params)
        leaves = list(constants)
        sources: list[Hashable | None] = []
        for position, array, is_wanted in zip(positions, arrays, wanted):
            value = leaves[position] = as_value(array)
            if is_wanted and type(value) is Value:
                value.track()
            sources.append(value.slot if is_wanted and type(value) is Value else None)
        args, kwargs = structure.unflatten(leaves)
        if self.has_masks:
            args, kwargs = with_masks_attached((args, kwargs))

        layout = self.layout or self.plan.layout
        chosen = set(compress(layout.params.weights, wanted[first:]))
        settings: dict[str, Any] = {
            **self.settings,
            "wanted": chosen,
            "regularized": set(self.regularized),
            "is_trial": self.is_trial,
            "widens": self.widens,
            "layout": layout,
        }
        if self.layout is None:
            settings["just_found"] = layout.just_found()
        if not (records := any(wanted)):  # Without a tape, no stage needs its own copy of an input.
            settings["tape"] = None
        if self.thaws and settings.get("frozen"):
            settings["thawed"] = chosen
        elif self.thaws and layout.only_frozen:
            settings["thawed"] = chosen & layout.only_frozen
        key = _as_key(arrays[-1], batch is not None and batch.mapped[-1])
        if batch is not None:
            weights = layout.params.weights + layout.state.weights
            settings |= {"batch": batch.size, "mapped": frozenset(compress(weights, batch.mapped[first:]))}
        params = arrays[first:last] if any(map(is_not, arrays[first:last], repeat(None))) else ()
        done = self.plan(params, arrays[last:-1], key, args, kwargs, False, **settings)

        outputs, structure = done.outputs, done.structure
        slots = done.derivative.results if records else [None] * (len(outputs) + 1)
        if self.has_masks and any(type(leaf) is Value and leaf.mask for leaf in outputs):
            pairs = [Masked(y, y.mask) if type(y) is Value and y.mask else y for y in outputs]
            marked = [Masked(slot, None) if type(y) is Masked else slot for y, slot in zip(pairs, slots)]
            slots = [*trees.flatten(marked)[0], slots[-1]]
            outputs, structure = trees.flatten(structure.unflatten(pairs))
        others = [None if type(leaf) is Value else leaf for leaf in outputs]
        if self.is_inferred:
            check_unchanged(self.outputs, others)
        else:
            self.outputs = structure, others
        results = [leaf if type(leaf) is Value else None for leaf in outputs]
        results += [done.penalty, *map(done.values.__getitem__, layout.state.weights)]
        if batch is not None:
            results[len(outputs) + 1 :] = map(
                _with_axis, results[len(outputs) + 1 :], layout.state.weights, repeat(batch.size)
            )
        if not records:
            return Evaluated(results)
        sources += [done.stand_ins.get(weight, weight) for weight in layout.params.weights]
        derivative = Derivative(done.derivative.tape, sources, slots)
        return Evaluated(results, derivative.padded(len(arrays) - last, len(layout.state.weights)))

    def rebuild(self, results: Sequence[Any]) -> tuple[Any, Any, dict[str, Any]]:
        """Return the outputs in their structure, the penalty and the state, from the host's own results."""
        structure, constants = self.outputs
        y = structure.unflatten([other if x is None else x for x, other in zip(results, constants)])
        return y, results[len(constants)], dict(zip(self.state or (), results[len(constants) + 1 :]))


def _as_key(array: Array | Value | Key, is_mapped: bool) -> Key | list[Key]:
    if array is None or type(array) is tuple:
        return array
    numbers = to_numpy(array.array if type(array) is Value else array)
    return [tuple(row.ravel().tolist()) for row in numbers] if is_mapped else tuple(numbers.ravel().tolist())


def _with_axis(array: Array, weight: Weight, size: int) -> Any:
    """State that a batched call did not touch has no batch axis yet."""
    if len(array.shape) > len(weight.shape):
        return array
    return ops.broadcast(None, Value(array, weight.arrays), (size, *weight.shape))


def with_masks_attached(tree: Any) -> Any:
    """Replace each `Masked` pair of values by the one value, which then carries its mask."""
    return trees.map_nodes(Masked, _attach_mask, tree)


def _attach_mask(pair: Masked) -> Any:
    pair.array.mask = pair.mask
    return pair.array
