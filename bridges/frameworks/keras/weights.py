"""Keras 3's variables, as weights of the backend."""

from collections.abc import Iterable
from typing import Any

import keras

from bridges.arrays.registry import framework_named
from bridges.autodiff.weights import Weight
from bridges.frameworks.keras.arrays import ARRAYS


def is_part(node: Any) -> bool:
    return isinstance(node, keras.Layer | keras.random.SeedGenerator | keras.regularizers.Regularizer)


def find_weights(found: dict[str, Any]) -> dict[str, Weight]:
    """Handles for the Keras variables among a model's parts."""
    parts: Iterable[Any] = found.values()
    # `trainable` cannot tell a frozen parameter from a running statistic.
    parameters = {id(v) for part in parts if isinstance(part, keras.Layer) for v in part._trainable_variables}
    generators = {id(part.state) for part in parts if isinstance(part, keras.random.SeedGenerator)}
    backend = framework_named(keras.backend.backend()).load("weights")
    weights = {}
    for path, variable in found.items():
        if isinstance(variable, ARRAYS.types) and not isinstance(variable, keras.KerasTensor):
            weight = weights[path] = backend.weight_for_variable(variable)
            weight.is_parameter = id(variable) in parameters or variable.trainable
            weight.is_seed = id(variable) in generators
            weight.switch = variable
    return weights
