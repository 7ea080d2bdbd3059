"""Pickles a shim as the call of `wrap` that makes it again, with the model in its framework's own form."""

import functools
import pickle
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any, cast

from bridges.arrays.memory import HostArray
from bridges.arrays.registry import framework_named, frameworks_of
from bridges.autodiff.values import as_value, to_host
from bridges.autodiff.weights import Weight
from bridges.errors import BridgesError, UnsupportedOperationError
from bridges.models.guest import Guest
from bridges.models.isolation.locks import lock_of, with_locks

Reduction = tuple[Callable[..., object], tuple[object, ...]]


class StandIn:
    """Goes into a pickle in place of an object that the caller's pickler cannot take as it is.

    Attributes:
        weights: The weights that it holds. The pickler cannot see them, and so cannot keep them shared.
    """

    def __init__(self, reduce: Callable[[], Reduction], name: str) -> None:
        self.reduce, self.name = reduce, name
        self.weights: set[Weight] = set()

    def __reduce__(self) -> Reduction:
        try:
            return self.reduce()
        except BridgesError:
            raise
        except Exception as error:
            raise refusal(self.name, f"its framework cannot serialise it ({error})") from error


def call_on_load(function: Callable[..., object], *arguments: object) -> StandIn:
    """Return an object that comes out of a pickle as the result of this call."""
    return StandIn(lambda: (function, arguments), function.__name__)


def by_value(thing: object) -> Reduction:
    """Pickle `thing` together with the closures and local classes in it, which plain pickle refuses."""
    import cloudpickle  # It comes with the extras of the frameworks that need it.

    return pickle.loads, (cloudpickle.dumps(thing),)


def refusal(name: str, reason: str) -> UnsupportedOperationError:
    return UnsupportedOperationError(
        f"{name} cannot be pickled: {reason}. Build the model where it is needed, and move its state with "
        "bridges.save and bridges.load"
    )


class Packing:
    """How one framework's models are pickled. A framework's `pickling` module names its own as `PACKING`.

    The base class leaves everything to the caller's pickler.
    """

    def reducer(self, guest: Guest) -> Callable[[], Reduction] | None:
        """Return what serialises the guest's owner, or None if pickle takes the owner as it is."""
        return None

    def arguments(self, guest: Guest) -> tuple[object, dict[str, object]]:
        """Return the model for `wrap`, and the options that only this framework has."""
        owner = _packed_owner(guest, self)
        is_method = guest.model is not guest.owner
        return call_on_load(getattr, owner, guest.model.__name__) if is_method else owner, {}

    def optimizer(self, optimizer: Any, guest: Guest, packed_owner: object) -> object:
        """Return what to pickle for one of this framework's optimizers, which steps the guest's weights."""
        if packed_owner is not guest.owner:
            raise refusal(guest.name, f"its {type(optimizer).__name__} would lose its link to the weights")
        return optimizer


def _packing_for(thing: object, fallback: str | None = None) -> Packing:
    frameworks = [*frameworks_of(type(thing)), *([framework_named(fallback)] if fallback else [])]
    if frameworks and frameworks[0].has("pickling"):
        return cast(Packing, frameworks[0].load("pickling").PACKING)
    return Packing()


# A pickler keeps all that it has seen alive until it is done. So these are the stand-ins of the running ones.
_stand_ins: weakref.WeakValueDictionary[tuple[int, int], StandIn] = weakref.WeakValueDictionary()


def _packed_owner(guest: Guest, packing: Packing) -> object:
    """Return one stand-in for each owner, so that a model which is wrapped twice stays one."""
    thread = threading.get_ident()
    if known := _stand_ins.get((thread, id(guest.owner))):
        return known
    if (reduce := packing.reducer(guest)) is None:
        return guest.owner
    weights = set(guest.weights().values())
    others = [key for key, other in list(_stand_ins.items()) if key[0] == thread and weights & other.weights]
    for key in others:
        _stand_ins.pop(key, None)  # The traceback may keep it alive.
    if others:
        raise refusal(guest.name, "it shares weights with another stage, and each would get its own")
    locked = functools.partial(with_locks, [lock_of(guest.owner)], reduce)
    stand_in = _stand_ins[thread, id(guest.owner)] = StandIn(locked, guest.name)
    stand_in.weights = weights
    return stand_in


def pack(guest: Guest, framework: str, optimizer: object) -> tuple[object, dict[str, object]]:
    """Return what to pickle for the guest's model, and for those options of `wrap` that depend on it."""
    packing = _packing_for(guest.owner, framework)
    model, options = packing.arguments(guest)
    if optimizer is not None:
        options["optimizer"] = _packing_for(optimizer).optimizer(
            optimizer, guest, _packed_owner(guest, packing)
        )
    return model, options


def generator_states(weights: Mapping[str, Weight]) -> dict[str, HostArray]:
    """Return the states of the model's random generators, which the frameworks' own files leave out."""
    return {
        name: to_host(as_value(weight.read())).copy() for name, weight in weights.items() if weight.is_seed
    }


def rebuild(shim_class: Callable[..., object], model: object, options: Mapping[str, object]) -> object:
    return shim_class(model, **options)
