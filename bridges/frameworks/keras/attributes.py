"""Pickles a Keras model by its attributes, for subclasses that Keras cannot rebuild from a config."""

import io
import pickle
from typing import Any

import cloudpickle
import keras

from bridges.frameworks.keras import internals
from bridges.models.pickling import Reduction
from bridges.training.keepers import hosted_model


class _Pickler(cloudpickle.Pickler):
    """Writes each layer empty at first and its attributes later, so that a deep model needs no deep recursion."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.empty: list[Any] = []

    def reducer_override(self, node: object) -> object:
        has_tables = isinstance(node, keras.layers.StringLookup | keras.layers.IntegerLookup)
        if isinstance(node, keras.Layer | keras.Metric) and not has_tables and not hosted_model(node):
            self.empty.append(node)
            return _new, (type(node),)
        if isinstance(node, list | dict) and type(node).__module__.startswith("keras."):
            # Keras's containers cannot take items in pickle's usual way, which comes before their attributes.
            return type(node), (list(node) if isinstance(node, list) else dict(node),), vars(node)
        return super().reducer_override(node)


def reduce_by_attributes(owner: object) -> Reduction:
    """As with `copy`, the model comes back without what `compile` added."""
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.dump(owner)
    while pickler.empty:
        layer = pickler.empty.pop()
        own_methods = {name for name, value in vars(_new(type(layer))).items() if callable(value)}
        attributes = {name: value for name, value in vars(layer).items() if name not in own_methods}
        uncompiled = internals.UNCOMPILED.keys() & attributes.keys() if isinstance(layer, keras.Model) else ()
        pickler.dump((layer, attributes | {name: internals.UNCOMPILED[name] for name in uncompiled}))
    pickler.dump(None)
    return _load, (file.getvalue(),)


def _new(cls: Any) -> object:
    return cls.__new__(cls)


def _load(content: bytes) -> object:
    unpickler = pickle.Unpickler(io.BytesIO(content))
    with internals.untracked():  # The stored lists hold everything already.
        owner, *filled = unpickler.load(), *iter(unpickler.load, None)
    for layer, attributes in filled:
        vars(layer).update(attributes)
        internals.recount_tracked(layer)
    return owner
