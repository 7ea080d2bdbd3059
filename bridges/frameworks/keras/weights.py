"""Keras 3's variables, as weights of the backend."""

from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import keras

from bridges.arrays.registry import framework_named
from bridges.autodiff.weights import Weight
from bridges.frameworks.keras import internals
from bridges.frameworks.keras.arrays import ARRAYS
from bridges.training.keepers import hosted_model


def is_part(node: Any) -> bool:
    if isinstance(node, keras.Metric):  # JAX can only update a variable that goes through its function.
        return bool(keras.backend.backend() == "jax")
    return isinstance(node, keras.Layer | keras.random.SeedGenerator | keras.regularizers.Regularizer)


def find_weights(found: Mapping[str, Any]) -> dict[str, Weight]:
    """Return handles for the Keras variables among a model's parts, and for those that its layers list."""
    parts = found.values()
    layers = [part for part in parts if isinstance(part, keras.Layer)]
    parameters = {id(v) for layer in layers for v in internals.own_parameters(layer)}
    generators = {id(part.state) for part in parts if isinstance(part, keras.random.SeedGenerator)}
    # Keras's own metrics are parts only on JAX, and a checkpoint must be the same on every backend.
    stock = (
        part for part in parts if isinstance(part, keras.Metric) and part.__module__.startswith("keras.")
    )
    metrics = {id(v) for metric in stock for v in metric.variables}
    # Only a layer with a `weights` of its own can list a variable that is in none of its attributes.
    listed = (v for layer in layers if type(layer).weights is not keras.Layer.weights for v in layer.weights)
    backend = framework_named(keras.backend.backend()).load("weights")
    weights = {}
    for path, variable in [
        *found.items(),
        *_hosted_variables(found),
        *((f"listed_weights.{i}", v) for i, v in enumerate(listed)),
    ]:
        if isinstance(variable, ARRAYS.types) and not isinstance(variable, keras.KerasTensor):
            weight = weights[path] = backend.weight_for_variable(variable)
            mirrored = getattr(variable, "weight", None)  # A hosted parameter stays one while it is frozen.
            is_hosted_parameter = isinstance(mirrored, Weight) and mirrored.is_parameter
            weight.is_parameter = id(variable) in parameters or variable.trainable or is_hosted_parameter
            weight.is_seed = id(variable) in generators
            weight.is_saved = id(variable) not in metrics
            weight.switch = variable
    return weights


def _hosted_variables(found: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Name the variables of `as_keras` layers after their guests' weights, as checkpoints have them."""
    for path, layer in found.items():
        if isinstance(layer, keras.Layer) and (guest := hosted_model(layer)):
            named = guest.weights().items()
            names = {id(key): name for name, weight in named for key in (weight, weight.switch)}
            for variable in layer.weights:
                if name := names.get(id(getattr(variable, "weight", variable))):
                    yield f"{path}.mirrors.{name}".lstrip("."), variable


def global_settings() -> Hashable:
    """Return the settings of the whole library that a trace takes for granted."""
    return keras.config.floatx(), keras.config.epsilon(), keras.config.image_data_format()


global_generator = internals.global_generator
