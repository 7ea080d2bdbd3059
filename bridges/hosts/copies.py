"""Keeps a host's own copy of a weight in step, where the host's arrays are immutable and cannot share it.

The guest's weight is the truth. The host passes each of its writes on, and compares before it uses its copy.
"""

import functools
import zlib
from collections.abc import Iterable, Sequence

import numpy as np

from bridges.arrays.framework import Array, Arrays
from bridges.arrays.routes import route_between
from bridges.arrays.transfers import open_logs
from bridges.autodiff.values import Value, to_host
from bridges.autodiff.weights import Weight
from bridges.models.isolation.locks import with_locks
from bridges.models.model import Model

_BITS = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
_any = np.logical_or.reduce


def checksum(array: Array, arrays: Arrays) -> int:
    """Stand in for a copy that a host has given away, and that would be too large to keep."""
    values = np.ascontiguousarray(to_host(Value(array, arrays)))
    return zlib.crc32(values.reshape(-1).view(np.uint8).data)


class Copier:
    """Copies between the weights of one model and the arrays of one host."""

    def __init__(self, model: Model, host: Arrays) -> None:
        self.host = host
        self.locks = [stage.lock for _, stage in model.walk() if stage.lock]

    def read(self, weight: Weight) -> Array:
        """Return a new copy of the weight."""
        return with_locks(self.locks, functools.partial(self._copy, weight), writes=False)

    def changed(self, weights: Sequence[Weight], copies: Iterable[Array]) -> list[Weight]:
        """Return the weights that are not known to equal their copies in every bit."""
        return with_locks(self.locks, functools.partial(self._compare, weights, copies), writes=False)

    def write(self, weights: Sequence[Weight], copies: Iterable[Array]) -> None:
        # This may run on a thread of the host's, so it must not wait for a lock that its caller can hold.
        with_locks(self.locks, functools.partial(self._write, weights, copies), writes=False)

    def _copy(self, weight: Weight) -> Array:
        value, host = Value(weight.read(), weight.arrays), self.host
        why = "the host has its own copy of each weight"
        return value.to(host, host.home(value.device), host.narrowed(value.dtype), why)

    def _compare(self, weights: Sequence[Weight], copies: Iterable[Array]) -> list[Weight]:
        changed = []
        for weight, copy in zip(weights, copies):
            ours, theirs = self.host.quick_view(copy), weight.arrays.quick_view(weight.read())
            # Where there is no view, as on a GPU, a new copy is quicker than a comparison.
            if ours is None or theirs is None or ours.shape != theirs.shape:
                changed.append(weight)
                continue
            bits = _BITS.get(ours.itemsize) or ours.dtype
            if _any(ours.view(bits) != theirs.astype(ours.dtype, copy=False).view(bits), None):
                changed.append(weight)
        return changed

    def _write(self, weights: Sequence[Weight], copies: Iterable[Array]) -> None:
        for weight, copy in zip(weights, copies):
            shared = None
            if weight.writes_in_place and not open_logs:
                shared = route_between(type(copy), self.host, weight.arrays)(copy)  # type: ignore[arg-type]
            if shared is None:
                why = None if weight.writes_in_place else "the host may reuse its memory"
                shared = Value(copy, self.host).to(weight.arrays, weight.device, weight.dtype, why)
            weight.write(shared)
