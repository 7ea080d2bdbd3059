"""The contract. Shims and combinators write `run`; everything that users and hosts call is built on it here."""

import copy
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Self, TypeVar

from bridges.arrays.devices import parse_device
from bridges.arrays.framework import Array
from bridges.autodiff.derivatives import Backward, Vjp
from bridges.autodiff.stages import as_stage
from bridges.autodiff.weights import Weight, bound, match
from bridges.models.arguments import pack, spread
from bridges.models.locks import ModelLock, with_locks
from bridges.models.passes import Pass
from bridges.models.run import Run
from bridges.text import format_table

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
_Result = TypeVar("_Result")


class Applied(NamedTuple):
    y: Any
    state: dict[str, Array] | None
    penalty: Array | None
    vjp: Vjp


class Model:
    """A differentiable function with parameters, in any framework or in several."""

    name = "model"
    freezes = False
    lock: ModelLock | None = None

    def run(self, run: Run, args: Args, kwargs: Kwargs) -> Any:
        """Compute the outputs. Arrays come and go as `Value`s, each in the framework that made it."""
        raise NotImplementedError

    def stages(self) -> Mapping[str, "Model"]:
        """The models directly inside this one. The name "" adds nothing to the names of their weights."""
        return {}

    def own_weights(self) -> Mapping[str, Weight]:
        return {}

    def describe(self) -> tuple[str, str]:
        """The framework and the device, for `summary`."""
        return "", ""

    def move(self, device: str) -> None:
        for stage in self.stages().values():
            stage.move(device)

    def locked(self, work: Callable[[], _Result]) -> _Result:
        """Call `work` while no other thread writes to this model's weights, or has swapped them for a call."""
        return with_locks((stage.lock for _, stage in self.walk() if stage.lock), work)

    # Calling

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Inference. Outputs come in the framework and on the device of the first array argument."""
        return self.perform(Run(False, None), args, kwargs, False).deliver()

    def forward(self, /, *args: Any, **kwargs: Any) -> tuple[Any, Backward]:
        """A training pass: the outputs, and the function that takes their gradient."""
        done = self.perform(Run(True, []), args, kwargs, True)
        vjp = done.vjp()
        return done.deliver(), Backward(vjp, done.penalty)

    def apply(
        self,
        args: Args,
        kwargs: Kwargs | None = None,
        *,
        params: Mapping[str, Array] | None = None,
        state: Mapping[str, Array] | None = None,
        key: int | None = None,
        training: bool = True,
        wanted: Collection[str] | None = None,
        inputs: bool | Sequence[bool] = True,
    ) -> Applied:
        """The pure form of `forward`, on which the hosts are built. It stores no gradient.

        Args:
            params: Values to run on in place of the model's own parameters.
            state: The same for `state()`. If given, the model's own is left alone and the new state is
                returned; if not, the model's own is updated.
            key: Decides all randomness. By default the frameworks' own generators do.
            wanted: The parameters to differentiate by. By default, all that are trainable.
            inputs: Whether to differentiate by the inputs, or one flag for each of their leaves.
        """
        weights = self.weights()
        chosen = None if wanted is None else {weights[name] for name in wanted}
        run = Run.for_host(training, key, chosen, state is not None)
        done, updated = self.perform_on(weights, params or {}, state, run, args, kwargs or {}, inputs)
        vjp, penalty = done.vjp(), done.penalty
        vjp.names = weights if set(vjp.weights) <= set(weights.values()) else self.weights()  # built just now
        return Applied(done.deliver(), updated, penalty and penalty.give(penalty.arrays, penalty.device), vjp)

    def perform(self, run: Run, args: Args, kwargs: Kwargs, track: bool | Sequence[bool]) -> Pass:
        """One pass on the caller's arrays. `track` says which leaves may get a gradient."""
        done = Pass(pack(args, kwargs), track)
        run.caller = done.home and done.home.arrays
        done.finish(run, self.run(run, *spread(done.inputs, args, kwargs)))
        return done

    def perform_on(
        self,
        weights: Mapping[str, Weight],
        params: Mapping[str, Array],
        state: Mapping[str, Array] | None,
        run: Run,
        args: Args,
        kwargs: Kwargs,
        track: bool | Sequence[bool],
    ) -> tuple[Pass, dict[str, Array] | None]:
        """The same on other values of the model's `weights`, as in `apply`. It also returns the new state."""
        if not params and state is None:
            return self.perform(run, args, kwargs, track), None
        values, carried = match(weights, params, None), {}
        if state is not None:
            carried = match(weights, {**_state(weights), **state}, "state is updated in place")
        with bound(values | carried):
            done = self.perform(run, args, kwargs, track)
            done.params = values
            return done, None if state is None else _state(weights)

    # Weights

    def walk(self, prefix: str = "") -> Iterator[tuple[str, "Model"]]:
        """This model and all inside it, each with the prefix of its weights' names."""
        yield prefix, self
        for name, stage in self.stages().items():
            yield from stage.walk(f"{prefix}{name}." if name else prefix)

    def weights(self) -> dict[str, Weight]:
        """Parameters and state. A weight that is used twice has the first of its names."""
        names: dict[Weight, str] = {}
        for prefix, stage in self.walk():
            for name, weight in stage.own_weights().items():
                if weight not in names:
                    names[weight] = prefix + name
        return {name: weight for weight, name in names.items()}

    def unfrozen_weights(self) -> set[Weight]:
        """Those that are used outside any `frozen`."""
        if self.freezes:
            return set()
        return set(self.own_weights().values()).union(*(s.unfrozen_weights() for s in self.stages().values()))

    def trainable_weights(self) -> set[Weight]:
        return {weight for weight in self.unfrozen_weights() if weight.trainable}

    def parameters(self) -> dict[str, Array]:
        """Every parameter, frozen or not, in its own framework and not copied."""
        return {name: weight.read() for name, weight in self.weights().items() if weight.is_parameter}

    def state(self) -> dict[str, Array]:
        """The buffers, such as running statistics."""
        return _state(self.weights())

    def gradients(self) -> dict[str, Array]:
        """The gradients since the last step, of the parameters that have one."""
        weights = self.weights().items()
        return {name: weight.dense_gradient() for name, weight in weights if weight.gradient is not None}

    def zero_grad(self) -> None:
        """Drop the gradients."""
        for weight in self.weights().values():
            weight.gradient = None

    def use_params(self, params: Mapping[str, Array]) -> AbstractContextManager[None]:
        """Run on these parameter values, which may be in any framework, inside a `with` block."""
        return bound(match(self.weights(), params, "the model may write to its parameters"))

    def to(self, device: Any) -> Self:
        """Move every stage to a device, apart from those that `with_device` has pinned."""
        self.move(parse_device(device))
        return self

    def copy(self) -> Self:
        """An independent model with the same weights and no gradients."""
        duplicate = copy.deepcopy(self)
        duplicate.zero_grad()
        return duplicate

    # Seeing inside

    def summary(self) -> str:
        """A table of the stages, with each one's framework, device and number of parameters."""
        trainable = self.trainable_weights()
        rows = [
            (prefix[:-1], stage.name, *stage.describe(), _count(stage), _count(stage, trainable))
            for prefix, stage in self.walk()
        ]
        return format_table(("stage", "model", "framework", "device", "parameters", "trainable"), rows)

    def __repr__(self) -> str:
        if stages := self.stages():
            return f"{self.name}({', '.join(map(repr, stages.values()))})"
        details = ", ".join(filter(None, (*self.describe(), f"{_count(self):,} parameters")))
        return f"<{self.name}: {details}>"


class Stage(Model):
    """A model that computes by itself, and goes by its name in errors and profiles."""

    def compute(self, run: Run, label: str, args: Args, kwargs: Kwargs) -> Any:
        raise NotImplementedError

    def run(self, run: Run, args: Args, kwargs: Kwargs) -> Any:
        label = run.label(self.name)
        y = as_stage(label, "forward", run.watcher, self.compute, run, label, args, kwargs)
        if run.shapes is not None:
            run.shapes[label] = y
        return y


def _count(model: Model, among: set[Weight] | None = None) -> int:
    weights = model.weights().values()
    return sum(math.prod(w.shape) for w in weights if w.is_parameter and (among is None or w in among))


def _state(weights: Mapping[str, Weight]) -> dict[str, Array]:
    return {
        name: weight.read() for name, weight in weights.items() if not (weight.is_parameter or weight.is_seed)
    }
