"""torch's autograd behind the contract."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

from bridges.arrays import trees
from bridges.arrays.convert import to_torch
from bridges.arrays.memory import HostArray
from bridges.autodiff.tape import Gradients, Pullback
from bridges.autodiff.weights import stale_pass
from bridges.frameworks.torch import internals
from bridges.frameworks.torch.arrays import ARRAYS
from bridges.frameworks.torch.guests import ModuleGuest
from bridges.frameworks.torch.weights import TorchWeight, versions
from bridges.models.calls import Call, Result
from bridges.models.guest import Guest
from bridges.models.shim import Shim


class _Writable(torch.autograd.Function):
    """Starts the graph at a tensor that may be written in place, which a leaf may not, without a copy."""

    @staticmethod
    def forward(ctx: Any, anchor: Any, held: list[Any]) -> Any:
        return held[0]

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[None, None]:
        return None, None


_AS_IT_IS = nullcontext()
with torch.inference_mode(False):
    _ANCHOR = torch.zeros((), device="cpu", requires_grad=True)


class TorchPullback(Pullback):
    """Holds edges of the graph and not the outputs, which can then go to the caller uncopied."""

    arrays = ARRAYS
    keeps = False  # `is_fresh` can tell

    def __init__(self, outputs: list[Any], sources: list[Any], parameters: list[Any]) -> None:
        self.edges = [
            get_gradient_edge(y) if isinstance(y, torch.Tensor) and y.requires_grad else None for y in outputs
        ]
        self.sources, self.parameters, self.versions = sources, parameters, versions(parameters)

    def __call__(self, cotangents: Gradients, wanted: Sequence[bool], retain: bool) -> Gradients:
        gradients = self._pull(cotangents, wanted, retain, False)
        # Only a parameter's gradient stays in torch, and so may stay sparse.
        return [
            None
            if g is None
            else g.to_dense()
            if g.is_sparse and not isinstance(source, torch.nn.Parameter)
            else g.detach()
            for g, source in zip(gradients, self.sources)
        ]

    def differentiate(self, cotangents: Gradients, wanted: Sequence[bool]) -> tuple[Gradients, Pullback]:
        given = [None if array is None else array.detach().requires_grad_() for array in cotangents]
        gradients = self._pull(given, wanted, True, True)
        second = TorchPullback(gradients, self.sources + given, self.parameters)
        return [None if g is None else g.detach().to_dense() for g in gradients], second

    is_fresh = staticmethod(internals.is_exclusive)  # type: ignore[assignment]

    def _pull(self, cotangents: Gradients, wanted: Sequence[bool], retain: bool, create: bool) -> Gradients:
        if versions(self.parameters) != self.versions:
            raise stale_pass()
        pairs = [(edge, array) for edge, array in zip(self.edges, cotangents) if edge and array is not None]
        # A parameter may have been frozen since the forward pass.
        flags = [
            flag and getattr(source, "requires_grad", True) for source, flag in zip(self.sources, wanted)
        ]
        sources = [source for source, flag in zip(self.sources, flags) if flag]
        if not pairs or not sources:
            return [None] * len(wanted)
        edges, arrays = zip(*pairs)
        with torch.inference_mode(False) if torch.is_inference_mode_enabled() else _AS_IT_IS:
            found = iter(internals.gradients(edges, arrays, sources, retain, create))
        return [next(found) if flag else None for flag in flags]


class PyTorchShim(Shim):
    """A torch module, one of its methods, or a function of tensors."""

    arrays = ARRAYS

    def guest_for(self, model: Any) -> Guest:
        return ModuleGuest(model) if is_model(getattr(model, "__self__", model)) else Guest(model)

    def execute(self, call: Call) -> Result:
        records = bool(call.tracked or call.weights)
        if records and torch.is_inference_mode_enabled():
            with torch.inference_mode(False):
                leaves = [x.clone() if torch.is_tensor(x) and x.is_inference() else x for x in call.leaves]
                return self.execute(call._replace(leaves=leaves))
        with _AS_IT_IS if torch.is_grad_enabled() == records else torch.set_grad_enabled(records):
            leaves, sources = list(call.leaves), []
            for index in call.tracked:
                x = leaves[index].clone() if leaves[index].is_inference() else leaves[index].detach()
                x = leaves[index] = _Writable.apply(_ANCHOR, [x]) if call.writes else x.requires_grad_()
                sources.append(get_gradient_edge(x) if call.writes else x)
            if call.mode.precision is None or self.guest.casts_itself:
                outputs = self.guest(call.structure.unflatten(leaves), call.mode)
            else:
                dtype = getattr(torch, call.mode.precision)
                with torch.autocast(call.device.partition(":")[0], dtype):
                    outputs = self.guest(call.structure.unflatten(leaves), call.mode)
            leaves, structure = trees.flatten(outputs)
            pullback = None
            if records:
                parameters = [w.holder for w in call.parameters if isinstance(w, TorchWeight)]
                pullback = TorchPullback(leaves, sources + [w.holder for w in call.weights], parameters)
        return Result([y.detach() if isinstance(y, torch.Tensor) else y for y in leaves], structure, pullback)

    def move_weights(self, device: str) -> None:
        owner = getattr(self.guest.model, "__self__", self.guest.model)
        if is_model(owner):
            owner.to(device)
        super().move_weights(device)

    def random_state(self) -> dict[str, HostArray]:
        states = {"cpu": torch.get_rng_state().numpy()}
        if torch.cuda.is_initialized():
            states |= {f"cuda:{i}": state.numpy() for i, state in enumerate(torch.cuda.get_rng_state_all())}
        return states

    def set_random_state(self, state: Mapping[str, HostArray]) -> None:
        for device, data in state.items():
            if device == "cpu":
                torch.set_rng_state(to_torch(data))
            elif ARRAYS.reaches(device):
                torch.cuda.set_rng_state(to_torch(data), device)

    def seed_generators(self, seed: int) -> None:
        # `torch.manual_seed` would also queue a seed for GPUs that are not in use yet.
        torch.default_generator.manual_seed(seed)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(seed)


def is_model(candidate: Any) -> bool:
    return isinstance(candidate, torch.nn.Module)


wrap = PyTorchShim
