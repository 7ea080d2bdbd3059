"""torch's update formulas, for the frameworks whose own optimizers cannot be made to match them."""

import math
from dataclasses import dataclass
from typing import Any

from bridges.arrays.framework import Array

Slots = dict[str, Array]


@dataclass(frozen=True)
class SGDRule:
    momentum: float
    dampening: float
    weight_decay: float
    nesterov: bool
    maximize: bool

    @property
    def slots(self) -> tuple[str, ...]:
        return ("momentum_buffer",) if self.momentum else ()

    def scalars(self, lr: float, step: int) -> tuple[float, ...]:
        """Return the numbers that change from step to step, in float64. The first step is number 1."""
        return lr, 1.0 if step == 1 else 1 - self.dampening

    def apply(
        self, xp: Any, param: Array, gradient: Array, slots: Slots, scalars: Any
    ) -> tuple[Array, Slots]:
        lr, share = scalars
        gradient = descent_gradient(self, param, gradient)
        if not self.momentum:
            return param - lr * gradient, slots
        buffer = self.momentum * slots["momentum_buffer"] + share * gradient
        direction = gradient + self.momentum * buffer if self.nesterov else buffer
        return param - lr * direction, {"momentum_buffer": buffer}


@dataclass(frozen=True)
class AdamRule:
    betas: tuple[float, float]
    eps: float
    weight_decay: float
    decoupled_decay: float
    amsgrad: bool
    maximize: bool

    @property
    def slots(self) -> tuple[str, ...]:
        return ("exp_avg", "exp_avg_sq", "max_exp_avg_sq") if self.amsgrad else ("exp_avg", "exp_avg_sq")

    def scalars(self, lr: float, step: int) -> tuple[float, ...]:
        """Return the step size and epsilon with both bias corrections in them, and the factor of the decay."""
        root = math.sqrt(1 - self.betas[1] ** step)
        return lr * root / (1 - self.betas[0] ** step), self.eps * root, 1 - lr * self.decoupled_decay

    def apply(
        self, xp: Any, param: Array, gradient: Array, slots: Slots, scalars: Any
    ) -> tuple[Array, Slots]:
        (size, eps, keep), (beta1, beta2) = scalars, self.betas
        gradient = descent_gradient(self, param, gradient)
        mean = beta1 * slots["exp_avg"] + (1 - beta1) * gradient
        square = beta2 * slots["exp_avg_sq"] + (1 - beta2) * gradient * gradient
        updated = {"exp_avg": mean, "exp_avg_sq": square}
        if self.amsgrad:
            square = updated["max_exp_avg_sq"] = xp.maximum(slots["max_exp_avg_sq"], square)
        return keep * param - size * mean / (xp.sqrt(square) + eps), updated


Rule = SGDRule | AdamRule


def descent_gradient(rule: Rule, param: Array, gradient: Array) -> Array:
    gradient = -gradient if rule.maximize else gradient
    return gradient + rule.weight_decay * param if rule.weight_decay else gradient
