"""Keras variables that stand for a hosted model's weights, and keep them up to date."""

from typing import Any

import keras
from keras.src.backend.common.stateless_scope import in_stateless_scope  # it has no public form

from bridges.arrays.convert import to_numpy
from bridges.arrays.registry import arrays_named, framework_named
from bridges.errors import BackwardError
from bridges.models.steps import Invocation, lock_of
from bridges.models.weights import Sample, Weight


def backend_host() -> Any:
    return framework_named(keras.backend.backend()).load("host")


class Mirror(keras.Variable):
    weight: Any = None

    def __init__(self, name: str, weight: Weight, trainable: bool, lock: Any) -> None:
        values = to_numpy(weight.read(), copy=True)
        dtype = arrays_named(keras.backend.backend()).narrowed(values.dtype)
        super().__init__(
            values.astype(dtype), dtype=dtype.name, trainable=trainable, name=name.replace("/", "_")
        )
        self.lock = lock
        self.weight, self.sample = weight, Sample([weight], parameters_only=False)
        if trainable:  # optimizers write to the backend's variable, but `assign` a constraint's result
            self.constraint = keras.ops.convert_to_tensor

    @property
    def value(self) -> Any:
        # On JAX, `fit` and `predict` read each variable first, outside their compiled functions.
        if self.weight is not None and keras.backend.backend() == "jax" and not in_stateless_scope():
            self.take_over()
        return super().value

    def assign(self, value: Any) -> Any:
        result = super().assign(value)
        if self.weight is not None and not in_stateless_scope():
            backend_host().with_value(self._pass_on, super().value)
        return result

    def _pass_on(self, value: Any) -> None:
        with self.lock:
            why = None if self.weight.writes_in_place else "Keras may reuse its memory"
            self.weight.write(self.weight.fit(self.name, value, why))
            self.sample = Sample([self.weight], parameters_only=False)

    def take_over(self) -> None:
        """Follow a change that was made to the model itself."""
        with self.lock:
            values = to_numpy(self.weight.read(), copy=True) if self.sample.has_changed() else None
        if values is not None:
            self.assign(values)


class CheckedInvocation(Invocation):
    mirrors: tuple[Mirror, ...] = ()

    def evaluate(self, arrays: Any, wanted: Any) -> Any:
        with lock_of(self.model):
            if any(mirror.sample.has_changed() for mirror in self.mirrors):
                raise BackwardError(
                    "the hosted model's weights were changed outside Keras, which a compiled function cannot "
                    "follow. Call layer.refresh() after such a change"
                )
            return super().evaluate(arrays, wanted)
