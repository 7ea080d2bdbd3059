"""Keras variables that stand for a hosted model's weights, and keep them up to date."""

from typing import Any

import keras
from keras.src.backend.common.stateless_scope import in_stateless_scope  # it has no public form

from bridges.arrays.convert import to_numpy
from bridges.arrays.registry import arrays_named, framework_named
from bridges.autodiff.weights import SavedValues, Weight
from bridges.errors import BackwardError
from bridges.hosts.steps import Forward


def backend_host() -> Any:
    return framework_named(keras.backend.backend()).load("host")


class Mirror(keras.Variable):
    weight: Any = None

    def __init__(self, name: str, weight: Weight, trainable: bool, relay: "Relay") -> None:
        values = to_numpy(weight.read(), copy=True)
        dtype = arrays_named(keras.backend.backend()).narrowed(values.dtype)
        super().__init__(
            values.astype(dtype), dtype=dtype.name, trainable=trainable, name=name.replace("/", "_")
        )
        self.relay = relay
        relay.mirrors.append(self)
        self.weight, self.sample = weight, SavedValues([weight], parameters_only=False)
        if trainable:  # optimizers write to the backend's variable, but `assign` a constraint's result
            self.constraint = _unchanged

    @property
    def value(self) -> Any:
        # On JAX, `fit` and `predict` read each variable first, outside their compiled functions.
        if self.weight is not None and keras.backend.backend() == "jax" and not in_stateless_scope():
            self.take_over()
        return super().value

    def assign(self, value: Any) -> Any:
        if self.weight is None or in_stateless_scope():
            return super().assign(value)
        if value is self:
            self.relay.after_update(self)
            return self
        result = super().assign(value)
        self.relay.pass_on([self])
        return result

    def write_to_guest(self, value: Any) -> None:
        why = None if self.weight.writes_in_place else "Keras may reuse its memory"
        self.weight.write(self.weight.fit(self.name, value, why))
        self.sample = SavedValues([self.weight], parameters_only=False)

    def held(self) -> Any:
        """The backend's array, with no look at the guest."""
        return super().value

    def take_over(self) -> None:
        """Follow a change that was made to the model itself."""
        with self.relay.lock:
            values = to_numpy(self.weight.read(), copy=True) if self.sample.has_changed() else None
        if values is not None:
            self.assign(values)


def _unchanged(variable: Any) -> Any:
    return variable


class Relay:
    """Passes the values of one layer's mirrors on to the guest."""

    def __init__(self, lock: Any) -> None:
        self.lock = lock
        self.mirrors: list[Mirror] = []
        self._last: tuple[object, int] | None = None  # where in a trace all were last passed on

    def pass_on(self, mirrors: list[Mirror]) -> None:
        def write(*values: Any) -> None:
            with self.lock:
                for mirror, value in zip(mirrors, values):
                    mirror.write_to_guest(value)

        backend_host().with_values(write, [mirror.held() for mirror in mirrors])

    def after_update(self, mirror: Mirror) -> None:
        """An optimizer reports its variables one by one, once it has updated them all.

        A callback in a graph is slow. So the first one serves all, until another operation is traced.
        """
        position = backend_host().trace_position()
        if position is None or not mirror.trainable:
            self.pass_on([mirror])
        elif self._last is None or self._last[0] != position[0]:
            self.pass_on([each for each in self.mirrors if each.trainable])
            self._last = backend_host().trace_position()
        elif self._last != position:
            self.pass_on([mirror])


class CheckedInvocation(Forward):
    mirrors: tuple[Mirror, ...] = ()

    def evaluate(self, arrays: Any, wanted: Any, batch: Any = None) -> Any:
        if True:
            if any(mirror.sample.has_changed() for mirror in self.mirrors):
                raise BackwardError(
                    "the hosted model's weights were changed outside Keras, which a compiled function cannot "
                    "follow. Call layer.refresh() after such a change"
                )
            return super().evaluate(arrays, wanted)
