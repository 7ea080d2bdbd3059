"""State that lies in memory of its own, and not in Python objects: arrays and NumPy's generators."""

import array
import pickle
from typing import Any

import numpy as np
from numpy.random import BitGenerator, Generator

BUFFERS = (np.ndarray, bytearray, array.array, memoryview)


class Buffer:
    """The bytes of an array, as they were when it was first seen."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self.before = self._read()
        # The bytes of such an array are addresses, so the objects must stay alive.
        self.objects = np.array(owner) if np.asarray(owner).dtype.hasobject else None

    def _read(self) -> tuple[tuple[int, ...], np.dtype[Any], bytes]:
        view = np.asarray(self.owner)
        return view.shape, view.dtype, view.tobytes()

    def has_changed(self) -> bool:
        return self._read() != self.before

    def restore(self) -> None:
        shape, dtype, data = self.before
        if isinstance(self.owner, bytearray):
            self.owner[:] = data
        elif isinstance(self.owner, array.array):
            self.owner[:] = array.array(self.owner.typecode, data)
        elif (view := np.asarray(self.owner)).flags.writeable and view.shape == shape:
            view[...] = np.frombuffer(data, dtype).reshape(shape) if self.objects is None else self.objects


class RandomState:
    """The state of one of NumPy's generators, as it was when it was last marked."""

    def __init__(self, generator: Any) -> None:
        self.owner: Any = generator.bit_generator if isinstance(generator, Generator) else generator
        self.mark()

    def mark(self) -> None:
        self.before = self._read()

    def _read(self) -> Any:
        is_legacy = isinstance(self.owner, np.random.RandomState)
        return self.owner.get_state(legacy=False) if is_legacy else self.owner.state

    def has_changed(self) -> bool:
        return pickle.dumps(self._read()) != pickle.dumps(self.before)  # A state may hold arrays.

    def restore(self) -> None:
        if isinstance(self.owner, np.random.RandomState):
            self.owner.set_state(self.before)
        else:
            self.owner.state = self.before


def is_generator(cls: type) -> bool:
    return issubclass(cls, Generator | np.random.RandomState | BitGenerator)
