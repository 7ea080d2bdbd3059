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
from bridges.models.model import Model
from bridges.models.plans import Signature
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
    _measure(model, args, kwargs)
    return _measure(model, args, kwargs)


class _ShapeObserver:
    def __init__(self) -> None:
        self.shapes: dict[str, Any] = {}

    def stage(self, label: str, model: Model, args: Any, kwargs: Any, y: Any) -> None:
        self.shapes[label] = trees.map_leaves(lambda leaf: leaf.shape if type(leaf) is Value else None, y)

    def guest(self, *details: Any) -> None:
        pass

    def operation(self, *details: Any, **attributes: Any) -> None:
        pass


def _measure(model: Model, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Profile:
    shims = [stage for _, stage in model.walk() if isinstance(stage, Shim)]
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

    # The pass has state and random numbers of its own, so the model's stay as they are.
    plan, observer = model.plan(Signature(training=True, records=True, state=())), _ShapeObserver()
    gradients = {weight: weight.gradient for weight in model.weights().values()}
    try:
        with record_transfers() as log:
            done = plan((), (), 0, args, kwargs, watcher=watch, observer=observer)
            done.deliver()
            derivative = done.derivative
            derivative.watcher = watch
            ones = [slot and constant(1, slot).array for slot in derivative.results]
            derivative.vjp(done.structure.unflatten(ones[:-1]), 1.0, retain=False)
    finally:  # A custom stage stores the gradients of the models that it uses.
        for weight, gradient in gradients.items():
            weight.gradient = gradient
    for name, shape in observer.shapes.items():
        stages[name].shape = shape
    return Profile(list(stages.values()), log)
