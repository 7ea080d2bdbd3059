"""The Keras variables that stand for a hosted model's weights."""

import weakref
from collections.abc import Mapping
from typing import Any

import keras

from bridges.arrays.dtypes import is_differentiable
from bridges.arrays.framework import Array
from bridges.autodiff.weights import Weight
from bridges.errors import ConflictingWritesError
from bridges.frameworks.keras import internals
from bridges.frameworks.keras.arrays import ARRAYS
from bridges.hosts.backends import Backend
from bridges.hosts.copies import checksum
from bridges.models.guest import Guest
from bridges.models.model import Model
from bridges.models.shim import Shim

# Two layers of one model have the same variables. The key says whether `frozen` holds the weight.
_mirrors: weakref.WeakValueDictionary[tuple[Weight, bool], "Mirror"] = weakref.WeakValueDictionary()


class Mirror(keras.Variable):
    """A variable whose value is a guest's weight. Whichever side froze or unfroze it last decides that."""

    weight: Weight | None = None
    _lost_an_edit = False
    _when_taken: int | None = None  # This is the checksum of the weight when Keras took the value away.

    def __init__(
        self, name: str, weight: Weight, storage: Array, guest: Guest, backend: Backend, is_held: bool
    ) -> None:
        self.can_train = weight.is_parameter and is_differentiable(weight.dtype) and not is_held
        self._guests_flag = self._flag = bool(weight.trainable)
        # torch lists a layer's parameters by their names, and allows no dot in one.
        name = name.replace("/", "_").replace(".", "_" if keras.backend.backend() == "torch" else ".")
        super().__init__(storage, trainable=self.can_train and self._flag, autocast=False, name=name)
        if backend.has_variables:  # Older releases make a variable of their own from the one they are given.
            internals.set_own_value(self, storage)
        self.weight, self.guest, self.backend = weight, guest, backend

    @property
    def trainable(self) -> bool:
        if self.weight is not None and self.weight.trainable != self._guests_flag:
            self._guests_flag = self._flag = not self._guests_flag
        return self.can_train and self._flag

    @trainable.setter
    def trainable(self, flag: bool) -> None:
        if self.weight is not None and self.can_train:
            self.guest.set_trainable(self.weight, bool(flag))
            self._guests_flag, self._flag = bool(self.weight.trainable), bool(flag)

    @property
    def value(self) -> Array:
        scope = internals.stateless_scope()
        if scope is None or scope.get_current_value(self) is None:
            self.current()
        return super().value

    def current(self) -> Array:
        """Return the storage, up to date, whatever scope is open."""
        if self._lost_an_edit:
            self._lost_an_edit = False
            raise ConflictingWritesError(
                f"{self.path} was changed in the hosted model while Keras was training its own copy, which has "
                "now replaced it. In a callback, read self.model before you change the hosted model"
            )
        storage = internals.own_value(self)
        if self.weight is not None:
            storage = self.backend.current(self.weight, storage)
            internals.set_own_value(self, storage)
            self._when_taken = None
        return storage

    def assign(self, value: Any) -> Array:
        if self.weight is None or internals.stateless_scope() is not None:
            return super().assign(value)
        if self.backend.has_variables:
            self.current()
        elif self._when_taken is None:  # Its owner may be another host, which writes to it in place.
            value = keras.ops.copy(value)
        value, before, self._when_taken = super().assign(value), self._when_taken, None
        storage = internals.own_value(self)
        if before is not None and before != checksum(self.weight.read(), self.weight.arrays):
            if before == checksum(storage, self.backend.traced.concrete):
                return value  # Only the guest has changed.
            self._lost_an_edit = (
                True  # An error now would leave Keras's other variables without their values.
            )
        self.backend.pass_on(self.weight, storage)
        return value

    def note_removal(self) -> None:
        assert self.weight is not None
        self._when_taken = checksum(self.weight.read(), self.weight.arrays)


internals.watch_removal(Mirror, Mirror.note_removal)


class HostedVariables:
    """The variables for the weights that a model has at one time.

    Attributes:
        named: The model's weights by name.
        of: The variable of each weight that has one. A Keras stage keeps its own.
        weights: What Keras calls the weights: the parameters, and then the state.
        variables: Those, followed by the states of generators.
        dtype: That of the first float parameter.
        own: The weights for which the variable is the guest's own.
    """

    def __init__(self, model: Model, backend: Backend) -> None:
        self.named, unfrozen = model.weights(), model.unfrozen_weights()
        shims = [stage for _, stage in model.walk() if isinstance(stage, Shim)]
        native = {w for s in shims if s.arrays is backend.traced.concrete for w in s.own_weights().values()}
        self.of: dict[Weight, Any] = {
            weight: weight.switch
            for weight in native
            if isinstance(weight.switch, ARRAYS.types) and (weight in unfrozen or not weight.is_parameter)
        }
        self.own = frozenset(self.of)
        dtypes = (weight.dtype.name for weight in self.named.values() if weight.is_parameter)
        self.dtype = next((dtype for dtype in dtypes if "float" in dtype), None)
        # Behind a callback, generators follow the layer's key. So do those that the backend updates itself.
        mirrored = {
            name: weight
            for name, weight in self.named.items()
            if weight not in self.of
            and (not weight.is_seed or (weight in native and not backend.has_variables))
        }
        self.of |= _mirrors_for(mirrored, unfrozen, shims, backend)
        listed = [weight for weight in self.named.values() if weight in self.of]
        listed = [weight for weight in listed if weight.is_saved or weight not in self.own]
        self.parameters = [self.of[weight] for weight in listed if weight.is_parameter]
        self.weights = self.parameters + [self.of[w] for w in listed if not (w.is_parameter or w.is_seed)]
        self.variables = self.weights + [self.of[weight] for weight in listed if weight.is_seed]


def _mirrors_for(
    named: Mapping[str, Weight], unfrozen: set[Weight], shims: list[Shim], backend: Backend
) -> dict[Weight, Mirror]:
    guests = {weight: shim.guest for shim in shims for weight in shim.own_weights().values()}
    mirrors = {}
    for (name, weight), storage in zip(named.items(), backend.storage_for(list(named.values()))):
        is_held = weight.is_parameter and weight not in unfrozen
        mirror = _mirrors.get((weight, is_held))
        if mirror is None:
            mirror = Mirror(name, weight, storage, guests.get(weight) or Guest(None), backend, is_held)
        mirrors[weight] = _mirrors[weight, is_held] = mirror
    return mirrors
