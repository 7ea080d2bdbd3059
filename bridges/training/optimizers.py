"""Optimizers with torch's arguments, defaults and formulas, for models in any mix of frameworks."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sized
from itertools import compress, repeat
from operator import attrgetter, is_not
from typing import Any, NamedTuple

from bridges.arrays.framework import Array, Arrays
from bridges.arrays.memory import HostArray
from bridges.autodiff.weights import Weight
from bridges.errors import ArgumentError
from bridges.interrupts import uninterrupted
from bridges.models.isolation.locks import with_locks
from bridges.models.model import Model
from bridges.models.shim import Shim
from bridges.models.tracing.traces import remembered
from bridges.models.wrap import wrap_to_update
from bridges.training.entries import Entry, shims_of
from bridges.training.groups import Groups, LearningRate, Options, check_number, check_rate
from bridges.training.history import History
from bridges.training.natives import constraint_finder, parameters_of
from bridges.training.rules import AdamRule, SGDRule
from bridges.training.updater import State, Update, Updater, updater_class

_gradient, _trainable = attrgetter("gradient"), attrgetter("trainable")


class Batch(NamedTuple):
    """Parameters with one framework, device, dtype, step count and set of options, which one call updates.

    Attributes:
        update: None if they belong to a stage with an optimizer of its own.
        constrained: Returns those of them that have a Keras constraint now.
    """

    updater: Updater
    weights: list[Weight]
    states: list[State]
    update: Update | None
    lr_pattern: str | None
    constrained: Callable[[], Iterable[Weight]]


class Optimizer:
    """Steps every parameter that has a gradient. Stages with an optimizer of their own use that one.

    Args:
        lr: A number, or a function of the step, counted from 0.
        groups: Other options for the parameters whose names match a pattern, as in
            `{"encoder.*": {"lr": 1e-5}, "*.bias": {"weight_decay": 0}}`. Where patterns overlap, the
            later one wins, option by option.
        max_grad_norm: Scales all gradients so that their norm, over all frameworks, is at most this.
        average_decay: Keeps a moving average of the parameters, for `averages`.

    Attributes:
        steps: The steps taken. One that was skipped for an overflow does not count.
        grad_norm: The norm before clipping at the last step, if there was need to measure it.
    """

    def __init__(
        self,
        model: object,
        groups: Groups,
        lr: LearningRate,
        max_grad_norm: float | None,
        average_decay: float | None,
    ) -> None:
        if isinstance(model, dict | Iterator):
            raise ArgumentError("an optimizer takes the model itself, not its parameters")
        if max_grad_norm is not None:
            check_number("max_grad_norm", max_grad_norm, below=None)
        if average_decay is not None:
            check_number("average_decay", average_decay, below=1)
        self.model, self.groups, self.lr = wrap_to_update(model), groups, check_rate(lr)
        self.max_grad_norm, self.average_decay = max_grad_norm, average_decay
        self.steps = 0
        self.grad_norm: float | None = None
        self._updaters: dict[Hashable, Updater] = {}  # They hold traces, which a later plan may need again.
        self._batches: list[Batch] = []
        self._planned_for: object = None
        stages = list({id(stage): stage for _, stage in self.model.walk()}.values())
        self._shims = [stage for stage in stages if isinstance(stage, Shim)]
        self._owners = [stage for stage in stages if type(stage).own_weights is not Model.own_weights]
        self._locks = [stage.lock for stage in stages if stage.lock]
        self._may_overflow = any(shim.loss_scale for shim in self._shims)
        self.history = History(groups, self._shims)
        self._find_parameters()

    def step(self) -> bool:
        """Apply the gradients, then clear them. Returns False if a float16 overflow made it skip the step."""
        return with_locks(self._locks, self._step)

    def zero_grad(self) -> None:
        """Drop the gradients without applying them."""
        self.model.zero_grad()

    @property
    def averages(self) -> dict[str, Array]:
        """The moving average of each parameter, for `model.use_params`. It has 32 bits at least."""
        if self.average_decay is None:
            raise ArgumentError("this optimizer keeps no averages. Create it with average_decay=0.999")
        weights = self.model.weights().items()
        return {
            name: self.history.averages.get(weight, weight.read())
            for name, weight in weights
            if weight.is_parameter
        }

    def __getstate__(self) -> dict[str, Any]:
        """Name the state after the parameters, since their handles belong to this process."""

        def collect() -> dict[str, HostArray]:
            entries = self.history.entries(self.model.weights(), shims_of(self.model))
            return {name: entry.read().copy() for name, entry in entries.items()}

        arguments = self.model, self.groups, self.lr, self.max_grad_norm, self.average_decay
        return {"arguments": arguments, "steps": self.steps, "arrays": self.model.locked(collect)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Optimizer.__init__(self, *state["arguments"])
        self.steps = state["steps"]
        entries = {name: Entry.of_array(array) for name, array in state["arrays"].items()}
        built = {prefix: shim for prefix, shim in shims_of(self.model).items() if shim.guest.is_built()}
        for change in self.history.plan_load(entries, self.model.weights(), built):
            change()

    # Planning. A warm step finds that the last plan still holds, with no Python call for each parameter.

    def _find_parameters(self) -> None:
        own = [stage.own_weights() for stage in self._owners]
        names = {weight: name for name, weight in self.model.weights().items() if weight.is_parameter}
        taken = {weight for shim in self.history.natives for weight in shim.own_weights().values()}
        unbuilt = [
            p for p, stage in self.model.walk() if isinstance(stage, Shim) and not stage.guest.is_built()
        ]
        self.groups.check_matches([name for weight, name in names.items() if weight not in taken], unbuilt)
        self._own, self._names, self._taken, self._has_unbuilt = own, names, taken, bool(unbuilt)
        by_framework: defaultdict[Arrays, list[Weight]] = defaultdict(list)
        for weight in names:
            by_framework[weight.arrays].append(weight)
        self._by_updater = [(updater_class(arrays), weights) for arrays, weights in by_framework.items()]

    def _plan(self, weights: list[Weight]) -> None:
        seen: dict[Weight, Weight] = {}
        for weight in weights:
            if (other := seen.setdefault(weight.original, weight)) is not weight:
                raise ArgumentError(
                    f"{self._names[other]!r} and {self._names[weight]!r} are one parameter, which a step would "
                    "update twice. Use its model either directly or through one host, in both places"
                )
        members: defaultdict[Hashable, list[Weight]] = defaultdict(list)
        for weight in weights:
            name, place = self._names[weight], (weight.arrays, weight.device, weight.dtype)
            if weight in self._taken:
                members[place].append(weight)
            else:
                step = self.history.state_of(weight, name).step
                members[place, step, self.groups.settings_of(name)].append(weight)
            self.history.move_average(weight)
        self._batches = list(map(self._batch, members.values()))
        self._planned_for = self._layout(weights)

    def _layout(self, weights: list[Weight]) -> object:
        """Return all that the batches depend on."""
        return weights, self.history.revision, [batch.updater.placement() for batch in self._batches]

    def _batch(self, weights: list[Weight]) -> Batch:
        arrays = weights[0].arrays
        updater = remembered(self._updaters, (arrays, *weights), lambda: updater_class(arrays)(weights))
        if weights[0] in self._taken:
            return Batch(updater, weights, [], None, None, tuple)
        rule, lr_pattern = self.groups.settings_of(self._names[weights[0]])
        states = [self.history.states[weight] for weight in weights]
        return Batch(
            updater, weights, states, updater.prepare(rule, states), lr_pattern, constraint_finder(weights)
        )

    def _step(self) -> bool:
        rates: dict[str | None, LearningRate] = {None: self.lr, **self.groups.rates}
        for pattern, lr in rates.items():
            if callable(lr):
                rates[pattern] = check_number(f"lr({self.steps})", float(lr(self.steps)))
        if self._has_unbuilt or [stage.own_weights() for stage in self._owners] != self._own:
            self._find_parameters()
        ready = list(compress(self._names, map(is_not, map(_gradient, self._names), repeat(None))))
        ready = list(filter(_trainable, ready))
        if self._layout(ready) != self._planned_for:
            uninterrupted(self._plan, ready)
        return uninterrupted(self._apply, rates)

    # Stepping

    def _apply(self, rates: Mapping[str | None, Any]) -> bool:
        measures = self.max_grad_norm is not None or self._may_overflow
        # A stage's own optimizer takes sparse gradients as they are, unless their norm is needed.
        gradients = [batch.updater.gradients() if batch.update or measures else [] for batch in self._batches]
        applies = not measures or self._clip(gradients)
        if applies:
            if self.history.natives:  # They go first, since they are the ones that may raise.
                self._step_natives(gradients)
            for batch, arrays in zip(self._batches, gradients):
                if batch.update is not None:
                    step = batch.states[0].step + 1
                    for state in batch.states:
                        state.step = step
                    batch.update(arrays, rates[batch.lr_pattern], step)
                    for weight in batch.constrained():
                        weight.constrain()
                if self.average_decay is not None:
                    self._average(batch, 1 - self.average_decay)
            self.steps += 1
        for updater, weights in self._by_updater:
            updater.set_gradients(weights, repeat(None))
        return applies

    def _clip(self, gradients: list[list[Array]]) -> bool:
        """Scale `gradients` down in place. Return False if they have overflowed."""
        updaters = [batch.updater for batch in self._batches]
        norm = self.grad_norm = math.hypot(*[each.norm(arrays) for each, arrays in zip(updaters, gradients)])
        if self._may_overflow and not math.isfinite(norm):
            return False
        if self.max_grad_norm is not None and (factor := self.max_grad_norm / (norm + 1e-6)) < 1:
            gradients[:] = [each.scaled(arrays, factor) for each, arrays in zip(updaters, gradients)]
        return True

    def _step_natives(self, gradients: list[list[Array]]) -> None:
        for batch, arrays in zip(self._batches, gradients):
            if batch.update is None and self.max_grad_norm is not None:
                batch.updater.set_gradients(batch.weights, arrays)
        stepped = set()
        for shim, native in self.history.natives.items():
            if id(shim.optimizer) not in stepped or not native.knows_its_parameters:
                stepped.add(id(shim.optimizer))
                native.step(parameters_of(shim))

    def _average(self, batch: Batch, share: float) -> None:
        values = batch.updater.values()
        before = list(map(self.history.averages.get, batch.weights))
        # The first average is the value itself.
        before = [batch.updater.widened(value) if old is None else old for old, value in zip(before, values)]
        self.history.averages |= zip(batch.weights, batch.updater.averaged(before, values, share))


def _sgd_rule(
    momentum: float, dampening: float, weight_decay: float, nesterov: bool, maximize: bool
) -> SGDRule:
    if nesterov and (not momentum or dampening):
        raise ArgumentError("nesterov needs a momentum above 0 and no dampening")
    momentum, dampening = check_number("momentum", momentum), check_number("dampening", dampening)
    return SGDRule(momentum, dampening, check_number("weight_decay", weight_decay), nesterov, maximize)


def _adam_rule(
    decouples: bool,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
    amsgrad: bool,
    maximize: bool,
) -> AdamRule:
    if not isinstance(betas, Sized) or len(betas) != 2:
        raise ArgumentError(f"betas must be two numbers, not {betas!r}")
    decay = check_number("weight_decay", weight_decay)
    coupled, decoupled = (0.0, decay) if decouples else (decay, 0.0)
    betas = check_number("betas[0]", betas[0], below=1), check_number("betas[1]", betas[1], below=1)
    return AdamRule(betas, check_number("eps", eps), coupled, decoupled, amsgrad, maximize)


class SGD(Optimizer):
    """`torch.optim.SGD` for any model. See `Optimizer` for the further arguments."""

    def __init__(
        self,
        model: object,
        lr: LearningRate = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        groups: Mapping[str, Options] | None = None,
        max_grad_norm: float | None = None,
        average_decay: float | None = None,
    ) -> None:
        defaults = {"momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        defaults |= {"nesterov": nesterov, "maximize": maximize}
        super().__init__(model, Groups(_sgd_rule, defaults, groups), lr, max_grad_norm, average_decay)


class Adam(Optimizer):
    """`torch.optim.Adam` for any model. See `Optimizer` for the further arguments."""

    decouples_decay, default_decay = False, 0.0

    def __init__(
        self,
        model: object,
        lr: LearningRate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float | None = None,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        groups: Mapping[str, Options] | None = None,
        max_grad_norm: float | None = None,
        average_decay: float | None = None,
    ) -> None:
        decay = self.default_decay if weight_decay is None else weight_decay
        defaults = {
            "betas": betas,
            "eps": eps,
            "weight_decay": decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
        }
        make_rule = functools.partial(_adam_rule, self.decouples_decay)
        super().__init__(model, Groups(make_rule, defaults, groups), lr, max_grad_norm, average_decay)


class AdamW(Adam):
    """`torch.optim.AdamW` for any model: `Adam` with a decoupled weight decay, 0.01 by default."""

    decouples_decay, default_decay = True, 0.01
