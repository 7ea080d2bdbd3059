"""What all shims have in common: the options of `wrap`, and the life of one guest."""

import copy
from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar, Self

from bridges.arrays.devices import choose_device
from bridges.arrays.framework import Arrays
from bridges.arrays.memory import HostArray
from bridges.arrays.registry import frameworks_of
from bridges.autodiff.values import Value
from bridges.autodiff.weights import Weight
from bridges.errors import ArgumentError, UnsupportedOperationError
from bridges.models import seeds
from bridges.models.arguments import parse_no_grad
from bridges.models.calls import Call, Result
from bridges.models.guest import Guest, Inputs, owner_of
from bridges.models.isolation import generators
from bridges.models.isolation.inplace import run_in_place
from bridges.models.isolation.locks import Change, ModelLock, lock_of
from bridges.models.model import Args, Kwargs, Stage
from bridges.models.passes import Pass
from bridges.models.precision import LossScale, parse_precision
from bridges.models.stage_plans import AGAIN, StagePlan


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
        # This finishes a `load` that came before the guest had weights.
        self.on_built: Callable[[], None] | None = None
        self._seed_epoch = seeds.epoch
        self._attach_guest()

    def _attach_guest(self) -> None:
        """Set up all that belongs to one guest, and that a copy must not share."""
        self.lock = lock_of(self.guest if self.guest.is_immutable else self.guest.owner)
        self._stage_plan: StagePlan | None = None
        self.randomness = generators.Randomness(self.global_generators, self.arrays.mutable)
        self.forget_traces()

    # What a framework writes

    guest_options: ClassVar[Collection[str]] = ()

    def guest_for(self, model: Any) -> Guest:
        return Guest(model)

    def foreign_guest(self, model: Any) -> Guest | None:
        """Return the guest for a model of a library that only computes with this framework, as Keras does."""
        for framework in frameworks_of(type(owner_of(model))):
            if framework.has("guest") and (guest := framework.load("guest").guest_for(model, self.arrays)):
                return guest  # type: ignore[no-any-return]
        return None

    def execute(self, call: Call) -> Result | None:
        """Run the guest. None asks for the call again, because tracing it has created weights."""
        raise NotImplementedError

    def forget_traces(self) -> None:
        """Drop whatever was compiled for the guest."""

    def is_repeatable(self) -> bool:
        """Whether the same arrays and key are known to give the same outputs."""
        return not (self.arrays.mutable or self.compile is False or self.eager_reason)

    def random_state(self) -> dict[str, HostArray]:
        """Return the state of the global generators that the guest draws from."""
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

    def last_weights(self) -> Mapping[str, Weight]:
        plan = self._stage_plan
        return plan.weights if plan is not None and self.is_repeatable() else self.own_weights()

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
        y = AGAIN
        while y is AGAIN:
            if run.just_found:
                weights = run.just_found.pop()
            elif self.on_built is None and self._seed_epoch == seeds.epoch:
                weights = self.guest.weights()
            else:
                weights = self.own_weights()
            plan = self._stage_plan
            if plan is None or plan.weights is not weights or not plan.is_built:
                plan = self._stage_plan = StagePlan(self.guest, weights)
            y = plan(self, run, label, args, kwargs)
        return y

    def isolated(self, call: Call) -> Result | None:
        """Execute a call so that its values show in no other."""
        if call.builds:  # Two threads must not both create the weights.
            result = self.locked(lambda: self.execute(call))
            self.guest.was_built = True
            return result
        return self.execute(call) if self.isolates else self.in_place(call, self.execute)

    def build(self, inputs: Inputs) -> None:
        """Create the weights that depend on the inputs, unless another thread has just done so."""

        def create() -> None:
            if self.guest.is_built():
                return
            # Initial values that a checkpoint replaces must use up no random numbers.
            resumed = self.random_state() if self.on_built else {}
            self.guest.build(inputs)
            self.set_random_state(resumed)
            if self.pinned_device is not None:
                self.move_weights(self.pinned_device)

        self.locked(create)
