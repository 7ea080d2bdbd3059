"""Saves what a `tf.Module` holds beyond its numeric variables: lookup tables, text and Python state."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from bridges.arrays.framework import Array
from bridges.errors import CheckpointError
from bridges.frameworks.keras.state import layer_parts
from bridges.training.entries import Entry
from bridges.training.keepers import Keeper

_MUTABLE_TABLES = (tf.lookup.experimental.MutableHashTable, tf.lookup.experimental.DenseHashTable)


class TableKeeper(Keeper):
    def __init__(self, table: Any) -> None:
        self.table = table

    def collect(self) -> dict[str, Any]:
        keys, values = (part.numpy() for part in self.table.export())
        return {"keys": keys, "values": values}

    def restore(self, state: Any, misfits: Mapping[str, Entry]) -> None:
        if state is None:
            return
        if isinstance(self.table, _MUTABLE_TABLES):
            keys = tf.constant(state["keys"], self.table.key_dtype)
            values = tf.constant(state["values"], self.table.value_dtype)
            tf.raw_ops.LookupTableImportV2(table_handle=self.table.resource_handle, keys=keys, values=values)
        elif _as_dict(state) != _as_dict(self.collect()):
            raise CheckpointError(
                "a StaticHashTable cannot change. Build it with the entries that it was saved with"
            )


def _as_dict(state: Mapping[str, Any]) -> dict[object, object]:
    return dict(zip(state["keys"].tolist(), state["values"].tolist()))


class VariableKeeper(Keeper):
    """Keeps a variable that holds text, or whose shape can change."""

    def __init__(self, variable: Any) -> None:
        self.variable = variable

    def collect(self) -> object:
        return np.array(self.variable.numpy(), self.variable.dtype.as_numpy_dtype)

    def restore(self, state: Any, misfits: Mapping[str, Entry]) -> None:
        if state is not None:
            self.variable.assign(state)


class PythonStateKeeper(Keeper):
    def __init__(self, holder: Any) -> None:
        self.holder = holder

    def collect(self) -> object:
        return self.holder.serialize()

    def restore(self, state: Any, misfits: Mapping[str, Entry]) -> None:
        if state is not None:
            self.holder.deserialize(state)


def in_own_memory(array: Array) -> Array:
    """TensorFlow's allocator keeps what a variable gives up, so the new values must come from there too."""
    if "CPU" not in array.device:
        return array
    with tf.device(array.device):
        return tf.raw_ops.DeepCopy(x=array)


def find_parts(owner: Any) -> dict[str, object] | None:
    legacy = sys.modules.get("tf_keras")
    if legacy and isinstance(owner, legacy.layers.Layer):
        return layer_parts(owner, legacy)
    if isinstance(owner, (tf.lookup.StaticHashTable, *_MUTABLE_TABLES)):
        return {"": TableKeeper(owner)}
    if isinstance(owner, tf.Variable):
        is_plain = owner.dtype != tf.string and owner.shape.is_fully_defined()
        return {} if is_plain else {"": VariableKeeper(owner)}
    if isinstance(owner, tf.train.experimental.PythonState):
        return {"": PythonStateKeeper(owner)}
    if not isinstance(owner, tf.__internal__.tracking.Trackable):
        return None
    return dict(tf.train.TrackableView.children(owner))
