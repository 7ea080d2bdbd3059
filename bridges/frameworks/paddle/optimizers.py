"""A Paddle optimizer as a stage's own."""

from collections.abc import Mapping
from typing import Any

import paddle

from bridges.arrays.framework import Array
from bridges.arrays.memory import HostArray
from bridges.autodiff.weights import Weight
from bridges.training.updater import NativeOptimizer


class PaddleOptimizer(NativeOptimizer):
    def step(self, weights: Mapping[str, Weight]) -> None:
        ready = [weight for weight in weights.values() if weight.gradient is not None and weight.trainable]
        for weight in ready:
            if weight.holder.grad is None:  # only a gradient that exists can be set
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

    def load(self, weights: Mapping[str, Weight], state: Mapping[str, HostArray]) -> None:
        entries = {key: key.partition("/") for key in state}
        self.check(state, {key: state[key] for key, (name, _, _) in entries.items() if name in weights})
        own = {
            f"{weights[name].holder.name}_{slot}": paddle.to_tensor(state[key])
            for key, (name, _, slot) in entries.items()
        }
        self.optimizer.set_state_dict(self.optimizer.state_dict() | own)


def adopt(optimizer: Any) -> NativeOptimizer | None:
    return PaddleOptimizer(optimizer) if isinstance(optimizer, paddle.optimizer.Optimizer) else None
