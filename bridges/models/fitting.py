"""Brings the arrays that a caller gives for a model's weights into the weights' own frameworks."""

from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import compress, repeat
from operator import attrgetter, call, is_, is_not
from typing import Any

from bridges.arrays.framework import Array, Arrays
from bridges.arrays.registry import arrays_of
from bridges.arrays.routes import no_route, route_between
from bridges.arrays.transfers import open_logs
from bridges.autodiff.traced import TracedArrays
from bridges.autodiff.values import Slot, Value, as_value
from bridges.autodiff.weights import Weight, check_names

_PLACEMENT = attrgetter("placement")


class WeightList:
    """Some weights of a model, in the order in which a caller gives arrays for them.

    The arrays are checked when their kinds first come up. Later calls only make the crossings.
    """

    def __init__(self, weights: Mapping[str, Weight], names: Sequence[str]) -> None:
        check_names(weights, names)
        self.names, self.weights = names, [weights[name] for name in names]
        # Asking an immutable weight is slow, and such weights move only together with their whole stage.
        firsts = {weight.arrays: weight for weight in self.weights if not weight.arrays.mutable}
        self._watched = [*firsts.values(), *(w for w in self.weights if w.arrays.mutable and w.is_parameter)]
        self._known: tuple[object, list[Callable[[Any], Array | None]]] = None, []

    def fit(
        self, given: Sequence[Any], mapped: Collection[Weight], stand_ins: dict[Weight, Slot]
    ) -> dict[Weight, Array]:
        """Return the arrays by weight. They may share the caller's memory, and None is left out.

        Args:
            mapped: The weights whose arrays have an extra leading axis.
            stand_ins: Gets the slot of each array that comes as a `Value` with one.
        """
        is_given = list(map(is_not, given, repeat(None)))
        names, weights = list(compress(self.names, is_given)), list(compress(self.weights, is_given))
        given = list(compress(given, is_given))
        if open_logs or Value in map(type, given):
            arrays: list[Array | None] = [None] * len(given)
        else:
            arrays = list(map(call, self._routes(names, weights, given), given))
        for index in compress(range(len(given)), map(is_, arrays, repeat(None))):
            name, weight, array = names[index], weights[index], given[index]
            if type(array) is not Value:
                arrays[index] = weight.fit(name, array, None)
                continue
            if isinstance(array.arrays, TracedArrays):
                arrays[index] = array.to(array.arrays, array.device, array.arrays.narrowed(weight.dtype))
                continue
            weight.check_shape(name, array.shape[weight in mapped :])
            arrays[index] = array.to(weight.arrays, weight.device, weight.dtype)
            if weight in mapped:  # Its gradient has the batch axis, and so is not the weight's own.
                array.track()
            if array.slot is not None:
                stand_ins[weight] = array.slot
        return dict(zip(weights, arrays))

    def _routes(
        self, names: list[str], weights: list[Weight], given: list[Any]
    ) -> list[Callable[[Any], Any]]:
        outline_of = (arrays_of(given[0]) or Arrays).outline_of if given else Arrays.outline_of
        try:
            kinds = weights, list(map(outline_of, given)), list(map(_PLACEMENT, self._watched))
        except AttributeError:
            return [no_route] * len(given)
        known, routes = self._known
        if kinds != known:
            routes = list(map(_route, names, weights, given))
            self._known = kinds, routes
        return routes


def _route(name: str, weight: Weight, array: Any) -> Callable[[Any], Array | None]:
    """Return the quick way for arrays of this kind, which gives None for one that needs the full way."""
    source, value = weight.check(name, array), as_value(array)
    if type(value) is not Value or arrays_of(array) is not value.arrays:
        return no_route
    if (value.device, value.dtype) != (weight.device, weight.dtype):
        return no_route
    return source.plain if source is weight.arrays else route_between(type(array), source, weight.arrays)  # type: ignore[arg-type]
