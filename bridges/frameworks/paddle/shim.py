"""Paddle's autograd behind the contract."""

import json
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import paddle

from bridges.arrays.framework import Array
from bridges.arrays.memory import HostArray
from bridges.autodiff.tape import Gradients, Pullback
from bridges.autodiff.weights import SavedValues, Weight
from bridges.errors import UnsupportedOperationError
from bridges.frameworks.paddle import internals
from bridges.frameworks.paddle.arrays import ARRAYS
from bridges.models.calls import Call, Result
from bridges.models.guest import Guest, Mode, Outputs, mode_at, owner_of
from bridges.models.isolation.locks import lock_of
from bridges.models.isolation.modules import IS_TRAINING, Library, ModuleTree
from bridges.models.isolation.reachable import undoing_writes
from bridges.models.isolation.replicas import (
    Replica,
    flags_off_the_model,
    needs_original,
    on_view,
    rebound,
    take_back,
)
from bridges.models.shim import Shim

# Two backward passes through one parameter at once crash Paddle.
_one_backward = threading.RLock()


class PaddleWeight(Weight):
    arrays = ARRAYS

    @property
    def trainable(self) -> bool:
        return not self.holder.stop_gradient

    def read(self) -> Array:
        # A detached tensor would follow `bind`; a view does not.
        return (
            self.holder.detach().view(self.holder.shape)
            if self.holder.ndim
            else self.holder.detach().reshape([])
        )

    def bind(self, array: Array) -> None:
        self.holder.data = array

    def write(self, array: Array) -> None:
        ARRAYS.fill(ARRAYS.view(self.holder.detach()), array)


def _can_replicate(layer: paddle.nn.Layer) -> bool:
    # A recurrent layer packs its parameters into one array of its own.
    return not isinstance(layer, paddle.nn.layer.rnn.RNNBase) and not type(layer).__module__.startswith(
        ("paddle.distributed", "paddle.jit")
    )


LIBRARY = Library(paddle.nn.Layer, internals.CHILDREN, internals.WEIGHTS, internals.HOOKS, _can_replicate)


class LayerGuest(Guest):
    """A layer, or one of its methods.

    Attributes:
        places: For each weight, the tables that hold it: a layer's index, the table's name and its own.
    """

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.lock = lock_of(self.owner)
        self._read()

    def _read(self) -> None:
        tree = ModuleTree(self.owner, LIBRARY)
        weights: dict[str, Weight] = {}
        for name, tensor in self.owner.named_parameters():
            weights[name] = PaddleWeight.of(tensor)
            weights[name].is_parameter = name.rpartition(".")[2] not in internals.STATISTICS
        for name, tensor in self.owner.named_buffers():
            weights[name] = PaddleWeight.of(tensor)
            weights[name].is_parameter = False
        self.places: dict[Weight, list[tuple[int, str, str]]] = {weight: [] for weight in weights.values()}
        for index, layer in enumerate(tree.modules):
            for table in LIBRARY.weights:
                for name, tensor in vars(layer)[table].items():
                    if tensor is not None:
                        self.places[PaddleWeight.of(tensor)].append((index, table, name))
        if needs_original(tree):
            self.lock.cover(tree.modules)
        self._weights, self.tree = weights, tree

    def weights(self) -> Mapping[str, Weight]:
        if self.tree.has_changed():
            self._read()
        return self._weights

    def is_in_training(self) -> bool:
        return bool(self.owner.training)

    def layer_names(self) -> Mapping[str, str | None] | None:
        is_switchable = self.tree.is_replicable and not self.lock.is_run_in_place
        return dict.fromkeys(path for path, _ in self.owner.named_sublayers()) if is_switchable else None

    def overridden(self, flags: tuple[bool, ...], mode: Mode) -> tuple[bool, ...]:
        """Return the layers' flags, with those that a host has put in eval mode."""
        layers = self.owner.named_sublayers(include_self=True)
        in_eval = {id(layer) for path, layer in layers if mode_at(path, mode.overrides) is False}
        return tuple(flag and id(layer) not in in_eval for flag, layer in zip(flags, self.tree.modules))

    def set_trainable(self, weight: Weight, trainable: bool) -> None:
        weight.holder.stop_gradient = not trainable

    def entry_point(self) -> Callable[..., Any]:
        return getattr(self.model, "forward", self.model)  # type: ignore[no-any-return]


class PaddlePullback(Pullback):
    arrays = ARRAYS

    def __init__(self, outputs: list[Any], sources: list[Any], saved: SavedValues) -> None:
        self.outputs = [y if isinstance(y, paddle.Tensor) and not y.stop_gradient else None for y in outputs]
        self.sources, self.saved = sources, saved

    def __call__(self, cotangents: Gradients, wanted: Sequence[bool], retain: bool) -> Gradients:
        return [None if g is None else g.detach() for g in self._pull(cotangents, wanted, retain, False)]

    def differentiate(self, cotangents: Gradients, wanted: Sequence[bool]) -> tuple[Gradients, Pullback]:
        given = [None if array is None else _leaf(array) for array in cotangents]
        gradients = self._pull(given, wanted, True, True)
        second = PaddlePullback(gradients, self.sources + given, self.saved)
        return [None if g is None else g.detach() for g in gradients], second

    def check(self) -> None:
        self.saved.check()

    def _pull(self, cotangents: Gradients, wanted: Sequence[bool], retain: bool, create: bool) -> Gradients:
        self.check()
        pairs = [(y, dy) for y, dy in zip(self.outputs, cotangents) if y is not None and dy is not None]
        if not pairs or not any(wanted):
            return [None] * len(wanted)
        wanted = [flag and not source.stop_gradient for source, flag in zip(self.sources, wanted)]
        sources = [source for source, flag in zip(self.sources, wanted) if flag]
        with _one_backward, paddle.set_grad_enabled(True):
            # Paddle refuses an output that is there twice, or that is also a source.
            outputs, arrays = [y * 1 for y, _ in pairs], [dy for _, dy in pairs]
            found = iter(paddle.grad(outputs, sources, arrays, retain, create, allow_unused=True))
        return [next(found) if flag else None for flag in wanted]


def _leaf(x: Array) -> Array:
    x = x.detach()
    x.stop_gradient = False
    return x


class _GlobalGenerator:
    def read(self) -> Any:
        return paddle.get_rng_state("cpu")[0].__getstate__()

    def write(self, state: Any) -> None:
        cls: Any = type(paddle.get_rng_state("cpu")[0])
        restored = cls.__new__(cls)
        restored.__setstate__(state)
        paddle.set_rng_state([restored], "cpu")

    def seed(self, seed: int) -> None:
        paddle.seed(seed)


class PaddleShim(Shim):
    """A Paddle layer, one of its methods, or a function of tensors."""

    arrays = ARRAYS
    has_mixed_precision = False  # Paddle's autocast does nothing on the CPU.
    isolates = True
    global_generators = (_GlobalGenerator(),)

    def guest_for(self, model: Any) -> Guest:
        return LayerGuest(model) if is_model(owner_of(model)) else Guest(model)

    def execute(self, call: Call) -> Result | None:
        guest = self.guest
        if call.is_trial:
            with undoing_writes([guest.model], is_model):
                own = {weight: weight.read() for weight in guest.weights().values()}
                return self.execute(call._replace(values=own | call.values, is_trial=False))
        if not isinstance(guest, LayerGuest):
            return self._run(call, guest.model, {})
        tree, training = guest.tree, call.mode.training
        before = tuple(map(IS_TRAINING, tree.modules))
        flags = flags_off_the_model(tree, training, before) if tree.is_replicable else None
        if call.mode.overrides:
            if flags is None or self.lock.is_run_in_place:
                raise UnsupportedOperationError(f"{self.name} takes one mode for all of its layers")
            flags = guest.overridden(flags, call.mode)
        if flags is None or self.lock.is_run_in_place:
            return self.in_place(
                call, lambda call: self._run(call, guest.model, {}), lambda: tree.switch(training)
            )
        if not call.values and not any(tree.links):
            if flags == before:
                return self._run(call, guest.model, {})
            return on_view(tree, flags, lambda root: self._run(call, rebound(guest.model, root), {}))

        # Paddle counts no writes, so a layer that writes to its weights must get copies.
        tensors = {weight: array.detach().clone() for weight, array in call.values.items()}
        for weight in tensors:
            tensors[weight].stop_gradient = weight not in call.weights
        replica = Replica(
            tree, flags, [(*place, x) for weight, x in tensors.items() for place in guest.places[weight]]
        )
        result = self._run(call, rebound(guest.model, replica.modules[0]), tensors)
        call.values.update({weight: x.detach() for weight, x in tensors.items() if not weight.is_parameter})
        given = {place: weight for weight in tensors for place in guest.places[weight]}
        for index, table, name, value in replica.writes():
            if (index, table, name) not in given:
                replica.write_back(index, table, name, value)
            elif not given[index, table, name].is_parameter:
                call.values[given[index, table, name]] = value.detach()
        take_back(tree, replica.modules, ((x, weight.holder) for weight, x in tensors.items()))
        return result

    def _run(self, call: Call, model: Callable[..., Any], tensors: Mapping[Weight, Array]) -> Result:
        records = bool(call.tracked or call.weights)
        with paddle.set_grad_enabled(records):
            leaves, sources = list(call.leaves), [_leaf(call.leaves[index]) for index in call.tracked]
            for index, source in zip(call.tracked, sources):
                leaves[index] = source.clone()  # A leaf may not be written in place.
            inputs = call.structure.unflatten(leaves)
            outputs, structure = Outputs(model(*inputs.args, **inputs.kwargs)).flatten()
        if not records:
            return Result(outputs, structure)
        sources += [tensors.get(weight, weight.holder) for weight in call.weights]
        own = SavedValues(weight for weight in call.parameters if weight not in tensors)
        return Result(outputs, structure, PaddlePullback(outputs, sources, own))

    def random_state(self) -> dict[str, HostArray]:
        return {"cpu": np.frombuffer(json.dumps(_GlobalGenerator().read()).encode(), "uint8")}

    def set_random_state(self, state: Mapping[str, HostArray]) -> None:
        if "cpu" in state:
            _GlobalGenerator().write(tuple(json.loads(state["cpu"].tobytes())))


def is_model(candidate: Any) -> bool:
    return isinstance(candidate, paddle.nn.Layer)


wrap = PaddleShim
