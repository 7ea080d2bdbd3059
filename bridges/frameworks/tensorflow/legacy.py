"""Models of `tf_keras`, which is Keras 2."""

import copy
from collections.abc import Hashable, Sequence
from types import SimpleNamespace
from typing import Any

import tensorflow as tf
import tf_keras

from bridges.arrays.framework import Array
from bridges.autodiff.weights import Weight
from bridges.errors import UnsupportedOperationError
from bridges.frameworks.keras.layers import LayerGuest
from bridges.frameworks.tensorflow.guests import variable_weight


class LegacyKerasGuest(LayerGuest):
    library = tf_keras
    has_mixed_precision = False  # its variables are made for one policy; set that when building the model

    def weight_for(self, node: Any) -> Weight | None:
        return variable_weight(node)

    def find_weights(self) -> dict[str, Weight]:
        weights = super().find_weights()
        # Freezing a layer leaves its variables' own flag as it was.
        frozen = {id(v) for layer in self.layers if not layer.trainable for v in layer._trainable_weights}
        for weight in weights.values():
            weight.switch = SimpleNamespace(
                trainable=id(weight.holder) not in frozen, constraint=weight.holder.constraint
            )
        return weights

    def regularizers(self) -> Sequence[Hashable]:
        return [loss for layer in self.owner._flatten_layers() for loss in layer._callable_losses]

    def penalty_terms(self, counted: Sequence[Hashable]) -> list[Array]:
        # `losses` mixes the two kinds, layer by layer.
        layers = list(self.owner._flatten_layers())
        kept = [layer._callable_losses for layer in layers]
        try:
            for layer, losses in zip(layers, kept):
                vars(layer)["_callable_losses"] = [loss for loss in losses if loss in counted]
            return list(self.owner.losses)
        finally:
            for layer, losses in zip(layers, kept):
                vars(layer)["_callable_losses"] = losses

    def total(self, terms: list[Array]) -> Array:
        return tf.add_n(
            [tf.reduce_sum(tf.cast(term, self.owner.variable_dtype or "float32")) for term in terms]
        )

    def clone(self, memo: dict[int, Any]) -> "LegacyKerasGuest":
        if not self.graph_layers(self.owner):
            raise UnsupportedOperationError(
                "of tf_keras models, only Sequential and Functional ones can be copied"
            )
        if id(self.owner) not in memo:
            twin = memo[id(self.owner)] = tf_keras.models.clone_model(self.owner)
            twin.set_weights(self.owner.get_weights())
        return LegacyKerasGuest(copy.deepcopy(self.model, memo))
