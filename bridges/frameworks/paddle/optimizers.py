"""A Paddle optimizer as a stage's own."""

from collections.abc import Callable, Mapping
from typing import Any

import paddle

from bridges.arrays.framework import Array
from bridges.autodiff.weights import Weight
from bridges.training.entries import Entry
from bridges.training.natives import NativeOptimizer, check_shapes


class PaddleOptimizer(NativeOptimizer):
    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer

    def step(self, weights: Mapping[str, Weight]) -> None:
        ready = [weight for weight in weights.values() if weight.gradient is not None and weight.trainable]
        for weight in ready:
            if weight.holder.grad is None:  # Only a gradient that exists can be set.
                with paddle.set_grad_enabled(True):
                    weight.holder.sum().backward()
            weight.holder.grad = weight.gradient
        if ready:
            self.optimizer.step()
            self.optimizer.clear_grad(set_to_zero=False)

    def state(self, weights: Mapping[str, Weight]) -> dict[str, Array]:
        # Paddle's names for the entries start with those of the parameters, which it numbers as it goes.
        return {
            f"{name}/{key.removeprefix(weight.holder.name + '_')}": value
            for key, value in self.optimizer.state_dict().items()
            for name, weight in weights.items()
            if key.startswith(weight.holder.name + "_")
        }

    def plan_load(self, weights: Mapping[str, Weight], state: Mapping[str, Entry]) -> Callable[[], None]:
        entries = {key: key.partition("/") for key in state}
        check_shapes(
            state, {key: state[key].shape for key, (name, _, _) in entries.items() if name in weights}
        )

        def load() -> None:
            own = {
                f"{weights[name].holder.name}_{slot}": paddle.to_tensor(state[key].read())
                for key, (name, _, slot) in entries.items()
            }
            self.optimizer.set_state_dict(self.optimizer.state_dict() | own)

        return load


def adopt(optimizer: object) -> NativeOptimizer | None:
    return PaddleOptimizer(optimizer) if isinstance(optimizer, paddle.optimizer.Optimizer) else None
