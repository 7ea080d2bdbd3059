"""The arrays of a checkpoint, on their way between a file and a model."""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

from bridges.arrays.dtypes import DType
from bridges.arrays.framework import Array
from bridges.arrays.memory import HostArray
from bridges.arrays.registry import framework_named
from bridges.autodiff.values import as_value, to_host
from bridges.autodiff.weights import Weight
from bridges.errors import BridgesError, CheckpointError
from bridges.models.model import Model
from bridges.models.shim import Shim

Change = Callable[[], object]


class Entry(NamedTuple):
    """An array that is fetched only when it is needed, so that few are in memory at once."""

    shape: tuple[int, ...]
    dtype: DType
    read: Callable[[], HostArray]

    @classmethod
    def of_array(cls, array: Array) -> "Entry":
        value = as_value(array)
        return cls(value.shape, value.dtype, lambda: to_host(value))

    @classmethod
    def of_weight(cls, weight: Weight) -> "Entry":
        return cls(weight.shape, weight.dtype, lambda: to_host(as_value(weight.read())))

    def fit(self, weight: Weight, dtype: DType) -> Array:
        """Return the array in the weight's framework and on its device."""
        array = as_value(self.read()).to(weight.arrays, weight.device, dtype)
        move = _own_memory_for(weight.arrays.name)
        return move(array) if move else array


@functools.cache
def _own_memory_for(name: str) -> Callable[[Array], Array] | None:
    framework = framework_named(name)
    return getattr(framework.load("state"), "in_own_memory", None) if framework.has("state") else None


def under(entries: Mapping[str, Entry], prefix: str) -> dict[str, Entry]:
    return {name.removeprefix(prefix): entry for name, entry in entries.items() if name.startswith(prefix)}


def check_fit(entry: Entry | None, label: str, weight: Weight, dtype: DType) -> None:
    if entry is None:
        raise CheckpointError(f"the checkpoint has no entry {label}. Was it saved with other settings?")
    if entry.shape != weight.shape:
        raise CheckpointError(
            f"the entry {label} has shape {entry.shape}, but the model needs {weight.shape}"
        )
    if entry.dtype != dtype:
        try:
            entry.fit(weight, dtype)
        except BridgesError as error:
            raise CheckpointError(f"the entry {label} does not fit: {error}") from error


def shims_of(model: Model) -> dict[str, Shim]:
    """Return each shim once, by the prefix under which its entries are stored."""
    prefixes: dict[Shim, str] = {}
    for prefix, stage in model.walk():
        if isinstance(stage, Shim):
            prefixes.setdefault(stage, prefix)
    return {prefix: shim for shim, prefix in prefixes.items()}
