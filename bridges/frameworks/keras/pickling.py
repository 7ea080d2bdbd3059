"""A Keras model is pickled as Keras's own file. This serves `tf_keras` too, so it imports neither library."""

import functools
import importlib
import pickle
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any

from bridges.frameworks.keras import internals
from bridges.models.guest import Guest
from bridges.models.pickling import Packing, Reduction, by_value, call_on_load, refusal


class KerasPacking(Packing):
    def reducer(self, guest: Guest) -> Callable[[], Reduction]:
        if not isinstance(guest.owner, importlib.import_module("keras").Layer):
            return functools.partial(by_value, guest.owner)
        if all(map(_has_config, [guest.owner, *internals.inner_layers(guest.owner, recursive=True)])):
            return functools.partial(reduce_layer, guest.owner, "keras")
        from bridges.frameworks.keras.attributes import reduce_by_attributes  # It imports Keras 3.

        return functools.partial(reduce_by_attributes, guest.owner)

    def optimizer(self, optimizer: Any, guest: Guest, packed_owner: object) -> object:
        """Keras's own pickle of an optimizer would hold variables of its own."""
        keras = importlib.import_module("keras")
        positions = {
            id(variable): index for index, variable in enumerate(getattr(guest.owner, "weights", ()))
        }
        stepped = [positions.get(id(variable)) for variable in internals.stepped_variables(optimizer)]
        if None in stepped:
            raise refusal(guest.name, "its optimizer steps variables that the model does not list")
        parts = _own_objects([optimizer, getattr(optimizer, "inner_optimizer", optimizer)], "keras")
        config = by_value((keras.saving.serialize_keras_object(optimizer), parts))[1][0]
        values = [variable.numpy() for variable in optimizer.variables]
        return call_on_load(_load_optimizer, config, packed_owner, stepped, values)


def _has_config(layer: object) -> bool:
    """Tell whether the layer's class says how to make it again. Keras only guesses that for other classes."""
    if getattr(getattr(layer, "activation", None), "__name__", None) == "<lambda>":
        return False  # Keras 3.8 writes a config for this that it cannot read.
    return type(layer).__module__.startswith("keras.") or "get_config" in vars(type(layer))


def reduce_layer(owner: Any, library: str) -> Reduction:
    """Add what Keras's own pickle lacks: the user's classes and functions, and which parts are frozen."""
    layers = [owner, *internals.inner_layers(owner, recursive=True)]
    parts = _own_objects([*layers, getattr(owner, "optimizer", None)], library)
    flags = [part.trainable for part in _switches(owner, library)]
    return _load_layer, (library, by_value(parts)[1][0], by_value(owner)[1][0], flags)


def _switches(owner: Any, library: str) -> list[Any]:
    """Return the layers from the outside in, and then the variables, whose order must not depend on the flags."""
    layers = [owner, *internals.inner_layers(owner, recursive=True)]
    if library != "keras":
        return layers
    return [*layers, *(variable for layer in layers for variable in internals.own_parameters(layer))]


def _own_objects(holders: Iterable[object], library: str) -> dict[str, object]:
    """Return the user's classes and functions among these objects and their attributes, by their names."""
    found: list[type | FunctionType] = []
    for holder in holders:
        for value in (holder, *getattr(holder, "__dict__", {}).values()):
            items = (
                value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
            )
            for item in items:
                if isinstance(item, FunctionType) and not hasattr(item, "__wrapped__"):
                    found.append(item)
                elif hasattr(type(item), "get_config"):
                    found.append(type(item))
    return {part.__name__: part for part in found if str(part.__module__).partition(".")[0] != library}


def _load_layer(library: str, parts: bytes, content: bytes, flags: list[bool]) -> object:
    with importlib.import_module(library).utils.custom_object_scope(pickle.loads(parts)):
        owner = pickle.loads(content)
    for part, flag in zip(_switches(owner, library), flags):
        part.trainable = flag
    return owner


def _load_optimizer(config: bytes, owner: Any, stepped: list[int], values: list[object]) -> object:
    optimizer = importlib.import_module("keras").saving.deserialize_keras_object(*pickle.loads(config))
    if stepped:
        weights = owner.weights
        optimizer.build([weights[index] for index in stepped])
    for variable, value in zip(optimizer.variables, values, strict=True):
        variable.assign(value)
    return optimizer


PACKING = KerasPacking()
