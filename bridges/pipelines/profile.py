"""`profile`: where the time of one training pass goes."""

import dataclasses
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from bridges.arrays import trees
from bridges.arrays.devices import is_gpu
from bridges.arrays.transfers import TransferLog, record_transfers
from bridges.autodiff.cotangents import constant
from bridges.autodiff.values import Value
from bridges.autodiff.weights import bound, match
from bridges.models.model import Model
from bridges.models.run import Run
from bridges.models.shim import Shim
from bridges.models.wrap import wrap
from bridges.text import format_bytes, format_table


@dataclasses.dataclass
class StageProfile:
    """Times are in seconds, and include the crossings into the stage."""

    name: str
    shape: Any = None
    forward: float = 0.0
    backward: float = 0.0
    transfers: TransferLog = dataclasses.field(default_factory=TransferLog)


@dataclasses.dataclass
class Profile:
    stages: list[StageProfile]
    transfers: TransferLog

    def __str__(self) -> str:
        times = [
            (s.name, s.shape or "", f"{s.forward * 1e3:.3f}", f"{s.backward * 1e3:.3f}") for s in self.stages
        ]
        owners = {id(entry): stage.name for stage in self.stages for entry in stage.transfers}
        crossings = [
            (
                owners.get(id(entry), "(caller)"),
                entry.route,
                format_bytes(entry.nbytes),
                f"{entry.seconds * 1e3:.3f}",
                f"copied: {entry.reason}" if entry.copied else "shared",
            )
            for entry in self.transfers
        ]
        return "\n\n".join(
            (
                format_table(("stage", "output", "forward, ms", "backward, ms"), times),
                format_table(("into", "crossing", "size", "ms", "memory"), crossings),
            )
        )

    __repr__ = __str__


def profile(model: Any, /, *args: Any, **kwargs: Any) -> Profile:
    """Time one forward and backward pass, after one to warm up. The model is left as it was."""
    model = wrap(model)
    model(*args, **kwargs)
    shims = [stage for _, stage in model.walk() if isinstance(stage, Shim)]
    generators = [shim.random_state() for shim in shims]
    weights = model.weights()
    state = {name: weight.read() for name, weight in weights.items() if not weight.is_parameter}
    gradients = {weight: weight.gradient for weight in weights.values()}
    try:
        with bound(match(weights, state, "state is updated in place")):
            _measure(model, shims, args, kwargs)
            return _measure(model, shims, args, kwargs)
    finally:
        for shim, generator in zip(shims, generators):
            shim.set_random_state(generator)
        for weight, gradient in gradients.items():
            weight.gradient = gradient


def _measure(model: Model, shims: list[Shim], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Profile:
    stages: dict[str, StageProfile] = {}
    gpus = {(shim.arrays, shim.describe()[1]) for shim in shims if is_gpu(shim.describe()[1])}

    @contextmanager
    def watch(name: str, direction: str) -> Iterator[None]:
        stage = stages.setdefault(name, StageProfile(name))
        started = time.perf_counter()
        with record_transfers() as log:
            yield
        for arrays, device in gpus:
            arrays.waiter(device)()
        setattr(stage, direction, getattr(stage, direction) + time.perf_counter() - started)
        stage.transfers += log

    shapes: dict[str, Any] = {}
    with record_transfers() as log:
        done = model.perform(Run(True, []).but(watcher=watch, shapes=shapes), args, kwargs, True)
        vjp = done.vjp()
        done.deliver()
        vjp.watcher = watch
        vjp.pull([(slot, constant(1, slot)) for slot in vjp.derivative.results if slot], True, retain=False)
    for name, y in shapes.items():
        stages[name].shape = trees.map_leaves(lambda leaf: leaf.shape if type(leaf) is Value else None, y)
    return Profile(list(stages.values()), log)
