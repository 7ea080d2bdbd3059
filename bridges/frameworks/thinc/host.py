"""Any model as a Thinc layer. Its parameters are the model's own: reading and setting one goes there."""

from collections.abc import Callable
from typing import Any

import numpy as np
import thinc.api

from bridges.arrays import trees
from bridges.arrays.framework import Array
from bridges.arrays.registry import arrays_named
from bridges.autodiff.values import Value, as_value
from bridges.errors import ArgumentError
from bridges.models.model import Model


def _for_thinc(layer: Any, value: Value, why: str | None = None) -> Array:
    arrays = arrays_named("cupy" if layer.ops.device_type == "gpu" else "numpy")
    return value.to(arrays, arrays.home(value.device), why=why)


class ThincHost(thinc.api.Model):
    """A `bridges.Model` as a layer. Buffers are parameters with no gradient, so `to_bytes` saves them.

    Attributes:
        penalty: The regularisers and `add_loss` terms of the last call. `backprop(dY, 1.0)` adds their gradient.
    """

    def __init__(self, model: Model) -> None:
        super().__init__(model.name, self._forward, init=self._initialize)
        self.guest, self.penalty = model, 0.0
        self._weights: dict[str, Any] = {}
        self._find_weights()

    def _find_weights(self) -> None:
        self._weights = {name: weight for name, weight in self.guest.weights().items() if not weight.is_seed}
        for name in self._weights:
            if name not in self.param_names:
                super().set_param(name, np.empty(0, "float32"))

    def _initialize(self, layer: Any, X: Any = None, Y: Any = None) -> None:
        if X is not None:
            self.guest(X)
        self._find_weights()

    def get_param(self, name: str) -> Array:
        weight = self._weights[name]
        why = None if weight.arrays.mutable else "Thinc writes to its parameters"
        return _for_thinc(self, Value(weight.read(), weight.arrays), why)

    def set_param(self, name: str, value: Array | None) -> None:
        if name not in self._weights:
            raise ArgumentError(
                f"{self.name} has no weight {name!r}. If it has none yet, call initialize(X=...) first"
            )
        weight = self._weights[name]
        # Bound and not written, since `use_params` keeps the old array to put it back.
        weight.bind(
            weight.fit(name, value, None if weight.arrays.mutable else "Thinc writes to its parameters")
        )
        if weight.arrays.mutable:
            weight.write(weight.read())  # the framework counts a write that it did not see

    def _forward(self, layer: Any, X: Any, is_train: bool) -> tuple[Any, Callable[..., Any]]:
        # `Model.copy` makes a plain layer with this function and parameters of its own.
        own = None if layer is self else {name: layer.get_param(name) for name in layer.param_names}
        y, _, penalty, vjp = self.guest.apply((X,), params=own, training=is_train)
        if len(self.guest.weights()) != len(self._weights):
            self._find_weights()
        self.penalty = 0.0 if penalty is None else float(penalty)
        inputs, structure = trees.flatten(X)

        def backprop(dY: Any, dpenalty: float | None = None) -> Any:
            dx, gradients = vjp(dY, dpenalty, retain=False)
            for name, gradient in gradients.items():
                layer.inc_grad(name, _for_thinc(layer, as_value(gradient)))
            # Thinc's containers need their lengths in the gradient too.
            return structure.unflatten([x if d is None else d for x, d in zip(inputs, trees.flatten(dx)[0])])

        return y, backprop


def host_for(model: Model) -> ThincHost:
    return ThincHost(model)
