"""Models of `tf_keras`, which is Keras 2."""

import copy
from collections.abc import Hashable, Sequence
from types import SimpleNamespace
from typing import Any

import tensorflow as tf
import tf_keras

from bridges.autodiff.weights import Weight
from bridges.errors import UnsupportedOperationError
from bridges.frameworks.keras.layers import LayerGuest
from bridges.frameworks.tensorflow import internals
from bridges.frameworks.tensorflow.guests import listed_weights, variable_weight
from bridges.models.guest import Inputs, Mode, Outputs


class LegacyKerasGuest(LayerGuest):
    library = tf_keras
    has_mixed_precision = False  # Its variables are made for the policy that it was built with.

    def weight_for(self, node: Any) -> Weight | None:
        return variable_weight(node)

    def find_weights(self) -> dict[str, Weight]:
        weights = super().find_weights() | listed_weights(self.owner.weights if self.owner.built else ())
        frozen = {id(v) for layer in self.layers for v in internals.legacy_frozen_variables(layer)}
        for weight in weights.values():
            weight.switch = SimpleNamespace(
                trainable=id(weight.holder) not in frozen, constraint=weight.holder.constraint
            )
        self._regularizers = internals.legacy_regularizers(self.owner)
        return weights

    def regularizers(self) -> Sequence[Hashable]:
        return self._regularizers

    def __call__(self, inputs: Inputs, mode: Mode) -> Outputs:
        try:
            outputs = self.run_layers(inputs, mode)
        finally:
            losses = internals.take_legacy_losses(self.owner)  # They would keep this pass's graph alive.
        if not mode.penalized:
            return outputs
        losses += [regularizer() for regularizer in self._regularizers if regularizer in mode.regularizers]
        dtype = self.owner.variable_dtype or "float32"
        terms = [tf.reduce_sum(tf.cast(loss, dtype)) for loss in losses if loss is not None]
        return outputs._replace(penalty=tf.add_n(terms) if terms else None)

    def clone(self, memo: dict[int, Any]) -> "LegacyKerasGuest":
        if not self.graph_layers(self.owner):
            raise UnsupportedOperationError(
                "of tf_keras models, only Sequential and Functional ones can be copied"
            )
        if id(self.owner) not in memo:
            twin = memo[id(self.owner)] = tf_keras.models.clone_model(self.owner)
            twin.set_weights(self.owner.get_weights())
        return LegacyKerasGuest(copy.deepcopy(self.model, memo))
