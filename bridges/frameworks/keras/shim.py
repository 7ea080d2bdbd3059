"""A Keras model runs on the shim of its backend."""

from typing import Any

import keras

from bridges.arrays.registry import framework_named
from bridges.errors import NotAModelError
from bridges.models.model import Model


def is_model(candidate: Any) -> bool:
    return isinstance(candidate, keras.Layer)


def wrap(model: Any, **options: Any) -> Model:
    backend = keras.backend.backend()
    if backend not in ("tensorflow", "torch", "jax"):
        raise NotAModelError(
            f"Keras's {backend} backend has no gradients. Set KERAS_BACKEND to tensorflow, torch or jax"
        )
    return framework_named(backend).load("shim").wrap(model, **options)  # type: ignore[no-any-return]
