"""The contract. Shims and combinators write `run`; everything that users and hosts call is built on it here."""

import copy
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Self

import numpy as np

from bridges.arrays import trees
from bridges.arrays.devices import parse_device
from bridges.arrays.dtypes import is_differentiable
from bridges.arrays.framework import Array
from bridges.arrays.registry import arrays_of
from bridges.errors import BridgesError
from bridges.models import ops
from bridges.models.arguments import pack, spread
from bridges.models.derivatives import Backward, Derivative, Vjp
from bridges.models.run import Run
from bridges.models.stages import stage_scope
from bridges.models.values import Place, Slot, Value, as_value, slot_of
from bridges.models.weights import Weight, bound, match
from bridges.text import format_table

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class Applied(NamedTuple):
    y: Any
    state: dict[str, Array] | None
    penalty: Array | None
    vjp: Vjp


class Model:
    """A differentiable function with parameters, in any framework or in several."""

    name = "model"
    freezes = False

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

    # Calling

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Inference. Outputs come in the framework and on the device of the first array argument."""
        run = Run(False, None)
        _, _, outputs, structure, home = self._run(run, args, kwargs, False)
        return _deliver(outputs, structure, home)

    def forward(self, /, *args: Any, **kwargs: Any) -> tuple[Any, Backward]:
        """A training pass: the outputs, and the function that takes their gradient."""
        y, penalty, vjp = self.record(Run(True, []), args, kwargs, True)
        return y, Backward(vjp, penalty)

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
        run = Run(training, [])
        run.replayable, run.is_pure = True, state is not None
        run.random = None if key is None else np.random.default_rng(key)
        weights = self.weights()
        run.wanted = None if wanted is None else {weights[name] for name in wanted}
        values = match(weights, params, None) if params else {}
        carried = (
            {} if state is None else match(weights, {**self.state(), **state}, "state is updated in place")
        )
        with bound(values), bound(carried):
            y, penalty, vjp = self.record(run, args, kwargs or {}, inputs, values)
            updated = None if state is None else self.state()
        vjp.names = weights if set(vjp.weights) <= set(weights.values()) else self.weights()  # built just now
        return Applied(y, updated, penalty and penalty.give(penalty.arrays, penalty.device), vjp)

    def record(
        self,
        run: Run,
        args: Args,
        kwargs: Kwargs,
        track: bool | Sequence[bool],
        params: Mapping[Weight, Array] | None = None,
    ) -> tuple[Any, Value | None, Vjp]:
        """Run on a tape. Returns the outputs, the penalty and their derivative."""
        assert run.tape is not None
        sources, inputs, outputs, structure, home = self._run(run, args, kwargs, track)
        penalty = ops.add(run.tape, run.penalties) if run.penalties else None
        results = [_result_slot(leaf) for leaf in outputs]
        used = (source for record in run.tape for source in record.sources if isinstance(source, Weight))
        weights = list(dict.fromkeys(used))
        derivative = Derivative(run.tape, sources + weights, [*results, slot_of(penalty)], params or {})
        return _deliver(outputs, structure, home), penalty, Vjp(derivative, inputs, structure, weights)

    def _run(
        self, run: Run, args: Args, kwargs: Kwargs, track: bool | Sequence[bool]
    ) -> tuple[list[Any], trees.Structure, list[Any], trees.Structure, Place | None]:
        packed = pack(args, kwargs)
        leaves, structure = trees.flatten(packed)
        values = [as_value(leaf) for leaf in leaves]
        home, slots = None, []
        for index, (leaf, value) in enumerate(zip(leaves, values)):
            if type(value) is Value:
                home = home or Place(value.arrays, value.device)
                if track is True or (track and track[index]):
                    value.track()
                if (mask := getattr(leaf, "_keras_mask", None)) is not None:
                    value.mask = as_value(mask)
                slots.append(value.slot)
            else:
                if home is None and (arrays := arrays_of(leaf)) and not arrays.is_holder:
                    home = Place(arrays, arrays.home("cpu"))
                slots.append(None)
        run.caller = home.arrays if home else None
        y = self.run(run, *spread(structure.unflatten(values), args, kwargs))
        return slots, structure, *trees.flatten(y), home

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

    def trainable_weights(self) -> set[Weight]:
        if self.freezes:
            return set()
        own = {weight for weight in self.own_weights().values() if weight.trainable}
        return own.union(*(stage.trainable_weights() for stage in self.stages().values()))

    def parameters(self) -> dict[str, Array]:
        """Every parameter, frozen or not, in its own framework and not copied."""
        return {name: weight.read() for name, weight in self.weights().items() if weight.is_parameter}

    def state(self) -> dict[str, Array]:
        """The buffers, such as running statistics."""
        weights = self.weights().items()
        return {
            name: weight.read() for name, weight in weights if not (weight.is_parameter or weight.is_seed)
        }

    def gradients(self) -> dict[str, Array]:
        """The gradients since the last step, of the parameters that have one."""
        weights = self.weights().items()
        return {name: weight.dense_gradient() for name, weight in weights if weight.gradient is not None}

    def zero_grad(self) -> None:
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
        with stage_scope(label, "forward", run.watcher):
            y = self.compute(run, label, args, kwargs)
        if run.shapes is not None:
            run.shapes[label] = y
        return y


def _count(model: Model, among: set[Weight] | None = None) -> int:
    weights = model.weights().values()
    return sum(math.prod(w.shape) for w in weights if w.is_parameter and (among is None or w in among))


def _result_slot(leaf: Any) -> Slot | None:
    if type(leaf) is not Value:
        return None
    if leaf.slot is not None:
        return leaf.slot
    return Slot(leaf) if is_differentiable(leaf.dtype) else None


def _deliver(outputs: list[Any], structure: trees.Structure, home: Place | None) -> Any:
    leaves: list[Any] = []
    try:
        for leaf in outputs:
            if type(leaf) is not Value:
                leaves.append(leaf)
                continue
            arrays, device = home or (leaf.arrays, leaf.device)
            array = leaf.give(arrays, device)
            if leaf.mask is not None and hasattr(array, "__dict__"):
                array._keras_mask = leaf.mask.give(arrays, device)
            leaves.append(array)
    except BridgesError as error:
        error.locate(trees.path(structure, len(leaves), "y"))
        raise
    return structure.unflatten(leaves)
