"""One handle for each parameter or buffer, whatever its framework."""

import functools
import math
import weakref
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, Self

from bridges.arrays.dtypes import DType, is_differentiable
from bridges.arrays.framework import Array, Arrays
from bridges.arrays.registry import arrays_of, resolve
from bridges.autodiff.values import Value, to_host
from bridges.errors import ArgumentError, BackwardError

_handles: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()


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
        """The one handle for `holder`, so that tied and shared weights are known as such."""
        identity = (id(holder), *key)
        handle: Self | None = _handles.get(identity)
        if handle is None:
            handle = _handles[identity] = cls(holder, *key)
        return handle

    def __init__(self, holder: Any) -> None:
        self.holder = holder

    @property
    def trainable(self) -> bool:
        return self.is_parameter and self._is_float and (self.switch is None or self.switch.trainable)

    @functools.cached_property
    def _is_float(self) -> bool:
        return is_differentiable(self.dtype)

    @property
    def placement(self) -> Hashable:
        """Changes when the device or the dtype does. It is read at each step."""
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
        """The current value, not copied."""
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

    def densify(self, gradient: Array) -> Array:
        return gradient

    def dense_gradient(self) -> Array:
        return self.densify(self.gradient)

    def own(self, gradient: Value) -> Array:
        """A gradient of this weight, in memory that nobody else writes to."""
        if gradient.fresh or not self.arrays.mutable:
            return gradient.array
        return gradient.give(self.arrays, self.device)

    def accumulate(self, gradient: Value) -> None:
        # Never in place: what `gradients()` returned earlier stays as it was.
        self.gradient = self.own(gradient) if self.gradient is None else self.gradient + gradient.array

    def fit(self, name: str, given: Any, why: str | None) -> Array:
        """A user's array in this weight's framework, device and dtype. `why` forces a copy."""
        return Value(*resolve(given, self.check(name, given))).to(self.arrays, self.device, self.dtype, why)

    def check(self, name: str, given: Any) -> Arrays:
        """The framework of a user's array, which must have this weight's shape."""
        arrays = arrays_of(given)
        if arrays is None or tuple(given.shape) != self.shape:
            found = type(given).__name__ if arrays is None else f"shape {tuple(given.shape)}"
            raise ArgumentError(f"{name!r} needs an array of shape {self.shape}, but got {found}")
        return arrays


class Box(Weight):
    """A weight that holds its array itself."""

    def __init__(self, array: Array, arrays: Arrays, is_parameter: bool = True) -> None:
        self.array, self.arrays, self.is_parameter = array, arrays, is_parameter

    def read(self) -> Array:
        return self.array

    def bind(self, array: Array) -> None:
        self.array = array


class Sample:
    """Notices that parameters have changed, where the framework keeps no count of writes.

    It compares a few entries of each: an optimizer's step moves nearly all of them.
    """

    def __init__(self, weights: Iterable[Weight], parameters_only: bool = True) -> None:
        self.weights = [weight for weight in weights if weight.is_parameter or not parameters_only]
        self.entries = self._take()

    def _take(self) -> list[bytes]:
        return [_some_entries(weight) for weight in self.weights]

    def has_changed(self) -> bool:
        return self._take() != self.entries

    def check(self) -> None:
        if self.has_changed():
            raise stale_pass()


def _some_entries(weight: Weight) -> bytes:
    arrays, x, step = weight.arrays, weight.read(), math.prod(weight.shape) // 61 + 1
    if weight.device == "cpu":
        return arrays.view(x).flat[::step].tobytes()
    return bytes(to_host(Value(arrays.xp.reshape(x, (-1,))[::step], arrays)).tobytes())


def stale_pass() -> BackwardError:
    return BackwardError(
        "the parameters have changed since this forward pass, so its gradient is lost. Call backward before "
        "the optimizer's step, and inside the same use_params block"
    )


def has_handle(holder: Any) -> bool:
    return (id(holder),) in _handles


def match(weights: Mapping[str, Weight], given: Mapping[str, Any], why: str | None) -> dict[Weight, Array]:
    """Pair users' named arrays with weights. Nothing is changed, so a misfit loses nothing."""
    _check_names(weights, given)
    return {weights[name]: weights[name].fit(name, array, why) for name, array in given.items()}


def check_fit(weights: Mapping[str, Weight], given: Mapping[str, Any]) -> None:
    """The errors of `match`, for arrays that have no values yet."""
    _check_names(weights, given)
    for name, array in given.items():
        weights[name].check(name, array)


def _check_names(weights: Mapping[str, Weight], given: Mapping[str, Any]) -> None:
    for name in given.keys() - weights.keys():
        raise ArgumentError(f"the model has no weight {name!r}. Its names start with {list(weights)[:4]}")


class bound:
    """Gives weights other values inside a `with` block."""

    __slots__ = ("previous", "values")

    def __init__(self, values: Mapping[Weight, Array]) -> None:
        self.values = values

    def __enter__(self) -> None:
        self.previous: list[tuple[list[Weight], list[Array]]] = []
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
    """The groups that `Weight.exchange` can take."""
    groups: dict[type, list[Weight]] = {}
    for weight in weights:
        groups.setdefault(type(weight), []).append(weight)
    return groups.values()
