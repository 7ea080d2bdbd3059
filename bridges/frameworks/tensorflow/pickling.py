"""Pickles `tf.Module`s, functions and models of `tf_keras`."""

import functools
import sys
from collections.abc import Callable

import tensorflow as tf

from bridges.frameworks.keras.pickling import reduce_layer
from bridges.models.guest import Guest
from bridges.models.pickling import Packing, Reduction, by_value, refusal


class TensorFlowPacking(Packing):
    def reducer(self, guest: Guest) -> Callable[[], Reduction]:
        owner, legacy = guest.owner, sys.modules.get("tf_keras")
        if legacy and isinstance(owner, legacy.Model):
            return functools.partial(reduce_layer, owner, "tf_keras")
        is_saved = isinstance(owner, tf.types.experimental.ConcreteFunction) or hasattr(
            owner, "concrete_functions"
        )
        if is_saved or hasattr(owner, "graph_debug_info"):
            raise refusal(guest.name, "TensorFlow has no way to pickle a SavedModel")
        return functools.partial(by_value, owner)


PACKING = TensorFlowPacking()
