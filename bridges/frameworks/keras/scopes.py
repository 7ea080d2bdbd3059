"""Gives one thread's call of a Keras model its own weights, losses and precision."""

import contextlib
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import keras

from bridges.arrays.framework import Array
from bridges.frameworks.keras import internals


class CallScope(keras.StatelessScope):
    """Collects a call's losses, and stands in for some variables. All others behave as they do outside.

    Attributes:
        values: The current value of each variable that it stands in for, by the variable's id. A value
            may be a variable of the backend, which is then assigned to.
    """

    def __init__(self, values: dict[int, Array]) -> None:
        super().__init__(collect_losses=True)
        self.values = values

    def get_current_value(self, variable: Any) -> Array:
        if id(variable) in self.values:
            return self.values[id(variable)]
        outer = self.original_scope and self.original_scope.get_current_value(variable)
        if outer is not None:
            return outer
        if internals.own_value(variable) is None:
            with self._outside():  # Leaving a scope gives their values to the variables made in it.
                pass
        return internals.own_value(variable)

    def add_update(self, update: tuple[Any, Array]) -> None:
        variable, value = update
        if id(variable) not in self.values:
            with self._outside():
                variable.assign(value)
        elif hasattr(self.values[id(variable)], "assign"):
            self.values[id(variable)].assign(value)
        else:
            value = keras.ops.stop_gradient(value)
            # A torch tensor could be an input or an output too, and those get written to.
            self.values[id(variable)] = value.clone() if keras.backend.backend() == "torch" else value

    @contextlib.contextmanager
    def _outside(self) -> Iterator[None]:
        self.__exit__()
        try:
            yield
        finally:
            self.__enter__()


class _ThreadPrecision(threading.local):
    dtype: str | None = None


_precision = _ThreadPrecision()


class _ThreadPolicy(keras.DTypePolicy):
    """Is a mixed policy to a thread inside `mixed_precision`, and the layer's own policy to every other."""

    def __init__(self, own: Any) -> None:
        super().__init__("float32")
        self.own = own

    @property
    def compute_dtype(self) -> str:
        return _precision.dtype or "float32"

    @property
    def name(self) -> str:
        return f"mixed_{_precision.dtype}" if _precision.dtype else "float32"

    # Saving, copying or comparing a layer meanwhile must not find this class.

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.own)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self.own), ("float32",)

    def __eq__(self, other: object) -> bool:
        return bool(self.own == getattr(other, "own", other))


_mixed_calls: Counter[int] = Counter()  # This counts the running calls of each layer, by its id.
_counting = threading.Lock()


@contextlib.contextmanager
def mixed_precision(layers: Iterable[Any], dtype: str) -> Iterator[None]:
    """Make the float32 layers among `layers` compute in `dtype`, for this thread only."""
    previous, counted = _precision.dtype, []
    try:
        with _counting:
            for layer in layers:
                counted.append(layer)
                _mixed_calls[id(layer)] += 1
                if type(layer.dtype_policy) is not _ThreadPolicy and layer.dtype_policy.name == "float32":
                    layer.dtype_policy = _ThreadPolicy(layer.dtype_policy)
        _precision.dtype = dtype
        yield
    finally:
        _precision.dtype = previous
        with _counting:
            for layer in counted:
                _mixed_calls[id(layer)] -= 1
                if _mixed_calls[id(layer)] <= 0:
                    del _mixed_calls[id(layer)]
                    if type(layer.dtype_policy) is _ThreadPolicy:
                        layer.dtype_policy = layer.dtype_policy.own
