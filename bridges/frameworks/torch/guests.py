"""torch's modules."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from bridges.arrays import trees
from bridges.autodiff.weights import Weight
from bridges.frameworks.torch.weights import TorchBuffer, TorchWeight
from bridges.models.guest import Guest, Inputs, Mode, Outputs
from bridges.models.modes import Modes
from bridges.models.settings import Snapshot

# These neither write to their input nor return a view of it.
_COMPUTING = {
    *(nn.Linear, nn.Bilinear, nn.Embedding, nn.EmbeddingBag, nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.RNN, nn.GRU, nn.LSTM, nn.LayerNorm, nn.GroupNorm, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d),
    *(nn.Tanh, nn.Sigmoid, nn.GELU, nn.Softmax, nn.LogSoftmax, nn.MaxPool2d, nn.AvgPool2d),
    *(nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention),
    *(nn.CrossEntropyLoss, nn.MSELoss, nn.L1Loss, nn.NLLLoss, nn.BCEWithLogitsLoss),
}
_VIEWING = {nn.Flatten, nn.Unflatten, nn.Identity}
_STEP_BY_STEP = {
    nn.Linear,
    nn.Embedding,
    nn.Dropout,
    nn.Tanh,
    nn.ReLU,
    nn.Sigmoid,
    nn.GELU,
    nn.SiLU,
    nn.Identity,
}
_RECURRENT = (nn.RNN, nn.GRU, nn.LSTM)


class ModuleGuest(Guest):
    """A module, or one of its methods."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.module = getattr(model, "__self__", model)
        self._was_built = False
        self._read()

    def _read(self) -> None:
        self.modes = Modes(self.module, lambda module: module.children(), nn.Module)
        named = list(self.module.named_parameters())
        self._has_lazy = any(is_lazy(tensor) for _, tensor in (*named, *self.module.named_buffers()))
        weights: dict[str, Weight] = {name: TorchWeight.of(p) for name, p in named if not is_lazy(p)}
        for prefix, module in self.module.named_modules():
            for name, buffer in module.named_buffers(recurse=False):
                if not is_lazy(buffer) and buffer.layout is torch.strided and not buffer.is_quantized:
                    weight = weights[f"{prefix}.{name}".lstrip(".")] = TorchBuffer.of(module, name)
                    weight.is_saved = name not in module._non_persistent_buffers_set
        # torch.compile wraps a module, but its checkpoints should fit the plain one.
        self._weights = {name.replace("_orig_mod.", ""): weight for name, weight in weights.items()}
        # Watching these tables is many times faster than `named_parameters()` at each call.
        tables = [
            vars(m).get(name) for m in self.modes.modules for name in ("_modules", "_parameters", "_buffers")
        ]
        self._snapshot = Snapshot([table.values() for table in tables if isinstance(table, dict)])
        self._layers = list(_in_order(self.model))
        self._first = next((layer for layer in self._layers if type(layer) not in _VIEWING), None)

    def weights(self) -> Mapping[str, Weight]:
        if self._has_lazy or self._snapshot.changed():
            self._read()
        return self._weights

    def is_built(self) -> bool:
        return self._was_built or not self._has_lazy

    def build(self, inputs: Inputs) -> None:
        with torch.no_grad():
            self(trees.map_leaves(lambda x: x.clone() if torch.is_tensor(x) else x, inputs), Mode(False))
        self._was_built = True

    def __call__(self, inputs: Inputs, mode: Mode) -> Outputs:
        switch_back = self.modes.switch(mode.training)
        try:
            if inputs.masks:
                return self._skipping_padding(inputs)
            return Outputs(self.model(*inputs.args, **inputs.kwargs))
        finally:
            if switch_back is not None:
                switch_back()

    def writes_inputs(self) -> bool:
        return type(self._first) not in _COMPUTING

    def entry_point(self) -> Callable[..., Any]:
        model = getattr(self.model, "_orig_mod", self.model)
        return getattr(model, "forward", model)  # type: ignore[no-any-return]

    def clone(self, memo: dict[int, Any]) -> Self:
        twin = copy.deepcopy(self.model, memo)
        for parameter in getattr(twin, "__self__", twin).parameters():
            if not parameter.is_leaf:  # TorchScript copies under autograd
                parameter.detach_().requires_grad_()
        return type(self)(twin)

    # Padding

    @property
    def time_major(self) -> bool:  # type: ignore[override]
        first: Any = self._layers[0] if self._layers else None
        first = first.layers[0] if type(first) is nn.TransformerEncoder else first
        return getattr(getattr(first, "self_attn", first), "batch_first", True) is False

    def _takes_a_mask(self) -> bool:
        cls = type(self.model)
        return (
            cls in _RECURRENT or cls in (nn.TransformerEncoder, nn.TransformerEncoderLayer)
        ) and not self.time_major

    def takes_masks(self, mode: Mode) -> bool:
        return mode.padded and self._takes_a_mask()

    def ignores_padding(self) -> bool:
        return self._takes_a_mask() or all(
            type(layer) in _STEP_BY_STEP or (type(layer) is nn.LayerNorm and len(layer.normalized_shape) == 1)
            for layer in self._layers
        )

    def _skipping_padding(self, inputs: Inputs) -> Outputs:
        x, *rest = inputs.args
        mask: Any = inputs.masks[0]
        if not isinstance(self.model, _RECURRENT):
            return Outputs(self.model(x, *rest, src_key_padding_mask=~mask, **inputs.kwargs))
        packed = pack_padded_sequence(x, mask.sum(1).cpu(), batch_first=True, enforce_sorted=False)
        y, state = self.model(packed, *rest, **inputs.kwargs)
        steps = pad_packed_sequence(y, batch_first=True, total_length=x.shape[1])[0]
        return Outputs(
            (steps, state), None, (mask, *[None] * (len(state) if isinstance(state, tuple) else 1))
        )


def _in_order(module: Any) -> Iterator[Any]:
    if type(module) is nn.Sequential:
        for child in module:
            yield from _in_order(child)
    else:
        yield module
