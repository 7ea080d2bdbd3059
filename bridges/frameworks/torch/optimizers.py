"""torch's own optimizers, through their functional form, which does not load the compiler stack."""

import functools
import json
from collections.abc import Callable, Iterable, Mapping
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from bridges.arrays.convert import to_torch
from bridges.arrays.framework import Array
from bridges.autodiff.weights import Box, Weight
from bridges.errors import CheckpointError
from bridges.frameworks.torch import internals
from bridges.frameworks.torch.arrays import ARRAYS
from bridges.training.entries import Entry
from bridges.training.natives import NativeOptimizer
from bridges.training.rules import AdamRule, Rule, SGDRule
from bridges.training.updater import State, Update, Updater, set_all

Tensors = list[Tensor]

_holder, _grad = attrgetter("holder"), attrgetter("holder.grad")
_is_sparse = attrgetter("is_sparse")


class _Slot(Box):
    def write(self, array: Array) -> None:
        self.array.copy_(array)  # This keeps the parameter's layout.


class TorchUpdater(Updater):
    has_complex_adam = True

    @staticmethod
    def new_slot(weight: Weight) -> Weight:
        with torch.inference_mode(False):
            return _Slot(torch.zeros_like(weight.read()), ARRAYS)

    def values(self) -> Tensors:
        return list(map(Tensor.detach, map(_holder, self.weights)))

    def gradients(self) -> Tensors:
        gradients = list(map(_grad, self.weights))
        return list(map(Tensor.to_dense, gradients)) if any(map(_is_sparse, gradients)) else gradients

    @staticmethod
    def set_gradients(weights: list[Weight], gradients: Iterable[Tensor | None]) -> None:
        set_all(map(_holder, weights), "grad", gradients)

    def prepare(self, rule: Rule, states: list[State]) -> Update:
        params = list(map(_holder, self.weights))
        slots = [[state.slots[name].read() for state in states] for name in rule.slots]
        if isinstance(rule, AdamRule):
            with torch.inference_mode(False):
                count = torch.zeros((), dtype=torch.float32, device=params[0].device)
            return functools.partial(_adam, rule, params, slots, count)
        return functools.partial(_sgd, rule, params, slots)

    def norm(self, gradients: Tensors) -> float:
        wide = gradients if gradients[0].itemsize >= 4 else list(map(Tensor.float, gradients))
        return float(torch.nn.utils.get_total_norm(wide, foreach=wide[0].is_cpu or wide[0].is_cuda))

    def scaled(self, gradients: Tensors, factor: float) -> Tensors:
        return [gradient * factor for gradient in gradients]

    def averaged(self, averages: Tensors, values: Tensors, share: float) -> Tensors:
        return [average.lerp(value.to(average.dtype), share) for average, value in zip(averages, values)]

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return x.to(getattr(torch, dtype))


def _adam(
    rule: AdamRule,
    params: Tensors,
    slots: list[Tensors],
    count: Tensor,
    gradients: Tensors,
    lr: float,
    step: int,
) -> None:
    fused = _can_fuse(params, gradients, slots[0])
    (beta1, beta2), decoupled = rule.betas, bool(rule.decoupled_decay)
    tensors = params, gradients, slots[0], slots[1], slots[2] if rule.amsgrad else []
    options: dict[str, Any] = {
        "lr": lr,
        "beta1": beta1,
        "beta2": beta2,
        "eps": rule.eps,
        "amsgrad": rule.amsgrad,
    }
    options |= {"weight_decay": rule.weight_decay or rule.decoupled_decay, "maximize": rule.maximize}
    if fused and (kernel := internals.fused_adam[decoupled]):
        kernel(*tensors, [count.fill_(step)] * len(params), **options)
    else:
        options |= {"has_complex": params[0].is_complex(), "decoupled_weight_decay": decoupled}
        counts = [torch.full_like(count, step - 1, device=count.device if fused else "cpu") for _ in params]
        with torch.no_grad():
            adam(*tensors, counts, fused=fused, foreach=False, **options)
    torch.autograd.graph.increment_version(params)


def _sgd(
    rule: SGDRule, params: Tensors, slots: list[Tensors], gradients: Tensors, lr: float, step: int
) -> None:
    fused = params[0].itemsize >= 4 and _can_fuse(params, gradients, *slots)
    buffers: list[Tensor | None] = [*slots[0]] if slots else [None] * len(params)
    with torch.no_grad():
        sgd(
            params,
            gradients,
            buffers,
            fused=fused,
            foreach=not fused,
            weight_decay=rule.weight_decay,
            momentum=rule.momentum,
            lr=lr,
            dampening=rule.dampening if step > 1 else 0.0,  # The buffer starts as the gradient.
            nesterov=rule.nesterov,
            maximize=rule.maximize,
        )
    torch.autograd.graph.increment_version(params)


def _can_fuse(params: Tensors, *others: Tensors) -> bool:
    """The fused kernels walk all tensors in memory order."""
    layout = list(map(Tensor.stride, params))
    for tensors in others:
        if list(map(Tensor.stride, tensors)) != layout:
            return False
    return params[0].is_floating_point()


class TorchOptimizer(NativeOptimizer):
    knows_its_parameters = True

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer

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

    def plan_load(self, weights: Mapping[str, Weight], state: Mapping[str, Entry]) -> Callable[[], None]:
        kind, groups = json.loads(state["groups"].read().tobytes()) if "groups" in state else (None, [])
        name, own = type(self.optimizer).__name__, self.optimizer.state_dict()["param_groups"]
        if kind != name or [group["params"] for group in groups] != [group["params"] for group in own]:
            raise CheckpointError(f"the entry 'groups' is not that of this stage's {name}")

        def load() -> None:
            slots: dict[int, dict[str, object]] = {}
            for key in state.keys() - {"groups"}:
                (index, _, slot), array = key.partition("/"), state[key].read()
                is_number = array.shape == () and array.dtype == "int64"
                slots.setdefault(int(index), {})[slot] = array.item() if is_number else to_torch(array)
            self.optimizer.load_state_dict({"state": slots, "param_groups": groups})

        return load


def adopt(optimizer: object) -> NativeOptimizer | None:
    return TorchOptimizer(optimizer) if isinstance(optimizer, torch.optim.Optimizer) else None


UPDATER = TorchUpdater
