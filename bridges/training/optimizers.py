"""Optimizers with torch's arguments, defaults and formulas, for models in any mix of frameworks."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from numbers import Real
from typing import Any

from bridges.arrays.framework import Array, Arrays
from bridges.autodiff.values import Value
from bridges.autodiff.weights import Weight
from bridges.errors import ArgumentError, UnsupportedOperationError
from bridges.models.shim import Shim
from bridges.models.wrap import wrap_to_update
from bridges.training.rules import AdamRule, Rule, SGDRule
from bridges.training.updater import NativeOptimizer, State, Updater, adopt_optimizer, updater_class

LearningRate = float | Callable[[int], float]


class Optimizer:
    """Steps every parameter that has a gradient. Stages with an optimizer of their own use that one.

    Args:
        lr: A number, or a function of the step, counted from 0.
        max_grad_norm: Scales all gradients so that their norm, over all frameworks, is at most this.
        average_decay: Keeps a moving average of the parameters, for `averages`.

    Attributes:
        steps: The steps taken. One that was skipped for an overflow does not count.
        grad_norm: The norm before clipping at the last step, if there was need to measure it.
    """

    def __init__(
        self,
        model: Any,
        rule: Rule,
        lr: LearningRate,
        max_grad_norm: float | None,
        average_decay: float | None,
    ) -> None:
        if isinstance(model, dict | Iterator):
            raise ArgumentError("an optimizer takes the model itself, not its parameters")
        if not callable(lr):
            _check("lr", lr)
        if max_grad_norm is not None:
            _check("max_grad_norm", max_grad_norm, below=None)
        if average_decay is not None:
            _check("average_decay", average_decay, below=1)
        self.model, self.rule, self.lr = wrap_to_update(model), rule, lr
        self.max_grad_norm, self.average_decay = max_grad_norm, average_decay
        self.steps = 0
        self.grad_norm: float | None = None
        self.states: dict[Weight, State] = {}
        self.averaged: dict[Weight, Array] = {}
        self._updaters: dict[Arrays, Updater] = {}
        self._groups: list[tuple[Updater, list[Weight], list[State]]] = []
        self._layout: object = None  # what the groups are right for
        self._stages = list({id(stage): stage for _, stage in self.model.walk()}.values())
        shims = [stage for stage in self._stages if isinstance(stage, Shim)]
        self._may_overflow = any(shim.loss_scale for shim in shims)
        self.natives: dict[Shim, NativeOptimizer] = {
            shim: adopt_optimizer(shim.optimizer) for shim in shims if shim.optimizer is not None
        }
        self._weights()  # the stages then hold the handles, in which gradients are kept

    def step(self) -> bool:
        """Apply the gradients, then clear them. Returns False if a float16 overflow made it skip the step."""
        lr = self.lr(self.steps) if callable(self.lr) else self.lr
        if callable(self.lr):
            lr = _check(f"lr({self.steps})", float(lr))
        weights = self._weights()
        ready = [weight for weight in weights if weight.gradient is not None and weight.trainable]
        applied = self._clip(ready)
        if applied:
            self._update(ready, lr)
            if self.average_decay is not None:
                self._average(ready, self.average_decay)
            self.steps += 1
        for weight in weights:
            weight.gradient = None
        return applied

    def zero_grad(self) -> None:
        """Drop the gradients without applying them."""
        self.model.zero_grad()

    @property
    def averages(self) -> dict[str, Array]:
        """The moving average of each parameter, for `model.use_params`."""
        if self.average_decay is None:
            raise ArgumentError("this optimizer keeps no averages. Create it with average_decay=0.999")
        weights = self.model.weights().items()
        return {
            name: self.averaged.get(weight, weight.read()) for name, weight in weights if weight.is_parameter
        }

    def forget(self, weight: Weight) -> None:
        """Drop the weight's state and average."""
        self.states.pop(weight, None)
        self.averaged.pop(weight, None)
        self._layout = None

    def state_of(self, weight: Weight) -> State:
        """The weight's state, created or moved to where the weight now is."""
        place = (weight.arrays, weight.device, weight.dtype)
        old = self.states.get(weight)
        if old is not None and old.place == place:
            return old
        updater = self._updater(weight.arrays)
        if place[2].kind == "c" and isinstance(self.rule, AdamRule) and not updater.has_complex_adam:
            raise UnsupportedOperationError(
                "Adam takes complex parameters only in torch. Use SGD for this model"
            )
        state = self.states[weight] = State(
            place, {name: updater.new_slot(weight) for name in self.rule.slots}
        )
        if old is not None:
            state.step = old.step
            for name, slot in old.slots.items():
                state.slots[name].write(Value(slot.read(), slot.arrays).to(*place))
        return state

    def _weights(self) -> list[Weight]:
        found = {weight: None for stage in self._stages for weight in stage.own_weights().values()}
        return [weight for weight in found if weight.is_parameter]

    def _updater(self, arrays: Arrays) -> Updater:
        if arrays not in self._updaters:
            self._updaters[arrays] = updater_class(arrays)(arrays)
        return self._updaters[arrays]

    def _clip(self, weights: list[Weight]) -> bool:
        if self.max_grad_norm is None and not self._may_overflow:
            return True
        groups = self._by_place(weights)
        norms = (updater.norm([weight.dense_gradient() for weight in group]) for updater, group in groups)
        norm = self.grad_norm = math.hypot(*norms)
        if self._may_overflow and not math.isfinite(norm):
            return False
        if self.max_grad_norm is not None and (factor := self.max_grad_norm / (norm + 1e-6)) < 1:
            for updater, group in groups:
                scaled = updater.scaled([weight.gradient for weight in group], factor)
                for weight, gradient in zip(group, scaled):
                    weight.gradient = gradient
        return True

    def _by_place(self, weights: list[Weight]) -> list[tuple[Updater, list[Weight]]]:
        groups: defaultdict[tuple[Any, ...], list[Weight]] = defaultdict(list)
        for weight in weights:
            groups[weight.arrays, weight.placement].append(weight)
        return [(self._updater(arrays), group) for (arrays, _), group in groups.items()]

    def _group(self, weights: list[Weight]) -> list[tuple[Updater, list[Weight], list[State]]]:
        """The weights that one call can update. They stay together for as long as the same ones are stepped."""
        groups: defaultdict[tuple[Any, ...], list[Weight]] = defaultdict(list)
        for weight in weights:
            state = self.state_of(weight)
            groups[state.place, state.step].append(weight)
        return [
            (self._updater(group[0].arrays), group, [self.states[weight] for weight in group])
            for group in groups.values()
        ]

    def _update(self, weights: list[Weight], lr: float) -> None:
        if self.natives:
            taken = {weight for shim in self.natives for weight in shim.own_weights().values()}
            weights = [weight for weight in weights if weight not in taken]
        layout = weights, [weight.placement for weight in weights]
        if layout != self._layout:
            self._groups, self._layout = self._group(weights), layout
        for updater, group, states in self._groups:
            for state in states:
                state.step += 1
            updater.update(self.rule, group, [weight.dense_gradient() for weight in group], states, lr)
        for weight in weights:
            if weight.switch is not None:
                weight.constrain()
        stepped = set()
        for shim, native in self.natives.items():
            if id(shim.optimizer) not in stepped or not native.knows_its_parameters:
                stepped.add(id(shim.optimizer))
                native.step(parameters_of(shim))

    def _average(self, weights: list[Weight], decay: float) -> None:
        for updater, group in self._by_place([weight for weight in weights if weight in self.averaged]):
            place = group[0].arrays, group[0].device, group[0].dtype
            before = [Value(self.averaged[weight], weight.arrays).to(*place) for weight in group]
            self.averaged |= zip(
                group, updater.averaged(before, [weight.read() for weight in group], 1 - decay)
            )
        self.averaged |= {weight: weight.read() * 1 for weight in weights if weight not in self.averaged}


def parameters_of(shim: Shim) -> dict[str, Weight]:
    return {name: weight for name, weight in shim.own_weights().items() if weight.is_parameter}


def _check(name: str, value: Any, below: float | None = math.inf) -> float:
    if not isinstance(value, Real) or not float(value) >= 0 or (below is not None and not value < below):
        limit = "" if below in (None, math.inf) else f" and below {below}"
        raise ArgumentError(f"{name} must be a number from 0 up{limit}, not {value!r}")
    return float(value)


class SGD(Optimizer):
    """`torch.optim.SGD` for any model. See `Optimizer` for the further arguments."""

    def __init__(
        self,
        model: Any,
        lr: LearningRate = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        max_grad_norm: float | None = None,
        average_decay: float | None = None,
    ) -> None:
        if nesterov and (not momentum or dampening):
            raise ArgumentError("nesterov needs a momentum above 0 and no dampening")
        numbers = (
            _check("momentum", momentum),
            _check("dampening", dampening),
            _check("weight_decay", weight_decay),
        )
        super().__init__(model, SGDRule(*numbers, nesterov, maximize), lr, max_grad_norm, average_decay)


class Adam(Optimizer):
    """`torch.optim.Adam` for any model. See `Optimizer` for the further arguments."""

    decouples_decay, default_decay = False, 0.0

    def __init__(
        self,
        model: Any,
        lr: LearningRate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float | None = None,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        max_grad_norm: float | None = None,
        average_decay: float | None = None,
    ) -> None:
        decay = _check("weight_decay", self.default_decay if weight_decay is None else weight_decay)
        coupled, decoupled = (0.0, decay) if self.decouples_decay else (decay, 0.0)
        betas = _check("betas[0]", betas[0], below=1), _check("betas[1]", betas[1], below=1)
        rule = AdamRule(betas, _check("eps", eps), coupled, decoupled, amsgrad, maximize)
        super().__init__(model, rule, lr, max_grad_norm, average_decay)


class AdamW(Adam):
    """`torch.optim.AdamW` for any model: `Adam` with a decoupled weight decay, 0.01 by default."""

    decouples_decay, default_decay = True, 0.01
