"""Keras's variables, which hold an array of the backend."""

from typing import Any

import keras

from bridges.arrays.framework import Array, Arrays
from bridges.arrays.registry import arrays_of


class KerasArrays(Arrays):
    name = "keras"
    # `keras.Variable` derives from the backend's class, and layers make instances of that one.
    types = (keras.Variable, *keras.Variable.__bases__[:1], keras.KerasTensor)
    is_holder = True
    datasets = (keras.utils.PyDataset,)

    def plain(self, x: Any) -> Array:
        if isinstance(x, keras.KerasTensor):
            raise self.refuse(
                "a symbolic tensor", "To use another framework as a layer, see bridges.as_keras"
            )
        value = x.value
        backend = arrays_of(value)
        # A backend's variable is marked when it is read, and a tracer is refused then.
        return backend.mark_variable(value) if backend and backend.has_shortcuts(type(value)) else value

    def seed(self, seed: int) -> None:
        keras.utils.set_random_seed(seed)


ARRAYS = KerasArrays()
