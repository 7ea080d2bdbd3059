"""One handle for each parameter or buffer, whatever its framework."""

import functools
import operator
import threading
import weakref
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, Self

from bridges.arrays.dtypes import DType, is_differentiable
from bridges.arrays.framework import Array, Arrays
from bridges.arrays.registry import arrays_of, resolve
from bridges.autodiff.values import Value, to_host
from bridges.errors import ArgumentError, BackwardError

_handles: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()
_creating = threading.RLock()


class Weight:
    """A parameter or a piece of state.

    Attributes:
        is_parameter: False for state, such as running statistics.
        is_seed: Whether it is the state of a random number generator.
        is_saved: Whether checkpoints hold it.
        writes_in_place: Whether `write` copies the array, and so does not keep it.
        gradient: The sum of the gradients since the last step, or None.
        switch: An object whose `trainable` says whether it is frozen, such as a Keras variable.
    """

    arrays: Arrays
    is_parameter = True
    is_seed = False
    is_saved = True
    writes_in_place = False
    switch: Any = None
    gradient: Array = None

    @classmethod
    def of(cls, holder: Any, *key: Any) -> Self:
        """Return the one handle for `holder`, so that tied and shared weights are known as such."""
        identity = (id(holder), *key)
        handle: Self | None = _handles.get(identity)
        if handle is None:
            with _creating:
                made: Self = _handles.get(identity) or cls(holder, *key)
                handle = _handles[identity] = made
        return handle

    def __init__(self, holder: Any) -> None:
        self.holder = holder

    @property
    def trainable(self) -> bool:
        return self.is_parameter and self._is_float and (self.switch is None or self.switch.trainable)

    @property
    def original(self) -> "Weight":
        """The guest's weight if this is a host's variable for one, and else this weight."""
        hosted = getattr(self.switch, "weight", None)
        return hosted.original if isinstance(hosted, Weight) and hosted is not self else self

    @functools.cached_property
    def _is_float(self) -> bool:
        return is_differentiable(self.dtype)

    @property
    def placement(self) -> Hashable:
        """A value that changes when the device or the dtype does. Every step reads it, so keep it cheap."""
        array = self.read()
        return self.arrays.device(array), array.dtype

    @property
    def dtype(self) -> DType:
        return self.arrays.dtype(self.read())

    @property
    def device(self) -> str:
        return self.arrays.device(self.read())

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.read().shape)

    def read(self) -> Array:
        """Return the current value, with no copy."""
        raise NotImplementedError

    def bind(self, array: Array) -> None:
        """Make `array` the value, without writing to the memory of the old one."""
        raise NotImplementedError

    def write(self, array: Array) -> None:
        """Set the value from an array that nobody else writes to, in place where others rely on that."""
        self.bind(array)

    def constrain(self) -> None:
        """Apply a Keras variable's constraint, as `fit` does after each step."""
        if (constraint := getattr(self.switch, "constraint", None)) is not None:
            self.write(self.arrays.plain(constraint(self.read())))

    @classmethod
    def read_all(cls, weights: list[Any]) -> list[Array]:
        """Return the arrays that several weights of this class are on, none of them copied."""
        return [weight.read() for weight in weights]

    @classmethod
    def exchange(cls, weights: list[Any], arrays: list[Array]) -> list[Array]:
        """Bind all of several weights or none, and return what they held."""
        previous = [weight.read() for weight in weights]
        try:
            for weight, array in zip(weights, arrays):
                weight.bind(array)
        except BaseException:
            for weight, array in zip(weights, previous):
                weight.bind(array)
            raise
        return previous

    @classmethod
    def add_gradients(cls, weights: list[Any], gradients: list[Array]) -> None:
        """Add to the gradients that several weights of this class have. The old arrays stay as they are."""
        for weight, gradient in zip(weights, gradients):
            weight.gradient = weight.gradient + gradient

    def densify(self, gradient: Array) -> Array:
        return gradient

    def dense_gradient(self) -> Array:
        return self.densify(self.gradient)

    def own(self, gradient: Array, is_fresh: bool) -> Array:
        """Return a gradient of this weight in memory that nobody else writes to."""
        return gradient if is_fresh else Value(gradient, self.arrays).give(self.arrays, self.device)

    def fit(self, name: str, given: Any, why: str | None) -> Array:
        """Return a user's array in this weight's framework, device and dtype. `why` forces a copy."""
        return Value(*resolve(given, self.check(name, given))).to(self.arrays, self.device, self.dtype, why)

    def check(self, name: str, given: Any) -> Arrays:
        """Return the framework of a user's array, which must have this weight's shape."""
        arrays = arrays_of(given)
        if arrays is None:
            raise ArgumentError(
                f"{name!r} needs an array of shape {self.shape}, but got {type(given).__name__}"
            )
        self.check_shape(name, tuple(given.shape))
        return arrays

    def check_shape(self, name: str, shape: tuple[int, ...]) -> None:
        if shape != self.shape:
            raise ArgumentError(f"{name!r} needs an array of shape {self.shape}, but got shape {shape}")


class Box(Weight):
    """A weight that holds its array itself."""

    def __init__(self, array: Array, arrays: Arrays, is_parameter: bool = True) -> None:
        self.array, self.arrays, self.is_parameter = array, arrays, is_parameter

    def read(self) -> Array:
        return self.array

    def bind(self, array: Array) -> None:
        self.array = array


class SavedValues:
    """A copy of some weights' values, for noticing a change where the framework counts no writes."""

    def __init__(self, weights: Iterable[Weight]) -> None:
        self.weights = list(weights)
        self.contents = list(map(_content, self.weights))

    def has_changed(self) -> bool:
        return any(map(operator.ne, map(_content, self.weights), self.contents))

    def check(self) -> None:
        if self.has_changed():
            raise stale_pass()


def _content(weight: Weight) -> bytes:
    return to_host(Value(weight.read(), weight.arrays)).tobytes()


def stale_pass() -> BackwardError:
    return BackwardError(
        "the parameters have changed since this forward pass, so its gradient is lost. Call backward before "
        "the optimizer's step, and inside the same use_params block"
    )


def has_handle(holder: Any) -> bool:
    return (id(holder),) in _handles


def match(weights: Mapping[str, Weight], given: Mapping[str, Any], why: str | None) -> dict[Weight, Array]:
    """Pair users' named arrays with weights. Nothing is changed, so a misfit loses nothing."""
    check_names(weights, given)
    return {weights[name]: weights[name].fit(name, array, why) for name, array in given.items()}


def check_fit(weights: Mapping[str, Weight], given: Mapping[str, Any]) -> None:
    """Raise the errors that `match` would, for arrays that have no values yet."""
    check_names(weights, given)
    for name, array in given.items():
        weights[name].check(name, array)


def check_names(weights: Mapping[str, Weight], names: Iterable[str]) -> None:
    for name in set(names) - weights.keys():
        raise ArgumentError(f"the model has no weight {name!r}. Its names start with {list(weights)[:4]}")


class bound:
    """Gives weights other values inside a `with` block. Every thread sees them, so hold the model's lock."""

    __slots__ = ("previous", "values")

    def __init__(self, values: Mapping[Weight, Array]) -> None:
        self.values = values
        self.previous: list[tuple[list[Weight], list[Array]]] = []

    def __enter__(self) -> None:
        try:
            for weights in by_class(self.values):
                arrays = [self.values[weight] for weight in weights]
                self.previous.append((weights, weights[0].exchange(weights, arrays)))
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *exception: object) -> None:
        for weights, arrays in self.previous:
            weights[0].exchange(weights, arrays)
        self.previous.clear()


def by_class(weights: Iterable[Weight]) -> Iterable[list[Weight]]:
    """Split weights into the groups that one call of a class method can take."""
    groups: dict[type, list[Weight]] = {}
    for weight in weights:
        groups.setdefault(type(weight), []).append(weight)
    return groups.values()
