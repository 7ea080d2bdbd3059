"""torch's parameters and buffers."""

from collections.abc import Collection
from operator import add, attrgetter
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from bridges.arrays.dtypes import DType
from bridges.arrays.framework import Array
from bridges.autodiff.weights import Weight, has_handle
from bridges.frameworks.torch.arrays import ARRAYS
from bridges.frameworks.torch.internals import VERSION


class TorchWeight(Weight):
    """Its gradient is the parameter's own `.grad`, so torch's optimizers and tools see it."""

    arrays = ARRAYS
    writes_in_place = True

    # These are read for each parameter at each step, and `attrgetter` needs no Python frame.
    trainable = property(attrgetter("holder.requires_grad"))
    placement = property(attrgetter("holder.device", "holder.dtype"))
    gradient = property(
        attrgetter("holder.grad"), lambda self, gradient: setattr(self.holder, "grad", gradient)
    )

    @property
    def original(self) -> Weight:
        hosted: Weight | None = getattr(self.holder, "hosted_weight", None)
        return super().original if hosted is None else hosted.original

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.holder.shape)

    @property
    def dtype(self) -> DType:
        return ARRAYS.dtype(self.holder)

    @property
    def device(self) -> str:
        return ARRAYS.device(self.holder)

    def read(self) -> Array:
        return self.holder.detach()

    def bind(self, array: Array) -> None:
        self.holder.data = array

    def write(self, array: Array) -> None:
        self.holder.detach().copy_(array)

    def own(self, gradient: Array, is_fresh: bool) -> Array:
        if gradient.is_sparse:
            return gradient.clone()
        if is_fresh and gradient.stride() == self.holder.stride():
            return gradient
        # Fused optimizers walk a parameter and its gradient in memory order.
        return torch.empty_like(self.holder).copy_(gradient)

    def densify(self, gradient: Array) -> Array:
        return gradient.to_dense() if gradient.is_sparse else gradient


class TorchBuffer(Weight):
    """Looked up by name, since modules often replace a buffer."""

    arrays = ARRAYS
    is_parameter = False
    writes_in_place = True

    def __init__(self, module: Any, name: str) -> None:
        self.module, self.name = module, name

    def read(self) -> Array:
        return getattr(self.module, self.name).detach()

    def bind(self, array: Array) -> None:
        setattr(self.module, self.name, array)

    def write(self, array: Array) -> None:
        self.read().copy_(array)


def weight_for_variable(variable: Any) -> Weight:
    """The handle for a Keras variable on this backend."""
    return TorchWeight.of(variable.value)


def versions(tensors: Collection[torch.Tensor]) -> list[int]:
    """Return a number for each tensor that changes when it is written to or rebound."""
    return list(map(add, map(VERSION, tensors), map(torch.Tensor.data_ptr, tensors)))


def _count_fused_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    """Fused optimizers write without telling autograd, so a late backward would be silently wrong."""
    for group in optimizer.param_groups:
        if group.get("fused"):
            torch.autograd.graph.increment_version([p for p in group["params"] if has_handle(p)])


register_optimizer_step_post_hook(_count_fused_step)
