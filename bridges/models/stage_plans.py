"""One shim's part of a plan: everything between a pass's `Value`s and a call inside one framework."""

import functools
from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from bridges.arrays import trees
from bridges.arrays.devices import choose_device
from bridges.arrays.dtypes import FLOAT32, FLOAT64, DType, is_differentiable
from bridges.arrays.framework import Array, Arrays
from bridges.arrays.registry import arrays_of
from bridges.autodiff.cotangents import NO_SPARSE_GRADIENT
from bridges.autodiff.tape import Record
from bridges.autodiff.values import Slot, Value, as_traced_value, as_value
from bridges.autodiff.weights import Weight
from bridges.errors import BridgesError, UnsupportedOperationError
from bridges.models import special
from bridges.models.arguments import barred_leaves, leaf_path
from bridges.models.calls import Call, Result
from bridges.models.guest import Guest, Inputs, Mode
from bridges.models.isolation import generators
from bridges.models.masks import attach_masks, masks_of
from bridges.models.passes import Pass
from bridges.models.plans import Args, Kwargs
from bridges.models.precision import WidenedPullback, widen

if TYPE_CHECKING:
    from bridges.models.shim import Shim

AGAIN = object()  # The guest has gained weights, so the call needs a new stage plan.
_IS_TRAINABLE = attrgetter("trainable")
_ONE_INPUT = trees.flatten(Inputs((None,), {}))[1]
_INT32, _INT64 = np.dtype("int32"), np.dtype("int64")


class StagePlan:
    """A guest's weights as the flat lists that a call needs. A shim makes a new one when its weights change.

    It does not hold its shim, so that dropping a model frees it at once.
    """

    def __init__(self, guest: Guest, weights: Mapping[str, Weight]) -> None:
        self.guest, self.weights, self.is_built = guest, weights, guest.is_built()
        self.all = list(weights.values())
        self.parameters = [weight for weight in self.all if weight.is_parameter]
        self.state = [weight for weight in self.all if not weight.is_parameter]
        self.seeds = [weight for weight in self.all if weight.is_seed]
        self._may_regularize = type(guest).regularizers is not Guest.regularizers
        # The guest's device is looked up again only when its first weight or its pin has moved.
        self._first = next((weight for weight in self.all if not weight.is_seed), None)
        self._placed: tuple[object, str | None] = None, None

    def __call__(self, shim: "Shim", run: Pass, label: str, args: Args, kwargs: Kwargs) -> Any:
        """Admit the inputs, let the shim execute the call, and publish its outputs."""
        guest, is_recorded = self.guest, run.tape is not None
        training = not run.frozen and (run.training if shim.training is None else shim.training)
        precision = shim.precision
        if run.precision and not precision and shim.has_mixed_precision and guest.has_mixed_precision:
            precision = run.precision
        mode = Mode(training, precision, is_recorded or run.is_hosted, (), run.padded)
        if run.modes and shim in run.modes and not run.frozen and shim.training is None:
            mode = mode._replace(**run.modes[shim]._asdict())
        if self._may_regularize and mode.penalized and not run.frozen and (counted := guest.regularizers()):
            mode = mode._replace(regularizers=tuple(r for r in counted if r not in run.regularized))

        if not kwargs and len(args) == 1 and type(args[0]) is Value:
            values, structure = [args[0]], _ONE_INPUT
        else:
            values, structure = trees.flatten(Inputs(args, kwargs))
        mask = arrival = None
        for value in values:
            if type(value) is Value:
                mask, arrival = mask or value.mask, arrival or value.device
        if mask is not None and guest.takes_masks(mode):
            values, structure = trees.flatten(Inputs(args, kwargs, masks_of(values)))
        is_placed_by_host = run.traced is not None and not run.traced.mutable
        if not is_placed_by_host:  # Such a host may have taken the weights' own arrays away.
            placement = shim.pinned_device, self._first and self._first.placement
            if placement != self._placed[0]:
                self._placed = placement, shim.device(self.weights)
        if is_placed_by_host or (run.traced and self._placed[1] is None):
            device = arrival or "cpu"
        else:
            device = self._placed[1] or choose_device(shim.arrays, run.device, arrival or "cpu")
        writes = shim.arrays.mutable and guest.writes_inputs()
        leaves = self._admit(shim, run, values, structure, device, writes)
        builds = not self.is_built
        if builds and not self._can_build_in_call(shim, run):
            shim.build(structure.unflatten(leaves))
            return AGAIN

        given: dict[Weight, Array] = {}
        if run.values:
            mine = list(filter(run.values.__contains__, self.all))
            given.update(zip(mine, map(run.values.__getitem__, mine)))
        barred = barred_leaves(shim.no_grad, guest.arguments, values, structure) if shim.no_grad else set()
        tracked, wanted, parameters, add_new_weights = [], [], self.parameters, None
        if is_recorded:
            for index, value in enumerate(values):
                if type(value) is Value and value.slot and index not in barred:
                    tracked.append(index)
            is_wanted = _IS_TRAINABLE if run.wanted is None else run.wanted.__contains__
            is_wanted = run.thawed.__contains__ if run.frozen else is_wanted
            wanted = list(filter(is_wanted, parameters))
            if builds or guest.may_gain_weights:
                parameters = list(parameters)
                add_new_weights = functools.partial(self._add_new_weights, parameters, wanted, is_wanted)
        elif run.traced and (barred or run.frozen):
            self._stop_gradients(run, leaves, barred, given)
        call = Call(
            *(leaves, structure, tracked, wanted, parameters, mode, device, writes, run.is_hosted),
            *(run.is_pure, given, run.batch, run.mapped and run.mapped.intersection(given), run.is_trial),
            *(run.traced is not None, run.frozen or run.pins_mode or shim.training is not None),
            run.is_borrowed and not (is_recorded or shim.trusting or run.traced),
            builds,
            add_new_weights,
            run.needs_values,
        )

        seed = None if run.seeds is None else next(run.seeds)
        if guest.may_draw and (seed is not None or generators.are_borrowed):
            result = shim.randomness.call(shim.isolated, call, seed, self.seeds)
        else:
            result = shim.execute(call) if shim.isolates and not builds else shim.isolated(call)
        if result is None:
            return AGAIN
        if run.values:
            carried = list(filter(run.values.__contains__, self.state))
            run.values.update(zip(carried, map(given.__getitem__, carried)))
        run.regularized.update(mode.regularizers)

        outputs = _publish(shim, run, label, call, result, values)
        if run.observer is not None:
            run.observer.guest(label, shim, values, call, outputs)
        y, penalty, masks = result.structure.unflatten(outputs)
        if penalty is not None:
            run.penalties.append(penalty)
        if masks or (masks is None and mask is not None):
            attach_masks(trees.flatten(y)[0], masks, mask)
        return y

    def _admit(
        self,
        shim: "Shim",
        run: Pass,
        values: list[Any],
        structure: trees.Structure,
        device: str,
        writes: bool,
    ) -> list[Any]:
        """Return the input leaves as the guest's framework takes them."""
        leaves: list[Any] = []
        try:
            for leaf in values:
                if type(leaf) is Value:
                    dtype: DType | None = FLOAT32 if leaf.dtype == FLOAT64 and self._narrows() else None
                    if run.widens and shim.arrays.has_wide_integers and leaf.dtype == _INT32:
                        dtype = _INT64
                    # The caller's promise covers the caller's arrays, not what an earlier stage holds.
                    guards = not (shim.trusting and leaf.borrowed)
                    keeps = guards and run.tape is not None
                    leaf = leaf.lend(run.traced or shim.arrays, device, dtype, guards and writes, keeps)
                elif not run.traced and (arrays := arrays_of(leaf)) is not None:
                    leaf = self._admit_special(shim, run, leaf, arrays, device, len(values) == 1)
                leaves.append(leaf)
        except BridgesError as error:
            error.locate(leaf_path(structure, len(leaves)))
            raise
        return leaves

    def _admit_special(
        self, shim: "Shim", run: Pass, leaf: object, arrays: Arrays, device: str, is_lone: bool
    ) -> object:
        """Do the same for an array that is no `Value`, such as a sparse one or text."""
        if any(leaf is lost for lost in run.without_gradient):
            raise UnsupportedOperationError(NO_SPARSE_GRADIENT)
        is_guarded = not shim.trusting and (run.tape is not None or self.guest.writes_inputs())
        why = "the stage may keep it or write to it" if is_guarded else None
        return special.admit(leaf, arrays, shim.arrays, device, self._narrows(), why, is_lone)

    def _can_build_in_call(self, shim: "Shim", run: Pass) -> bool:
        """Tell whether nothing needs the weights before the guest runs. A call of its own would count twice."""
        if run.traced is not None and (run.frozen or not run.traced.mutable):
            return False
        has_needs = shim.on_built or run.is_pure or run.is_trial or run.batch is not None
        return self.guest.builds_by_calling and not has_needs

    def _add_new_weights(
        self, parameters: list[Weight], wanted: list[Weight], is_wanted: Callable[[Weight], bool]
    ) -> bool:
        weights = self.guest.weights()
        if weights is self.weights or sum(w.is_parameter for w in weights.values()) <= len(parameters):
            return False
        known = set(parameters)
        new = [weight for weight in weights.values() if weight.is_parameter and weight not in known]
        parameters += new
        wanted += filter(is_wanted, new)
        return True

    def _narrows(self) -> bool:
        """Whether float64 inputs become float32."""
        dtypes = set(map(attrgetter("dtype"), self.parameters))
        return FLOAT64 not in dtypes if dtypes else self.guest.will_have_narrow_weights()

    def _stop_gradients(
        self, run: Pass, leaves: list[Any], barred: set[int], given: dict[Weight, Array]
    ) -> None:
        """Inside a host's own autograd there is no tape to leave `no_grad` and `frozen` arrays off."""
        assert run.traced is not None
        for index in barred:
            leaves[index] = run.traced.stop_gradient(leaves[index])
        for weight in set(self.parameters if run.frozen else ()).difference(run.thawed):
            given[weight] = run.traced.stop_gradient(given[weight] if weight in given else weight.read())


def _publish(shim: "Shim", run: Pass, label: str, call: Call, result: Result, inputs: list[Any]) -> list[Any]:
    """Put a call on the tape, and return its output leaves with arrays as `Value`s."""
    leaves, _, pullback, fresh = result
    for index, leaf in enumerate(leaves):
        if run.traced:
            leaves[index] = as_traced_value(leaf, run.traced)
        elif leaf is not None and type(value := as_value(leaf)) is Value:
            value.fresh = shim.trusting or fresh or (value.array is leaf and value.arrays.is_exclusive(leaf))
            leaves[index], value.borrowed = value, False
    if call.mode.precision is not None:
        dtypes = widen(leaves, call.mode.precision)
        pullback = pullback and WidenedPullback(pullback, dtypes, shim.loss_scale)
    if pullback is None or run.tape is None:
        return leaves

    pullback.trusting = shim.trusting
    slots: list[Slot | None] = []
    for leaf in leaves:
        if type(leaf) is Value and leaf.arrays is pullback.arrays and is_differentiable(leaf.dtype):
            leaf.slot = Slot(leaf)
        elif leaf is not None and special.holds_floats(leaf):
            is_passed_on = any(leaf is given for given in call.leaves)
            if not is_passed_on and (result.pullback or pullback).reaches(len(slots)):
                run.without_gradient.append(leaf)
        slots.append(leaf.slot if type(leaf) is Value else None)
    sources: list[object] = []
    for index in call.tracked:
        sources.append(inputs[index].slot)
    if run.stand_ins:
        sources += [run.stand_ins.get(weight, weight) for weight in call.weights]
        run.tape.append(Record(sources, slots, pullback, label))
    else:
        run.tape.append(Record([*sources, *call.weights], slots, pullback, label, len(call.weights)))
    return leaves
