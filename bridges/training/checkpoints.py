"""`save` and `load`. The entries of a checkpoint are described in docs/checkpoints.md."""

import functools
import os
from collections.abc import Callable, Mapping
from typing import IO, Any

import numpy as np

from bridges.arrays.memory import HostArray
from bridges.autodiff.values import Value, as_value, to_host
from bridges.autodiff.weights import Weight
from bridges.errors import ArgumentError, BridgesError, CheckpointError
from bridges.models.model import Model
from bridges.models.shim import Shim
from bridges.models.wrap import wrap_to_update
from bridges.training.optimizers import Optimizer, parameters_of

File = str | os.PathLike[str] | IO[bytes]
Entries = dict[str, HostArray]


def save(model: Any, file: File, *, optimizer: Optimizer | None = None) -> None:
    """Write a model's parameters and state to a path or a binary file.

    With `optimizer`, its state and that of the random generators are saved too, so that training can
    resume exactly.
    """
    from bridges.training import archive  # slow to import

    model = _model_of(model, optimizer)
    weights = {name: weight for name, weight in model.weights().items() if weight.is_saved}
    shims = _shims(model)
    for prefix, shim in shims.items():
        if not shim.guest.is_built():
            raise CheckpointError(
                f"stage {prefix}{shim.name} has no weights yet. Call the model once before saving"
            )
    entries = {f"weights/{name}": weight.read() for name, weight in weights.items()}
    description: dict[str, Any] = {}
    if optimizer is not None:
        description = {"optimizer": type(optimizer).__name__, "steps": optimizer.steps}
        for name, weight in weights.items():
            if state := optimizer.states.get(weight):
                entries[f"step/{name}"] = np.array(state.step)
                entries |= {f"{slot}/{name}": held.read() for slot, held in state.slots.items()}
            if weight in optimizer.averaged:
                entries[f"average/{name}"] = optimizer.averaged[weight]
        for prefix, shim in shims.items():
            entries |= {f"random/{prefix}/{name}": state for name, state in shim.random_state().items()}
            if shim.loss_scale:
                entries[f"scale/{prefix}"] = np.array([shim.loss_scale.scale, shim.loss_scale.clean_passes])
            if native := optimizer.natives.get(shim):
                own = native.state(parameters_of(shim))
                entries |= {f"native/{prefix}/{name}": array for name, array in own.items()}
    archive.write(file, {name: to_host(as_value(array)) for name, array in entries.items()}, description)


def load(model: Any, file: File, *, optimizer: Optimizer | None = None) -> None:
    """Read what `save` wrote into a model of the same structure. A file that does not fit changes nothing.

    A stage that has no weights yet takes its part at its first call.
    """
    from bridges.training import archive  # slow to import

    model = _model_of(model, optimizer)
    entries, description = archive.read(file)
    if optimizer is not None and description.get("optimizer") != type(optimizer).__name__:
        held = f"the state of {description['optimizer']}" if description else "no optimizer"
        raise CheckpointError(
            f"the checkpoint holds {held}, not of {type(optimizer).__name__}. Leave optimizer= out to load "
            "the weights alone"
        )
    shims = _shims(model)
    waiting = {prefix: shim for prefix, shim in shims.items() if not shim.guest.is_built()}
    later = tuple(waiting)
    weights = {name: weight for name, weight in model.weights().items() if not name.startswith(later)}
    names = [name for name in _under(entries, "weights/") if not name.startswith(later)]
    commit = _plan(entries, weights, names, optimizer)
    for prefix, shim in shims.items():
        if prefix not in waiting:
            _load_native(entries, prefix, shim, optimizer)
    commit()

    for prefix, shim in waiting.items():
        own = {name: array for name, array in entries.items() if name.partition("/")[2].startswith(prefix)}
        shim.on_built = functools.partial(_load_when_built, own, model, prefix, shim, optimizer)
    if optimizer is not None:
        optimizer.steps = int(description["steps"])
        for prefix, shim in shims.items():
            shim.set_random_state(_under(entries, f"random/{prefix}/"))
            if shim.loss_scale and f"scale/{prefix}" in entries:
                scale, passes = entries[f"scale/{prefix}"]
                shim.loss_scale.scale, shim.loss_scale.clean_passes = float(scale), int(passes)


def _model_of(model: Any, optimizer: Optimizer | None) -> Model:
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        raise ArgumentError("optimizer= takes bridges' own. Give a framework's to wrap(model, optimizer=...)")
    if optimizer is not None and isinstance(optimizer.model, Shim) and optimizer.model.guest.model is model:
        return optimizer.model
    return wrap_to_update(model)


def _shims(model: Model) -> dict[str, Shim]:
    prefixes: dict[Shim, str] = {}
    for prefix, stage in model.walk():
        if isinstance(stage, Shim):
            prefixes.setdefault(stage, prefix)
    return {prefix: shim for shim, prefix in prefixes.items()}


def _under(entries: Entries, prefix: str) -> Entries:
    return {name.removeprefix(prefix): array for name, array in entries.items() if name.startswith(prefix)}


def _load_when_built(
    entries: Entries, model: Model, prefix: str, shim: Shim, optimizer: Optimizer | None
) -> None:
    weights = {name: weight for name, weight in model.weights().items() if name.startswith(prefix)}
    commit = _plan(entries, weights, list(_under(entries, "weights/")), optimizer)
    _load_native(entries, prefix, shim, optimizer)
    commit()


def _load_native(entries: Entries, prefix: str, shim: Shim, optimizer: Optimizer | None) -> None:
    if optimizer is not None and shim in optimizer.natives:
        optimizer.natives[shim].load(parameters_of(shim), _under(entries, f"native/{prefix}/"))


def _plan(
    entries: Entries, weights: Mapping[str, Weight], names: list[str], optimizer: Optimizer | None
) -> Callable[[], None]:
    """Check and convert every entry for `weights`. Nothing changes until the result is called."""
    weights = {name: weight for name, weight in weights.items() if weight.is_saved}
    for name in names:
        if name not in weights:
            raise CheckpointError(f"the checkpoint has the entry {name!r}, but the model has no such weight")

    def take(kind: str, name: str) -> Any:
        weight, array = weights[name], entries.get(f"{kind}/{name}")
        label = repr(name) if kind == "weights" else f"{kind} of {name!r}"
        if array is None:
            raise CheckpointError(f"the checkpoint has no entry {label}. Was it saved with other settings?")
        if array.shape != weight.shape:
            raise CheckpointError(
                f"the entry {label} has shape {array.shape}, but the model needs {weight.shape}"
            )
        try:
            return as_value(array).to(
                weight.arrays, "cpu" if weight.arrays.reaches("cpu") else weight.device, weight.dtype
            )
        except BridgesError as error:
            raise CheckpointError(f"the entry {label} does not fit: {error}") from error

    values = {weight: take("weights", name) for name, weight in weights.items()}
    stepped = {name: weight for name, weight in weights.items() if optimizer and f"step/{name}" in entries}
    slots = {name: {slot: take(slot, name) for slot in optimizer.rule.slots} for name in stepped if optimizer}
    averages = {
        weights[name]: take("average", name) for name in weights if optimizer and f"average/{name}" in entries
    }

    def placed(weight: Weight, array: Any) -> Any:
        return Value(array, weight.arrays).to(weight.arrays, weight.device)

    def commit() -> None:
        for weight, array in values.items():
            weight.write(placed(weight, array))
            weight.gradient = None
            if optimizer is not None:
                optimizer.forget(weight)
        if optimizer is not None:
            optimizer.averaged |= {weight: placed(weight, array) for weight, array in averages.items()}
            for name, weight in stepped.items():
                state = optimizer.state_of(weight)
                state.step = int(entries[f"step/{name}"])
                for slot, array in slots[name].items():
                    state.slots[slot].write(placed(weight, array))

    return commit
