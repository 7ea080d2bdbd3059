"""Keras's variables, which hold an array of the backend."""

from typing import Any

import keras

from bridges.arrays.framework import Array, Arrays


class KerasArrays(Arrays):
    name = "keras"
    # `keras.Variable` derives from the backend's class, and layers make instances of that one.
    types = (keras.Variable, *keras.Variable.__bases__[:1], keras.KerasTensor)
    is_holder = True

    def plain(self, x: Any) -> Array:
        if isinstance(x, keras.KerasTensor):
            raise self.refuse(
                "a symbolic tensor", "To use another framework as a layer, see bridges.as_keras"
            )
        return x.value

    def seed(self, seed: int) -> None:
        keras.utils.set_random_seed(seed)


ARRAYS = KerasArrays()
