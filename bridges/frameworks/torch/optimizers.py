"""torch's own optimizers, through their functional form, which does not load the compiler stack."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from bridges.arrays.convert import to_torch
from bridges.arrays.framework import Array
from bridges.arrays.memory import HostArray
from bridges.autodiff.weights import Box, Weight
from bridges.errors import CheckpointError
from bridges.frameworks.torch import internals
from bridges.frameworks.torch.arrays import ARRAYS
from bridges.training.rules import AdamRule, Rule, SGDRule
from bridges.training.updater import NativeOptimizer, State, Updater


class _Slot(Box):
    def write(self, array: Array) -> None:
        self.array.copy_(array)  # keeps the parameter's layout


class TorchUpdater(Updater):
    has_complex_adam = True

    def new_slot(self, weight: Weight) -> Weight:
        with torch.inference_mode(False):
            return _Slot(torch.zeros_like(weight.read()), ARRAYS)

    def update(
        self, rule: Rule, weights: list[Weight], gradients: list[Array], states: list[State], lr: float
    ) -> None:
        params = [weight.holder for weight in weights]
        slots = [[state.slots[name].array for state in states] for name in rule.slots]  # type: ignore[attr-defined]
        with torch.no_grad():
            if isinstance(rule, AdamRule):
                self._adam(rule, params, gradients, slots, states, lr)
            else:
                self._sgd(rule, params, gradients, slots, states, lr)
        torch.autograd.graph.increment_version(params)

    def _adam(
        self,
        rule: AdamRule,
        params: list[Array],
        gradients: list[Array],
        slots: list[list[Array]],
        states: list[State],
        lr: float,
    ) -> None:
        fused = _can_fuse(params, gradients, slots[0])
        (beta1, beta2), decoupled = rule.betas, bool(rule.decoupled_decay)
        tensors = params, gradients, slots[0], slots[1], slots[2] if rule.amsgrad else []
        options = {"lr": lr, "beta1": beta1, "beta2": beta2, "eps": rule.eps, "amsgrad": rule.amsgrad}
        options |= {"weight_decay": rule.weight_decay or rule.decoupled_decay, "maximize": rule.maximize}
        device = params[0].device if fused else "cpu"
        step = torch.full((), states[0].step, dtype=torch.float32, device=device)
        if fused and (kernel := internals.fused_adam[decoupled]):
            kernel(*tensors, [step] * len(params), **options)
            return
        adam(
            *tensors,
            [step - 1 for _ in params],
            fused=fused,
            foreach=False,
            has_complex=params[0].is_complex(),
            decoupled_weight_decay=decoupled,
            **options,
        )

    def _sgd(
        self,
        rule: SGDRule,
        params: list[Array],
        gradients: list[Array],
        slots: list[list[Array]],
        states: list[State],
        lr: float,
    ) -> None:
        fused = params[0].itemsize >= 4 and _can_fuse(params, gradients, *slots)
        sgd(
            params,
            gradients,
            slots[0] if slots else [None] * len(params),
            fused=fused,
            foreach=not fused,
            weight_decay=rule.weight_decay,
            momentum=rule.momentum,
            lr=lr,
            dampening=rule.dampening if states[0].step > 1 else 0.0,  # the buffer starts as the gradient
            nesterov=rule.nesterov,
            maximize=rule.maximize,
        )

    def norm(self, gradients: list[Array]) -> float:
        return float(torch.nn.utils.get_total_norm([g.float() if g.itemsize < 4 else g for g in gradients]))

    def averaged(self, averages: list[Array], values: list[Array], share: float) -> list[Array]:
        return [average.lerp(value, share) for average, value in zip(averages, values)]


def _can_fuse(params: list[Array], *others: list[Array]) -> bool:
    """The fused kernels walk all tensors in memory order."""
    layout = list(map(torch.Tensor.stride, params))
    return params[0].is_floating_point() and all(list(map(torch.Tensor.stride, x)) == layout for x in others)


class TorchOptimizer(NativeOptimizer):
    knows_its_parameters = True

    def step(self, weights: Mapping[str, Weight]) -> None:
        self.optimizer.step()

    def state(self, weights: Mapping[str, Weight]) -> dict[str, Array]:
        saved = self.optimizer.state_dict()
        entries = {
            f"{index}/{name}": value if torch.is_tensor(value) else np.array(value)
            for index, slots in saved["state"].items()
            for name, value in slots.items()
            if value is not None
        }
        text = json.dumps([type(self.optimizer).__name__, saved["param_groups"]], default=float)
        return entries | {"groups": np.frombuffer(text.encode(), "uint8")}

    def load(self, weights: Mapping[str, Weight], state: Mapping[str, HostArray]) -> None:
        kind, groups = json.loads(state["groups"].tobytes()) if "groups" in state else (None, [])
        own = self.optimizer.state_dict()["param_groups"]
        if kind != type(self.optimizer).__name__ or [g["params"] for g in groups] != [
            g["params"] for g in own
        ]:
            raise CheckpointError(
                f"the entry 'groups' is not that of this stage's {type(self.optimizer).__name__}"
            )
        slots: dict[int, dict[str, Any]] = {}
        for key in state.keys() - {"groups"}:
            index, _, name = key.partition("/")
            is_number = state[key].shape == () and state[key].dtype == "int64"
            slots.setdefault(int(index), {})[name] = (
                state[key].item() if is_number else to_torch(state[key], copy=True)
            )
        self.optimizer.load_state_dict({"state": slots, "param_groups": groups})


def adopt(optimizer: Any) -> NativeOptimizer | None:
    return TorchOptimizer(optimizer) if isinstance(optimizer, torch.optim.Optimizer) else None


UPDATER = TorchUpdater
