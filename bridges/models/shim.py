"""What all shims have in common: everything between a `Value` and a call inside one framework."""

import copy
import functools
from collections.abc import Callable, Collection, Mapping
from operator import attrgetter
from typing import Any, ClassVar, Self

import numpy as np

from bridges.arrays import trees
from bridges.arrays.devices import choose_device
from bridges.arrays.dtypes import FLOAT32, FLOAT64, is_differentiable
from bridges.arrays.framework import Array, Arrays
from bridges.arrays.memory import HostArray
from bridges.arrays.registry import arrays_of, frameworks_of
from bridges.autodiff.cotangents import NO_SPARSE_GRADIENT
from bridges.autodiff.tape import Record
from bridges.autodiff.values import Slot, Value, as_traced_value, as_value
from bridges.autodiff.weights import Weight
from bridges.errors import ArgumentError, BridgesError, UnsupportedOperationError
from bridges.models import generators, seeds, special
from bridges.models.arguments import barred_leaves, leaf_path, parse_no_grad
from bridges.models.calls import Call, CannotBatch, Result
from bridges.models.guest import Guest, Inputs, Mode, owner_of
from bridges.models.inplace import run_in_place
from bridges.models.locks import Change, ModelLock, lock_of
from bridges.models.masks import attach_masks, masks_of
from bridges.models.model import Args, Kwargs, Stage
from bridges.models.passes import Pass
from bridges.models.precision import LossScale, WidenedPullback, parse_precision, widen

_IS_TRAINABLE = attrgetter("trainable")


class _SortedWeights:
    """A guest's weights as the flat lists that a call needs. They are made again when the weights change."""

    def __init__(self, weights: Mapping[str, Weight], guest: Guest) -> None:
        self.weights, self.all = weights, list(weights.values())
        self.parameters = [weight for weight in self.all if weight.is_parameter]
        self.state = [weight for weight in self.all if not weight.is_parameter]
        self.seeds = [weight for weight in self.all if weight.is_seed]
        self.is_built = guest.is_built()
        self.may_regularize = type(guest).regularizers is not Guest.regularizers
        # The guest's device is looked up again only when its first weight or its pin has moved.
        self.first = next((weight for weight in self.all if not weight.is_seed), None)
        self.device: tuple[object, str | None] = None, None


class Shim(Stage):
    """A `Model` around one framework's model. A framework writes `guest_for` and `execute`.

    See `wrap` for the options.

    Attributes:
        isolates: Whether `execute` runs on a call's own values by itself. If not, it runs `in_place`.
        batches: Whether `execute` takes calls with a batch axis.
        global_generators: The framework's global random generators, if a guest can draw from them.
    """

    arrays: Arrays
    lock: ModelLock
    has_mixed_precision = True
    isolates = False
    global_generators: tuple[generators.Generator, ...] = ()

    def __init__(
        self,
        model: Any,
        *,
        training: bool | None = None,
        no_grad: str | int | Collection[str | int] = (),
        copy: bool | None = None,
        compile: bool | None = None,
        mixed_precision: Any = None,
        optimizer: Any = None,
        name: str | None = None,
        **options: Any,
    ) -> None:
        if options.keys() - self.guest_options:
            raise ArgumentError(f"wrap has no option {', '.join(options)} for this {self.arrays.name} model")
        self.guest = self.foreign_guest(model) or self.guest_for(model, **options)
        self.name = name or self.guest.name
        self.training, self.no_grad, self.trusting = training, parse_no_grad(no_grad), copy is False
        self.compile, self.optimizer = compile, optimizer
        self.precision = parse_precision(mixed_precision)
        if self.precision and not (self.has_mixed_precision and self.guest.has_mixed_precision):
            raise UnsupportedOperationError(f"{self.name} has no mixed precision. Leave the option out")
        self.loss_scale = LossScale() if self.precision == "float16" else None
        self.pinned_device: str | None = None
        self.on_built: Callable[[], None] | None = None  # finishes a `load` that came before the weights
        self._seed_epoch = seeds.epoch
        self._attach_guest()

    def _attach_guest(self) -> None:
        """Set up all that belongs to one guest, and that a copy must not share."""
        self.lock = lock_of(self.guest if self.guest.is_immutable else self.guest.owner)
        self._sorted: _SortedWeights | None = None
        self._draws: dict[tuple[bool, bool], generators.Draws] = {}
        self.forget_traces()

    # What a framework writes

    guest_options: ClassVar[Collection[str]] = ()

    def guest_for(self, model: Any) -> Guest:
        return Guest(model)

    def foreign_guest(self, model: Any) -> Guest | None:
        """The guest for a model of a library that only computes with this framework, as Keras does."""
        for framework in frameworks_of(type(owner_of(model))):
            if framework.has("guest") and (guest := framework.load("guest").guest_for(model, self.arrays)):
                return guest  # type: ignore[no-any-return]
        return None

    def execute(self, call: Call) -> Result | None:
        """Run the guest. None asks for the call again, because tracing it has created weights."""
        raise NotImplementedError

    def forget_traces(self) -> None:
        """Drop whatever was compiled for the guest."""

    def random_state(self) -> dict[str, HostArray]:
        """The state of the global generators that the guest draws from."""
        return {}

    def set_random_state(self, state: Mapping[str, HostArray]) -> None:
        pass

    def in_place(
        self, call: Call, work: Callable[[Call], Result | None], switch: Change | None = None
    ) -> Result | None:
        """Call `work` with the call's values, and the flags that `switch` sets, in the user's own model."""
        return run_in_place(self.lock, call, work, switch)

    def move_weights(self, device: str) -> None:
        for weight in self.own_weights().values():
            if weight.device != device:
                weight.bind(Value(weight.read(), self.arrays).to(self.arrays, device))
                if weight.gradient is not None:
                    weight.gradient = Value(weight.gradient, self.arrays).to(self.arrays, device)

    # The contract

    @property
    def model(self) -> Any:
        """The wrapped model, with its current weights."""
        return self.guest.current_model()

    def own_weights(self) -> Mapping[str, Weight]:
        if self.on_built is not None and self.guest.is_built():
            finish, self.on_built = self.on_built, None
            finish()
        weights = self.guest.weights()
        if self._seed_epoch != seeds.epoch:
            self._seed_epoch = seeds.epoch
            self.reseed(weights)
        return weights

    def reseed(self, weights: Mapping[str, Weight]) -> None:
        for weight, state in seeds.draw_states(weights.values(), seeds.source()).items():
            weight.write(state)

    def device(self, weights: Mapping[str, Weight]) -> str | None:
        for weight in weights.values():
            if not weight.is_seed:
                return weight.device
        return self.pinned_device

    def describe(self) -> tuple[str, str]:
        return self.arrays.name, self.device(self.own_weights()) or "of its input"

    def move(self, device: str) -> None:
        device = choose_device(self.arrays, device, "cpu")
        self.move_weights(device)
        self.pinned_device = device

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        """Pickle the call that makes this shim again, and then what it has gained since."""
        from bridges.models import pickling  # It is slow to import.

        self._refuse_while_loading("pickling")
        model, options = pickling.pack(self.guest, self.arrays.name, self.optimizer)
        options |= {
            "training": self.training,
            "no_grad": self.no_grad,
            "compile": self.compile,
            "name": self.name,
        }
        options |= {"copy": False if self.trusting else None, "mixed_precision": self.precision}
        state = self.loss_scale, self.pinned_device, pickling.generator_states(self.own_weights())
        return pickling.rebuild, (type(self), model, options), state

    def __setstate__(self, state: tuple[LossScale | None, str | None, Mapping[str, HostArray]]) -> None:
        self.loss_scale, self.pinned_device, generator_states = state
        weights = self.own_weights()
        for name in generator_states.keys() & weights.keys():
            weights[name].write(
                weights[name].fit(name, generator_states[name], "a generator's state is its own")
            )

    def _refuse_while_loading(self, action: str) -> None:
        self.own_weights()
        if self.on_built is not None:
            raise UnsupportedOperationError(
                f"call the model once before {action} it: its checkpoint is waiting"
            )

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        self._refuse_while_loading("copying")
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(self.__getstate__())
        twin.guest = self.guest.clone(memo)
        twin.optimizer, twin.loss_scale = copy.deepcopy((self.optimizer, self.loss_scale), memo)
        twin._attach_guest()
        return twin

    def compute(self, run: Pass, label: str, args: Args, kwargs: Kwargs) -> Any:
        guest, is_recorded = self.guest, run.tape is not None
        weights = self.own_weights() if self.on_built or self._seed_epoch != seeds.epoch else guest.weights()
        known = self._sorted
        if known is None or known.weights is not weights or not known.is_built:
            known = self._sorted = _SortedWeights(weights, guest)

        training = not run.frozen and (run.training if self.training is None else self.training)
        mode = Mode(training, self.precision, is_recorded or run.is_hosted, (), run.padded)
        values, structure = trees.flatten(Inputs(args, kwargs))
        mask = None
        for value in values:
            if type(value) is Value and value.mask is not None:
                mask = mask or value.mask
        if mask is not None and guest.takes_masks(mode):
            values, structure = trees.flatten(Inputs(args, kwargs, masks_of(values)))

        device = None
        if not run.traced or run.traced.mutable:
            placement = self.pinned_device, known.first and known.first.placement
            if placement != known.device[0]:
                known.device = placement, self.device(weights)
            device = known.device[1]
        if device is None:
            arrived = next((leaf.device for leaf in values if type(leaf) is Value), "cpu")
            device = arrived if run.traced else choose_device(self.arrays, run.device, arrived)
        writes = self.arrays.mutable and guest.writes_inputs()
        leaves = self._admit(run, values, structure, weights, device, writes)
        if not known.is_built:
            self.locked(functools.partial(self._build, structure.unflatten(leaves)))
            known = self._sorted = _SortedWeights(self.own_weights(), guest)

        own: dict[Weight, Array] = {}
        if run.values:
            given = list(filter(run.values.__contains__, known.all))
            own.update(zip(given, map(run.values.__getitem__, given)))
        barred = barred_leaves(self.no_grad, guest.arguments, values, structure) if self.no_grad else ()
        tracked, sources, wanted = [], [], []
        if is_recorded:
            for index, value in enumerate(values):
                if type(value) is Value and value.slot and index not in barred:
                    tracked.append(index)
                    sources.append(value.slot)
            is_wanted = _IS_TRAINABLE if run.wanted is None else run.wanted.__contains__
            wanted = list(filter(run.thawed.__contains__ if run.frozen else is_wanted, known.parameters))
        elif run.traced:
            for index in barred:
                leaves[index] = run.traced.stop_gradient(leaves[index])
            for weight in set(known.parameters if run.frozen else ()).difference(run.thawed):
                own[weight] = run.traced.stop_gradient(own[weight] if weight in own else weight.read())
        if (
            known.may_regularize
            and mode.penalized
            and not run.frozen
            and (regularizers := guest.regularizers())
        ):
            mode = mode._replace(regularizers=tuple(r for r in regularizers if r not in run.regularized))

        call = Call(
            *(leaves, structure, tracked, wanted, known.parameters, mode, device, writes, run.is_hosted),
            *(run.is_pure, own, run.batch, run.mapped and run.mapped.intersection(own), run.is_trial),
            *(run.traced is not None, run.frozen or self.training is not None),
        )
        seed = run.seeds and next(run.seeds)
        if self.isolates and not (guest.may_draw and (seed is not None or generators.are_borrowed)):
            result = self.execute(call)
        else:
            result = self._execute_with_generators(call, known.seeds, seed)
        if result is None:
            return self.compute(run, label, args, kwargs)
        if run.values:
            carried = list(filter(run.values.__contains__, known.state))
            run.values.update(zip(carried, map(own.__getitem__, carried)))
        run.regularized.update(mode.regularizers)

        outputs = self._publish(run, label, result, sources, wanted, leaves)
        if run.observer is not None:
            run.observer.guest(label, self, values, call, outputs)
        y, penalty, masks = result.structure.unflatten(outputs)
        if penalty is not None:
            run.penalties.append(penalty)
        if masks or (masks is None and mask is not None):
            attach_masks(trees.flatten(y)[0], masks, mask)
        return y

    def _build(self, inputs: Inputs) -> None:
        if self.guest.is_built():  # Another thread was first.
            return
        # Initial values that a checkpoint replaces must use up no random numbers.
        resumed = self.random_state() if self.on_built else {}
        self.guest.build(inputs)
        self.set_random_state(resumed)
        if self.pinned_device is not None:
            self.move_weights(self.pinned_device)

    def _admit(
        self,
        run: Pass,
        values: list[Any],
        structure: trees.Structure,
        weights: Mapping[str, Weight],
        device: str,
        writes: bool,
    ) -> list[Any]:
        """Return the input leaves as the guest's framework takes them."""
        leaves: list[Any] = []
        try:
            for leaf in values:
                if type(leaf) is Value:
                    dtype = FLOAT32 if leaf.dtype == FLOAT64 and self._narrows(weights) else None
                    # The caller's promise covers the caller's arrays, not what an earlier stage holds.
                    guards = not (self.trusting and leaf.borrowed)
                    keeps = guards and run.tape is not None
                    leaf = leaf.lend(run.traced or self.arrays, device, dtype, guards and writes, keeps)
                elif (arrays := arrays_of(leaf)) is not None:
                    leaf = (
                        leaf
                        if run.traced
                        else self._admit_special(run, leaf, arrays, weights, device, len(values) == 1)
                    )
                leaves.append(leaf)
        except BridgesError as error:
            error.locate(leaf_path(structure, len(leaves)))
            raise
        return leaves

    def _admit_special(
        self,
        run: Pass,
        leaf: object,
        arrays: Arrays,
        weights: Mapping[str, Weight],
        device: str,
        is_lone: bool,
    ) -> object:
        """Return an array that is no `Value`, such as a sparse one or text, as the guest's framework takes it."""
        if any(leaf is lost for lost in run.without_gradient):
            raise UnsupportedOperationError(NO_SPARSE_GRADIENT)
        is_guarded = not self.trusting and (run.tape is not None or self.guest.writes_inputs())
        why = "the stage may keep it or write to it" if is_guarded else None
        return special.admit(leaf, arrays, self.arrays, device, self._narrows(weights), why, is_lone)

    def _narrows(self, weights: Mapping[str, Weight]) -> bool:
        dtypes = {weight.dtype for weight in weights.values() if weight.is_parameter}
        return FLOAT64 not in dtypes if dtypes else self.guest.will_have_narrow_weights()

    def _execute_with_generators(self, call: Call, own: list[Weight], seed: int | None) -> Result | None:
        """Run the guest so that its random numbers follow the seed, or stay clear of calls that have one."""
        training, is_eager = call.mode.training, self.arrays.mutable
        work = functools.partial(self.execute, call)
        if not self.isolates:
            work = functools.partial(self.in_place, call, self.execute)
        if not is_eager:  # A compiled guest may call a hosted one on another thread.
            work = functools.partial(generators.lock.step_aside, work)
        if seed is None:
            return generators.lock.run("unkeyed", work) if training and is_eager else work()
        if own:
            call.values.update(seeds.draw_states(own, np.random.default_rng(seed)))
        draws = None if call.is_trial else self._draws.get((training, call.keyed))
        if draws is None:
            is_likely = is_eager and (training or call.is_trial or not call.keyed)
            draws = generators.Draws((*self.global_generators, *generators.OF_PYTHON), is_likely)
            if not call.is_trial:
                self._draws[training, call.keyed] = draws
        before = dict(call.values)

        def from_the_start() -> Result | None:
            call.values.update(before)
            return work()

        result = draws.run(seed, from_the_start, call.keyed and not call.is_trial)
        if call.batch is not None and draws.used:  # Each example needs numbers of its own.
            raise CannotBatch
        return result

    def _publish(
        self,
        run: Pass,
        label: str,
        result: Result,
        sources: list[Any],
        wanted: list[Weight],
        inputs: list[Any],
    ) -> list[Any]:
        """Put the call on the tape, and return its output leaves with arrays as `Value`s."""
        leaves, _, pullback, fresh = result
        for index, leaf in enumerate(leaves):
            if leaf is None:
                continue
            value = leaves[index] = as_traced_value(leaf, run.traced) if run.traced else as_value(leaf)
            if type(value) is Value and not run.traced:
                value.fresh = (
                    self.trusting or fresh or (value.array is leaf and value.arrays.is_exclusive(leaf))
                )
                value.borrowed = False
        if self.precision is not None:
            dtypes = widen(leaves, self.precision)
            pullback = pullback and WidenedPullback(pullback, dtypes, self.loss_scale)
        if pullback is not None and run.tape is not None:
            pullback.trusting = self.trusting
            slots: list[Slot | None] = []
            for leaf in leaves:
                if type(leaf) is Value and leaf.arrays is pullback.arrays and is_differentiable(leaf.dtype):
                    leaf.slot = Slot(leaf)
                elif leaf is not None and special.holds_floats(leaf):
                    is_passed_on = any(leaf is given for given in inputs)
                    if not is_passed_on and (result.pullback or pullback).reaches(len(slots)):
                        run.without_gradient.append(leaf)
                slots.append(leaf.slot if type(leaf) is Value else None)
            if run.stand_ins:
                run.tape.append(
                    Record([*sources, *map(run.stand_ins.get, wanted, wanted)], slots, pullback, label)
                )
            else:
                run.tape.append(Record(sources + wanted, slots, pullback, label, len(wanted)))
        return leaves
