"""Saves what a module's `state_dict` has beyond its dense parameters and buffers."""

import copy
import functools
import io
import pickle
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from bridges.arrays.convert import to_torch
from bridges.errors import CheckpointError
from bridges.frameworks.torch import internals
from bridges.training.entries import Entry
from bridges.training.keepers import HostKeeper, Keeper, hosted_model, state_pieces

_PROTOCOL = (
    "get_extra_state",
    "state_dict",
    "load_state_dict",
    "_save_to_state_dict",
    "_load_from_state_dict",
)
# The classes in these modules use the protocol only to read the files of old torch releases.
_PLAIN_MODULES = ("torch.nn.modules.module", "torch.nn.modules.batchnorm", "torch.nn.modules.instancenorm")
_SPARSE_PARTS = {
    torch.sparse_csr: (Tensor.crow_indices, Tensor.col_indices),
    torch.sparse_bsr: (Tensor.crow_indices, Tensor.col_indices),
    torch.sparse_csc: (Tensor.ccol_indices, Tensor.row_indices),
    torch.sparse_bsc: (Tensor.ccol_indices, Tensor.row_indices),
}
# Quantized recurrent layers keep their weights in these classes, which are written in C++.
_PACKED_CLASSES = ("__torch__.torch.classes.rnn.", "__torch__.torch.classes.quantized.")


class StateDictKeeper(Keeper):
    """Its state is the `state_dict`, in which each tensor that is saved as a weight goes by its name."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def _tensors(self) -> dict[str, Tensor]:
        named = (*self.module.named_parameters(), *self.module.named_buffers())
        return {_clean(name): tensor for name, tensor in named}

    def collect(self) -> dict[str, Any] | None:
        state, tensors = self.module.state_dict(keep_vars=True), self._tensors()
        names = {id(tensor): name for name, tensor in tensors.items() if _is_dense(tensor)}
        weights = {_clean(key): names[id(value)] for key, value in state.items() if id(value) in names}
        others = {
            _clean(key): value.detach() if isinstance(value, Tensor) else value
            for key, value in state.items()
            if id(value) not in names
        }
        versions = {_clean(f"{key}."): dict(data) for key, data in getattr(state, "_metadata", {}).items()}
        return {"weights": weights, "others": others, "versions": versions} if others else None

    def restore(self, state: Any, misfits: Mapping[str, Entry]) -> None:
        own, tensors = self.module.state_dict(keep_vars=True), self._tensors()
        state = state or {"versions": {}}
        values = {_clean(key): value for key, value in own.items()}
        if "others" in state:
            values = state["others"] | {key: tensors.get(name) for key, name in state["weights"].items()}
        for key, name in state.get("weights", {name: name for name in misfits}).items():
            if name in misfits:
                values[key] = to_torch(misfits[name].read())
        for key, value in values.items():
            target = tensors.get(key)
            if target is not None and target.layout in _SPARSE_PARTS and target.shape == value.shape:
                target.detach().resize_as_sparse_(value)  # `copy_` needs the same number of entries.
        keys = {_clean(key): key for key in own}
        loaded = OrderedDict((keys.get(key, key), value) for key, value in values.items())
        metadata = getattr(own, "_metadata", {})
        vars(loaded)["_metadata"] = {
            k: state["versions"].get(_clean(f"{k}."), v) for k, v in metadata.items()
        }
        self.module.load_state_dict(loaded)

    def snapshot(self) -> Callable[[], object]:
        state = self.collect()
        values = state["others"].values() if state else ()
        clones = {
            id(x): x.clone() for x in values if isinstance(x, Tensor) and x.layout in _SPARSE_PARTS
        }  # `deepcopy` refuses some layouts.
        return functools.partial(self.restore, copy.deepcopy(state, clones), {})

    def take_apart(self, value: object) -> object:
        if isinstance(value, torch.dtype | torch.qscheme | torch.layout | torch.memory_format):
            return "constant", str(value).removeprefix("torch.")
        if isinstance(value, torch.device):
            return "device", str(value)
        if isinstance(value, torch.Size):
            return "size", tuple(value)
        if isinstance(value, torch.ScriptObject):
            parts: Any = value.__getstate__()
            return ("packed", parts) if parts[1].startswith(_PACKED_CLASSES) else None
        if not isinstance(value, Tensor) or _is_dense(value):
            return None
        if value.is_quantized and value.qscheme() == torch.per_tensor_affine:
            return "quantized", value.dequantize(), value.q_scale(), value.q_zero_point(), value.dtype
        if value.is_quantized:
            scaling = value.q_per_channel_scales(), value.q_per_channel_zero_points()
            return "channels", value.dequantize(), *scaling, value.q_per_channel_axis(), value.dtype
        if value.is_sparse:
            value = value.coalesce()
            return "coordinates", value.indices(), value.values(), value.shape
        if value.layout in _SPARSE_PARTS:
            indices = [part(value) for part in _SPARSE_PARTS[value.layout]]
            return "compressed", value.layout, *indices, value.values(), value.shape
        return None

    def put_together(self, parts: Any) -> object:
        match parts:
            case "constant", name:
                return vars(torch)[name]
            case "device", name:
                return torch.device(name)
            case "size", sizes:
                return torch.Size(sizes)
            case "packed", state if state[1].startswith(_PACKED_CLASSES):
                packed: Any = torch.ScriptObject.__new__(torch.ScriptObject)
                packed.__setstate__(state)
                return packed
            case "quantized", *arguments:
                return torch.quantize_per_tensor(*arguments)
            case "channels", *arguments:
                return torch.quantize_per_channel(*arguments)
            case "coordinates", *arguments:
                return torch.sparse_coo_tensor(*arguments, check_invariants=True).coalesce()
            case "compressed", layout, *arguments:
                return torch.sparse_compressed_tensor(*arguments, layout=layout, check_invariants=True)
        raise CheckpointError(f"torch has no stored object of the kind {parts[0]!r}. Upgrade bridges")


def _clean(name: str) -> str:
    """`torch.compile` wraps a module, but its checkpoints should fit the plain one."""
    return name.replace("_orig_mod.", "")


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_quantized and not tensor.is_nested


def _is_ordinary(tensor: Tensor) -> bool:
    """Tell whether the tensor is dense, and a copy into it cannot fail."""
    return (
        not is_lazy(tensor) and _is_dense(tensor) and 0 not in tensor.stride() and not tensor.is_inference()
    )


@functools.lru_cache(1024)
def _has_own_protocol(cls: type) -> bool:
    return any(getattr(cls, name).__module__ not in _PLAIN_MODULES for name in _PROTOCOL)


def load_native(owner: object, data: bytes) -> None:
    """Load a `state_dict` that `torch.save` wrote. If it does not fit, the module stays as it was."""
    if not isinstance(owner, nn.Module):
        raise CheckpointError("these bytes hold a torch module's weights, and the model is no torch module")
    before = copy.deepcopy(owner.state_dict())
    try:
        owner.load_state_dict(torch.load(io.BytesIO(data), map_location="cpu", weights_only=True))
    except (RuntimeError, EOFError, pickle.UnpicklingError) as error:
        owner.load_state_dict(before)
        raise CheckpointError(f"the saved weights do not fit {type(owner).__name__}: {error}") from error


def find_parts(owner: object) -> dict[str, object] | None:
    if not isinstance(owner, nn.Module):
        return None
    parts: dict[str, object] = {}
    is_plain = all(map(_is_ordinary, (*owner.parameters(), *owner.buffers())))
    for name, module in owner.named_modules():
        is_plain = (
            is_plain
            and not _has_own_protocol(cast(type, type(module)))
            and not internals.has_state_dict_hooks(module)
        )
        if guest := hosted_model(module):
            parts |= {f"{_clean(name)}.host": HostKeeper(module.refresh), f"{_clean(name)}.model": guest}
        elif module is not owner and len(state_pieces(module)) > 1:  # It is also a Keras layer.
            parts[_clean(name)] = module
    return parts if is_plain else {"": StateDictKeeper(owner), **parts}
