"""Flax NNX modules, whose variables are updated in place."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from bridges.arrays.framework import Array
from bridges.autodiff.weights import Weight
from bridges.frameworks.jax import internals
from bridges.frameworks.jax.flags import is_in_eval_as_a_whole
from bridges.frameworks.jax.replicas import Part, Replica, raw_value, set_raw_value
from bridges.frameworks.jax.trees import with_distinct_names
from bridges.frameworks.jax.weights import JaxWeight, as_data, like
from bridges.models.guest import Inputs, Mode, Outputs, mode_at
from bridges.models.tracing.watched import WatchedGuest
from bridges.models.tracing.watcher import NeedsEager

_EVAL_FLAGS = ("deterministic", "use_running_average")


class NnxWeight(JaxWeight):
    """The array in a variable, or one of them if the variable holds a tree."""

    trainable = False

    def __init__(self, holder: nnx.Variable[Any], index: int = 0) -> None:
        super().__init__(holder)
        self.index = index
        self.is_parameter, self.is_seed = isinstance(holder, nnx.Param), isinstance(holder, nnx.RngState)

    def reconnect(self) -> None:
        """Choose the way to the array, by what the variable holds now."""
        if internals.has_value_in(self.holder, internals.NNX_VALUE):
            self.connect_to_field(internals.NNX_VALUE)
        else:
            self.connect(*(functools.partial(way, self.holder, self.index) for way in (_get_leaf, _put_leaf)))
        self.trainable = self.is_parameter and self._is_float


def _get_leaf(variable: nnx.Variable[Any], index: int) -> Array:
    leaf = jax.tree.leaves(raw_value(variable))[index]
    if isinstance(leaf, jax.Array):
        return leaf
    return jnp.array(leaf) if isinstance(leaf, np.ndarray) else leaf[...]


def _put_leaf(variable: nnx.Variable[Any], index: int, array: Array) -> None:
    leaves, structure = jax.tree.flatten(raw_value(variable))
    if _is_reference(leaves[index]):
        leaves[index][...] = array
    else:
        leaves[index] = array
        set_raw_value(variable, jax.tree.unflatten(structure, leaves))


def _is_reference(leaf: object) -> bool:
    return type(leaf).__name__ in ("Ref", "MutableArray")


def _weights_in(variable: nnx.Variable[Any]) -> dict[str, NnxWeight]:
    """Return the weights by their path in the variable. State that is a tree, as `sow` makes, has none."""
    found = {}
    for index, (path, leaf) in enumerate(jax.tree.leaves_with_path(raw_value(variable))):
        is_array = isinstance(leaf, jax.Array | np.ndarray) or _is_reference(leaf)
        if is_array and (not path or isinstance(variable, nnx.Param)):
            weight = NnxWeight.of(variable, index) if index else NnxWeight.of(variable)
            weight.reconnect()
            found[jax.tree_util.keystr(path, simple=True, separator=".")] = weight
    return found


class NnxGuest(WatchedGuest):
    """Each call runs on a replica, since NNX lets no trace change a variable that was made outside it."""

    runs_on_a_replica = True
    ignored = internals.NNX_BOOK_KEEPING
    weight_settings = (internals.NNX_METADATA,)

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._readers: list[Callable[[], object]] = []
        self._kinds: list[type] = []
        flags = self._flags()
        is_in_eval = is_in_eval_as_a_whole([(type(layer), getattr(layer, name)) for layer, name in flags])
        # These flags were set before the model was wrapped, and not by its `eval`.
        self._frozen = [] if is_in_eval else [pair for pair in flags if getattr(*pair)]

    def is_part(self, node: Any) -> bool:
        return isinstance(node, Part)

    def named_parts(self, node: Any) -> Mapping[str, Any]:
        is_list: bool = isinstance(node, getattr(nnx, "List", ()))
        return {str(index): item for index, item in enumerate(node)} if is_list else {}

    def weights(self) -> Mapping[str, Weight]:
        # A variable may have been given a NumPy array, or its first array.
        if list(map(type, map(operator.call, self._readers))) != self._kinds:
            self.forget_weights()
        return super().weights()

    def find_weights(self) -> dict[str, Weight]:
        """NNX says which variables there are. They keep the names and the order of their attribute paths."""
        graph = {id(node): (path, node) for path, node in nnx.iter_graph(self.owner)}
        names = {id(node): name for name, node in self.settings.found.items() if id(node) in graph}
        names |= {key: ".".join(map(str, path)) for key, (path, _) in graph.items() if key not in names}
        variables = [(name, v) for key, name in names.items() if isinstance(v := graph[key][1], nnx.Variable)]
        self._readers = [
            functools.partial(getattr, v, internals.NNX_VALUE)
            if internals.has_value_in(v, internals.NNX_VALUE)
            else functools.partial(raw_value, v)
            for _, v in variables
        ]
        self._kinds = list(map(type, map(operator.call, self._readers)))
        self._frozen = [pair for pair in self._frozen if getattr(*pair, False)]
        return with_distinct_names(
            (f"{name}.{path}" if path else name, weight)
            for name, variable in variables
            for path, weight in _weights_in(variable).items()
        )

    def entry_point(self) -> Callable[..., Any]:
        return self.model.__call__ if self.model is self.owner else self.model  # type: ignore[no-any-return]

    def call_with(
        self, values: Mapping[Weight, Array], inputs: Inputs, mode: Mode
    ) -> tuple[Outputs, list[Array]]:
        return self._call_a_replica(values, inputs, mode)[:2]

    def call_and_keep(
        self, values: Mapping[Weight, Array], inputs: Inputs, mode: Mode, is_traced: bool
    ) -> tuple[Outputs, list[Array]]:
        outputs, after, replica = self._call_a_replica(values, inputs, mode)
        for write in replica.writes():
            if is_traced:
                raise NeedsEager(f"it writes to `{write.name}`")
            replica.copy_back(write)
        return outputs, after

    def _call_a_replica(
        self, values: Mapping[Any, Array], inputs: Inputs, mode: Mode
    ) -> tuple[Outputs, list[Array], Replica]:
        replica = Replica(self.owner)
        places = [(replica.twin_of(weight.holder), weight.index) for weight in values]
        for place, value in zip(places, values.values()):
            _put_leaf(*place, like(value, _get_leaf(*place)))
        before = [_get_leaf(*place) for place in places]
        for layer, name in self._flags_to_switch(mode):
            setattr(replica.twin_of(layer), name, not mode.training)
        for path, layer in self._layers_by_path().items() if mode.overrides else ():
            if mode_at(path, mode.overrides) is False:
                for name in filter(vars(layer).__contains__, _EVAL_FLAGS):
                    setattr(replica.twin_of(layer), name, True)
        replica.mark(unwatched={id(weight.holder) for weight in values})
        function = replica.root if self.model is self.owner else getattr(replica.root, self.model.__name__)
        y = function(*inputs.args, **self.with_defaults(inputs, train=mode.training, training=mode.training))
        now = (_get_leaf(*place) for place in places)
        after = [
            value if new is old else as_data(new) for value, old, new in zip(values.values(), before, now)
        ]
        return Outputs(y), after, replica

    def _layers_by_path(self) -> dict[str, Any]:
        return {path: part for path, part in self.settings.found.items() if isinstance(part, nnx.Module)}

    def layer_names(self) -> Mapping[str, str | None] | None:
        self.weights()
        takes_a_mode = {"train", "training"}.intersection(self.arguments)
        return None if takes_a_mode else dict.fromkeys(filter(None, self._layers_by_path()))

    def is_in_training(self) -> bool:
        return not is_in_eval_as_a_whole(
            [(type(layer), getattr(layer, name)) for layer, name in self._flags()]
        )

    def set_trainable(self, weight: Weight, trainable: bool) -> None:
        vars(weight)["trainable"] = trainable

    def _flags(self) -> list[tuple[Any, str]]:
        layers = (node for _, node in nnx.iter_graph(self.owner) if isinstance(node, nnx.Module))
        return [(layer, name) for layer in layers for name in _EVAL_FLAGS if hasattr(layer, name)]

    def _flags_to_switch(self, mode: Mode) -> list[tuple[Any, str]]:
        flags = self._flags()
        if not mode.training:
            return flags
        if any(
            getattr(*pair) is False for pair in flags
        ):  # If only some parts are in eval, that is on purpose.
            return [pair for pair in flags if getattr(*pair) is None]
        frozen = {(id(layer), name) for layer, name in self._frozen}
        return [(layer, name) for layer, name in flags if (id(layer), name) not in frozen]
