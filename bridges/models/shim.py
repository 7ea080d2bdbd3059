"""What all shims have in common: everything between a `Value` and a call inside one framework."""

import copy
from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar, Self

import numpy as np

from bridges.arrays import trees
from bridges.arrays.devices import choose_device
from bridges.arrays.dtypes import FLOAT32, FLOAT64
from bridges.arrays.framework import Arrays
from bridges.arrays.memory import HostArray
from bridges.arrays.registry import arrays_of, frameworks_of, resolve
from bridges.autodiff.tape import Record
from bridges.autodiff.values import Value, as_value
from bridges.autodiff.weights import Weight, bound
from bridges.errors import ArgumentError, BridgesError, UnsupportedOperationError
from bridges.models import seeds
from bridges.models.arguments import barred_leaves, leaf_path, parse_no_grad
from bridges.models.calls import Call, Result
from bridges.models.guest import Guest, Inputs, Mode
from bridges.models.masks import attach_masks, first_mask, masks_of
from bridges.models.model import Args, Kwargs, Stage
from bridges.models.precision import LossScale, WidenedPullback, parse_precision, widen
from bridges.models.run import Run


class Shim(Stage):
    """A `Model` around one framework's model. A framework writes `guest_for` and `execute`.

    See `wrap` for the options.
    """

    arrays: Arrays
    has_mixed_precision = True
    eager_reason: str | None = None  # Why the last call was not compiled, in a framework that compiles.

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
        self.forget_traces()

    # What a framework writes

    guest_options: ClassVar[Collection[str]] = ()

    def guest_for(self, model: Any) -> Guest:
        return Guest(model)

    def foreign_guest(self, model: Any) -> Guest | None:
        """The guest for a model of a library that only computes with this framework, as Keras does."""
        owner = getattr(model, "__self__", model)
        for framework in frameworks_of(type(owner)):
            if framework.has("guest") and (guest := framework.load("guest").guest_for(model, self.arrays)):
                return guest  # type: ignore[no-any-return]
        return None

    def execute(self, call: Call) -> Result | None:
        """Run the guest. None asks for the call again, because tracing it has created weights."""
        raise NotImplementedError

    def forget_traces(self) -> None:
        """Drop whatever was compiled for the guest."""

    def adopt(self, leaf: Any, arrays: Arrays) -> Any:
        """An array that cannot cross. Only its own framework's model can take it."""
        if arrays is self.arrays and arrays.is_special(leaf):
            return leaf
        return Value(*resolve(leaf, arrays)).to(self.arrays, "cpu")

    def random_state(self) -> dict[str, HostArray]:
        """The state of the global generators that the guest draws from."""
        return {}

    def set_random_state(self, state: Mapping[str, HostArray]) -> None:
        pass

    def seed_generators(self, seed: int) -> None:
        self.arrays.seed(seed)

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

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise UnsupportedOperationError(
            "a wrapped model cannot be pickled. Use bridges.save, or model.copy()"
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        self.own_weights()
        if self.on_built is not None:
            raise UnsupportedOperationError(
                "call the model once before copying it: its checkpoint is waiting"
            )
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(vars(self))
        twin.guest = self.guest.clone(memo)
        twin.optimizer, twin.loss_scale = copy.deepcopy((self.optimizer, self.loss_scale), memo)
        twin.forget_traces()
        return twin

    def compute(self, run: Run, label: str, args: Args, kwargs: Kwargs) -> Any:
        mode = self._mode(run)
        values, structure = trees.flatten(Inputs(args, kwargs))
        mask = first_mask(values)
        if mask is not None and self.guest.takes_masks(mode):
            values, structure = trees.flatten(Inputs(args, kwargs, masks_of(values)))

        weights = self.own_weights()
        device = self._device_for(run, weights, values)
        writes = self.arrays.mutable and self.guest.writes_inputs()
        leaves = self._admit(values, structure, weights, device, writes, run.tape is not None)
        if not self.guest.is_built():
            self._build(structure.unflatten(leaves))
            weights = self.own_weights()

        tracked, wanted, parameters = [], [], []
        if run.tape is not None:
            barred = (
                barred_leaves(self.no_grad, self.guest.arguments, values, structure) if self.no_grad else ()
            )
            tracked = [
                i for i, leaf in enumerate(values) if type(leaf) is Value and leaf.slot and i not in barred
            ]
            parameters = [weight for weight in weights.values() if weight.is_parameter]
            if not run.frozen:
                wanted = [w for w in parameters if w.trainable and (run.wanted is None or w in run.wanted)]
                if regularizers := self.guest.regularizers():
                    mode = mode._replace(
                        regularizers=tuple(r for r in regularizers if r not in run.regularized)
                    )
        call = Call(
            leaves, structure, tracked, wanted, parameters, mode, device, writes, run.replayable, run.is_pure
        )
        result = (
            self.execute(call) if run.seeds is None else self._execute_seeded(call, weights, next(run.seeds))
        )
        if result is None:
            return self.compute(run, label, args, kwargs)
        run.regularized.update(mode.regularizers)
        sources = [values[index].slot for index in tracked] + wanted
        return self._publish(run, label, result, sources, mask)

    def _build(self, inputs: Inputs) -> None:
        resumed = self.random_state() if self.on_built else {}
        self.guest.build(inputs)
        self.set_random_state(resumed)  # initial values that a checkpoint replaces must use up no numbers
        if self.pinned_device is not None:
            self.move_weights(self.pinned_device)

    def _mode(self, run: Run) -> Mode:
        training = not run.frozen and (run.training if self.training is None else self.training)
        return Mode(training, self.precision, run.tape is not None, (), run.padded)

    def _device_for(self, run: Run, weights: Mapping[str, Weight], values: list[Any]) -> str:
        device = self.device(weights)
        if device is not None:
            return device
        arrived = next((leaf.device for leaf in values if type(leaf) is Value), "cpu")
        return choose_device(self.arrays, run.device, arrived)

    def _admit(
        self,
        values: list[Any],
        structure: trees.Structure,
        weights: Mapping[str, Weight],
        device: str,
        writes: bool,
        keeps: bool,
    ) -> list[Any]:
        leaves: list[Any] = []
        try:
            for leaf in values:
                if type(leaf) is Value:
                    dtype = FLOAT32 if leaf.dtype == FLOAT64 and self._narrows(weights) else None
                    # The caller's promise covers the caller's arrays, not what an earlier stage holds.
                    exempt = self.trusting and leaf.borrowed
                    leaf = leaf.lend(self.arrays, device, dtype, writes and not exempt, keeps and not exempt)
                elif (arrays := arrays_of(leaf)) is not None:
                    leaf = self.adopt(leaf, arrays)
                leaves.append(leaf)
        except BridgesError as error:
            error.locate(leaf_path(structure, len(leaves)))
            raise
        return leaves

    def _narrows(self, weights: Mapping[str, Weight]) -> bool:
        dtypes = {weight.dtype for weight in weights.values() if weight.is_parameter}
        return FLOAT64 not in dtypes if dtypes else self.guest.will_have_narrow_weights()

    def _execute_seeded(self, call: Call, weights: Mapping[str, Weight], seed: int) -> Result | None:
        generators = [weight for weight in weights.values() if weight.is_seed]
        before = self.random_state()
        try:
            if before:
                self.seed_generators(seed)
            if not generators:
                return self.execute(call)
            with bound(seeds.draw_states(generators, np.random.default_rng(seed))):
                return self.execute(call)
        finally:
            self.set_random_state(before)

    def _publish(self, run: Run, label: str, result: Result, sources: list[Any], mask: Value | None) -> Any:
        leaves, structure, pullback, fresh = result
        for index, leaf in enumerate(leaves):
            value = leaves[index] = None if leaf is None else as_value(leaf)
            if type(value) is Value:
                value.fresh = (
                    self.trusting or fresh or (value.array is leaf and value.arrays.is_exclusive(leaf))
                )
                value.borrowed = False
        if self.precision is not None:
            dtypes = widen(leaves, self.precision)
            pullback = pullback and WidenedPullback(pullback, dtypes, self.loss_scale)
        if pullback is not None and run.tape is not None:
            pullback.trusting = self.trusting
            slots = []
            for leaf in leaves:
                if type(leaf) is Value and leaf.arrays is pullback.arrays:
                    leaf.track()
                slots.append(leaf.slot if type(leaf) is Value else None)
            run.tape.append(Record(sources, slots, pullback, label))

        y, penalty, masks = structure.unflatten(leaves)
        if penalty is not None:
            run.penalties.append(penalty)
        if masks or (masks is None and mask is not None):
            attach_masks(trees.flatten(y)[0], masks, mask)
        return y
