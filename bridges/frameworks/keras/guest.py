"""Keras 3's layers and models, on any backend."""

import copy
from collections.abc import Hashable, Mapping, Sequence
from contextlib import ExitStack
from types import ModuleType
from typing import Any, Self

import keras

# These have no public form.
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.utils.tracking import DotNotTrackScope

from bridges.arrays import trees
from bridges.arrays.framework import Array, Arrays
from bridges.autodiff.weights import Weight
from bridges.errors import NotAModelError
from bridges.frameworks.keras import weights
from bridges.frameworks.keras.layers import LayerGuest
from bridges.models.guest import Guest, Inputs, Mode, Outputs

_UNCOMPILED = {"compiled": False} | dict.fromkeys(
    [
        "train_function",
        "test_function",
        "predict_function",
        "optimizer",
        "loss",
        "history",
        "_compile_loss",
        "_compile_metrics",
        "_compile_config",
    ]
)


class KerasGuest(LayerGuest):
    library = keras
    casts_itself = True
    set_mask, get_mask = staticmethod(set_keras_mask), staticmethod(get_keras_mask)

    def is_part(self, node: Any) -> bool:
        return weights.is_part(node)

    def named_parts(self, node: Any) -> Mapping[str, Any]:
        # On torch, layers that are attributes are kept in this table.
        held = {
            name.lstrip("_"): part
            for name, part in vars(node).get("_modules", {}).items()
            if self.is_layer(part)
        }
        return {**super().named_parts(node), **held}

    def find_weights(self) -> dict[str, Weight]:
        super().find_weights()
        return weights.find_weights(self.settings.found)

    def regularizers(self) -> Sequence[Hashable]:
        if not any(getattr(weight.switch, "regularizer", None) for weight in self.known_weights.values()):
            return ()
        handles = {id(weight.switch): weight for weight in self.known_weights.values()}
        return [handles[id(v)] for v in self.owner.trainable_weights if v.regularizer is not None]

    def total(self, terms: list[Array]) -> Array:
        dtype = keras.backend.result_type(self.owner.variable_dtype, "float32")
        return sum(keras.ops.sum(keras.ops.cast(term, dtype)) for term in terms)

    def penalty_terms(self, counted: Sequence[Hashable]) -> list[Array]:
        losses, regularizers = list(self.owner.losses), self.regularizers()
        split = len(losses) - len(regularizers)  # they come last
        return losses[:split] + [loss for key, loss in zip(regularizers, losses[split:]) if key in counted]

    def __call__(self, inputs: Inputs, mode: Mode) -> Outputs:
        with ExitStack() as scope:
            if keras.backend.backend() == "torch":  # which would move every input to its default device
                held = [weight.read() for weight in list(self.known_weights.values())[:1]]
                for tensor in (held + list(filter(keras.ops.is_tensor, trees.flatten(inputs)[0])))[:1]:
                    scope.enter_context(keras.device(str(tensor.device)))
            for layer in self.layers if mode.precision else ():
                if layer.dtype_policy.name == "float32":
                    scope.callback(setattr, layer, "dtype_policy", layer.dtype_policy)
                    layer.dtype_policy = f"mixed_{mode.precision}"
            return super().__call__(inputs, mode)

    def clone(self, memo: dict[int, Any]) -> Self:
        """Keras copies a model by saving it, which fails for most subclasses. This copies attributes.

        The copy is not compiled.
        """
        self.weights()
        layers = [layer for layer in self.layers if id(layer) not in memo]
        memo |= {id(node): node for node in self.settings.found.values() if isinstance(node, ModuleType)}
        for layer in layers:
            memo[id(layer)] = layer.__new__(type(layer))
            memo |= {id(metric): metric for metric in layer._metrics}
        for layer in layers:
            twin = memo[id(layer)]
            own_methods = {name for name, value in vars(twin).items() if callable(value)}
            with DotNotTrackScope():  # the copied lists hold everything already
                for name, value in vars(layer).items():
                    if name in _UNCOMPILED:
                        vars(twin)[name] = _UNCOMPILED[name]
                    elif name not in own_methods:
                        vars(twin)[name] = copy.deepcopy(value, memo)
            tracker = twin._tracker
            tracker.stored_ids = {kind: set(map(id, store)) for kind, (_, store) in tracker.config.items()}
        return type(self)(copy.deepcopy(self.model, memo))


def guest_for(model: Any, arrays: Arrays) -> Guest | None:
    if not isinstance(getattr(model, "__self__", model), keras.Layer):
        return None
    if arrays.name != keras.backend.backend():
        raise NotAModelError(
            f"Keras runs on {keras.backend.backend()} here, not on {arrays.name}. Use bridges.wrap"
        )
    return KerasGuest(model)
