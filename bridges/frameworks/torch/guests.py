"""torch's modules: their weights, and what is known about their code."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from bridges.arrays import trees
from bridges.autodiff.weights import Weight
from bridges.frameworks.torch import internals
from bridges.frameworks.torch.weights import TorchBuffer, TorchWeight
from bridges.models.guest import Guest, Inputs, Mode, Outputs, owner_of
from bridges.models.isolation.locks import lock_of
from bridges.models.isolation.modules import IS_TRAINING, Library, ModuleTree
from bridges.models.isolation.replicas import Replica, flags_off_the_model, needs_original, rebound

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
# Their state lies in C++ objects, which are bound to the user's own parameters.
_BOUND_TO_THEIR_PARAMETERS = ("torch.distributed", "torch.nn.parallel", "torch.jit", "bridges.")


def _can_replicate(module: nn.Module) -> bool:
    return not any(cls.__module__.startswith(_BOUND_TO_THEIR_PARAMETERS) for cls in type(module).__mro__)


def _derived(module: nn.Module) -> Sequence[str]:
    """Return the attributes that recurrent layers, pruning and the hooks of `weight_norm` compute."""
    hooks = vars(module).get(internals.PRE_HOOKS, {}).values()
    own = (hook for hook in hooks if type(hook).__module__.startswith("torch.nn.utils"))
    names = [name for hook in own for name in vars(hook).values() if type(name) is str]
    return (*names, *internals.FLAT_WEIGHTS) if isinstance(module, nn.RNNBase) else names


LIBRARY = Library(nn.Module, internals.CHILDREN, internals.WEIGHTS, internals.HOOKS, _can_replicate, _derived)


class ModuleGuest(Guest):
    """A module, or one of its methods.

    Attributes:
        places: For each weight, the tables that hold it: a module's index, the table's name and its own.
        is_stock: Whether only torch's own layers run, with no hooks.
        recurrent: The indices of the recurrent layers.
    """

    builds_by_calling = True

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._has_lazy = False
        self._weights: dict[str, Weight] = {}
        self.lock = lock_of(self.owner)
        self._read()

    def _read(self) -> None:
        tree = ModuleTree(self.owner, LIBRARY)
        named = list(self.owner.named_parameters())
        has_lazy = any(is_lazy(tensor) for _, tensor in (*named, *self.owner.named_buffers()))
        weights: dict[str, Weight] = {name: TorchWeight.of(p) for name, p in named if not is_lazy(p)}
        places: dict[Weight, list[tuple[int, str, str]]] = {}
        parameters, buffers = internals.WEIGHTS
        for prefix, module in self.owner.named_modules():
            index = tree.index.get(id(module), 0)  # A host lists the module that it stands for.
            for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
                if not is_lazy(parameter):
                    places.setdefault(TorchWeight.of(parameter), []).append((index, parameters, name))
            for name, buffer in module.named_buffers(recurse=False):
                if not is_lazy(buffer) and buffer.layout is torch.strided and not buffer.is_quantized:
                    weight = weights[f"{prefix}.{name}".lstrip(".")] = TorchBuffer.of(module, name)
                    weight.is_saved = internals.is_persistent(module, name)
                    places[weight] = [(index, buffers, name)]
        # torch.compile wraps a module, but its checkpoints should fit the plain one.
        weights = {name.replace(f"{internals.COMPILED}.", ""): weight for name, weight in weights.items()}
        # A lazy module turns itself into another, which a replica would do in vain.
        was_lazy = self._has_lazy and not has_lazy
        stays_in_place = has_lazy or (self.lock.is_run_in_place and not was_lazy)
        self.lock.is_run_in_place = stays_in_place or needs_original(tree)
        if self.lock.is_run_in_place and not has_lazy:
            # A hosted model may run on torch's backward thread, while its caller holds the lock.
            hosts = (module for module in tree.modules if type(module).__module__.startswith("bridges."))
            hosted = {id(module) for host in hosts for module in host.modules()}
            self.lock.cover([module for module in tree.modules if id(module) not in hosted])
        self.is_stock = not tree.has_hooks and all(
            type(module).__module__.startswith("torch.nn.modules") and "forward" not in vars(module)
            for module in tree.modules
        )
        self.may_gain_weights = not self.is_stock
        self.may_draw = not self.is_stock or any(map(_draws, tree.modules))
        self.recurrent = [
            index for index, module in enumerate(tree.modules) if isinstance(module, nn.RNNBase)
        ]
        self._layers = list(_in_order(self.model))
        self._spares_inputs = _spares_inputs(self.model) is True
        self.places, self._has_lazy = places, has_lazy
        self._weights = self._weights if weights == self._weights else weights
        self.tree = tree

    def weights(self) -> Mapping[str, Weight]:
        # Watching the modules' tables is many times faster than `named_parameters()` at each call.
        if self._has_lazy or self.tree.has_changed():
            self._read()
        return self._weights

    def is_in_training(self) -> bool:
        return bool(self.owner.training)

    def is_built(self) -> bool:
        return self.was_built or not self._has_lazy

    def build(self, inputs: Inputs) -> None:
        inputs = trees.map_leaves(lambda x: x.clone() if torch.is_tensor(x) else x, inputs)
        with torch.no_grad():
            self(inputs, Mode(False))
        self.was_built = True

    def __call__(self, inputs: Inputs, mode: Mode) -> Outputs:
        """Call the module in a mode, on its own weights, under whatever autograd or tracer is on."""
        tree = self.tree
        flags = flags_off_the_model(tree, mode.training, tuple(map(IS_TRAINING, tree.modules)))
        if flags is not None and tree.is_replicable and not self.lock.is_run_in_place:
            return self.call_on(Replica(tree, flags, ()).modules[0], inputs)
        self.lock.is_run_in_place = True
        return self.lock.running.run(
            None, lambda: self.call_on(self.owner, inputs), lambda: tree.switch(mode.training)
        )

    def call_on(self, root: Any, inputs: Inputs) -> Outputs:
        """Call the module, or a view or replica of it, in the mode that it is in."""
        model = root if self.model is self.owner else rebound(self.model, root)
        if inputs.masks:
            return _skipping_padding(model, inputs)
        return Outputs(model(*inputs.args, **inputs.kwargs))

    def set_trainable(self, weight: Weight, trainable: bool) -> None:
        weight.holder.requires_grad_(trainable)

    def writes_inputs(self) -> bool:
        return not self._spares_inputs or any(internals.global_hooks)

    def entry_point(self) -> Callable[..., Any]:
        model = getattr(self.model, internals.COMPILED, self.model)
        return getattr(model, "forward", model)  # type: ignore[no-any-return]

    def clone(self, memo: dict[int, Any]) -> Self:
        twin = copy.deepcopy(self.model, memo)
        for parameter in owner_of(twin).parameters():
            if not parameter.is_leaf:  # TorchScript copies under autograd.
                parameter.detach_().requires_grad_()
        return type(self)(twin)

    # Padding

    @property
    def time_major(self) -> bool:  # type: ignore[override]
        first: Any = self._layers[0] if self._layers else None
        first = first.layers[0] if type(first) is nn.TransformerEncoder else first
        return getattr(getattr(first, "self_attn", first), "batch_first", True) is False

    def _takes_a_mask(self) -> bool:
        takers = (*_RECURRENT, nn.TransformerEncoder, nn.TransformerEncoderLayer)
        return type(self.model) in takers and not self.time_major

    def takes_masks(self, mode: Mode) -> bool:
        return mode.padded and self._takes_a_mask()

    def ignores_padding(self) -> bool:
        return self._takes_a_mask() or all(
            type(layer) in _STEP_BY_STEP or (type(layer) is nn.LayerNorm and len(layer.normalized_shape) == 1)
            for layer in self._layers
        )


def _skipping_padding(model: nn.Module, inputs: Inputs) -> Outputs:
    x, *rest = inputs.args
    mask: Any = inputs.masks[0]
    if not isinstance(model, _RECURRENT):
        return Outputs(model(x, *rest, src_key_padding_mask=~mask, **inputs.kwargs))
    packed = pack_padded_sequence(x, mask.sum(1).cpu(), batch_first=True, enforce_sorted=False)
    y, state = model(packed, *rest, **inputs.kwargs)
    steps = pad_packed_sequence(y, batch_first=True, total_length=x.shape[1])[0]
    return Outputs((steps, state), None, (mask, *[None] * (len(state) if isinstance(state, tuple) else 1)))


def _draws(layer: nn.Module) -> bool:
    """Whether one of torch's own layers may draw random numbers, or call a function that might."""
    is_random = any(word in type(layer).__name__ for word in ("Dropout", "RReLU", "Fractional"))
    return is_random or hasattr(layer, "dropout") or any(map(callable, vars(layer).values()))


def _in_order(module: Any) -> Iterator[Any]:
    if type(module) is nn.Sequential:
        for child in module:
            yield from _in_order(child)
    else:
        yield module


def _spares_inputs(module: Any) -> bool | None:
    """Whether the module is certain not to write to its input. None means that it hands on a view of it."""
    if type(module) not in (nn.Sequential, *_VIEWING, *_COMPUTING):
        return False
    parts = [module] if type(module) is nn.Sequential else module.modules()
    if any("forward" in vars(part) or any(map(vars(part).get, internals.HOOKS)) for part in parts):
        return False
    if type(module) is nn.Sequential:
        return next((answer for answer in map(_spares_inputs, module) if answer is not None), None)
    return None if type(module) in _VIEWING else True
