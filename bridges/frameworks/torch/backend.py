"""torch under `as_keras`. A variable is on the memory of its weight, as the parameters of `as_torch` are."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from bridges.arrays.framework import Array
from bridges.autodiff.weights import Weight
from bridges.frameworks.torch.autograd import call_step
from bridges.frameworks.torch.parameters import LinkedTensors, tensor_for
from bridges.frameworks.torch.traced import TRACED
from bridges.hosts.backends import Backend
from bridges.hosts.saved import PassStore
from bridges.hosts.steps import Forward
from bridges.models.model import Model
from bridges.models.shim import Shim

_Result = TypeVar("_Result")


class TorchBackend(Backend):
    traced = TRACED
    compiles_callbacks = has_variables = True

    def __init__(self, model: Model) -> None:
        self.shims = [stage for _, stage in model.walk() if isinstance(stage, Shim)]
        self._tensors: dict[Weight, tuple[torch.Tensor, LinkedTensors]] = {}
        self._linked = LinkedTensors(())
        self._own: set[int] = set()  # These are the ids of the parameters, which need not cross.

    def storage_for(self, weights: Sequence[Weight]) -> list[Array]:
        owners = {w: (name, shim) for shim in self.shims for name, w in shim.own_weights().items()}
        tensors = [tensor_for(owners[w][0], w, owners[w][1], is_frozen=False) for w in weights]
        self._tensors = {w: (tensor, LinkedTensors([tensor])) for w, tensor in zip(weights, tensors)}
        self._linked = LinkedTensors(tensors)
        self._own = {id(x) for x in tensors if isinstance(x, nn.Parameter)}
        self._linked.synchronize()
        # Keras takes only parameters, so state gets one on the memory of its buffer.
        return [x if isinstance(x, nn.Parameter) else nn.Parameter(x, False) for x in tensors]

    def current(self, weight: Weight, storage: Array | None) -> Array:
        assert storage is not None
        if weight in self._tensors and not torch.compiler.is_compiling():
            tensor, linked = self._tensors[weight]
            linked.synchronize(before_writing=not torch.is_grad_enabled())  # Keras writes without a gradient.
            if storage is not tensor:
                storage.data = tensor.detach()
        return storage

    def pass_on(self, weight: Weight, storage: Array) -> None:
        self.current(weight, storage)

    def refresh(self) -> None:
        self._linked.synchronize(before_writing=torch.is_grad_enabled(), is_routine=True)

    def are_placeholders(self, arrays: Sequence[Array]) -> bool:
        return any(x.is_meta for x in arrays)

    def are_traced(self, arrays: Sequence[Array]) -> bool:
        return bool(torch.jit.is_tracing() or torch.compiler.is_compiling())  # type: ignore[attr-defined,no-untyped-call]

    def call_step(
        self, step: Forward, arrays: list[Any], store: PassStore, output_shapes: Any
    ) -> Sequence[Any]:
        return call_step(step, tuple(arrays), [None if id(x) in self._own else x for x in arrays])

    def as_written(self, function: Callable[..., _Result]) -> Callable[..., _Result]:
        return torch.compiler.disable(function) if torch.compiler.is_compiling() else function


BACKEND = TorchBackend
