"""Models whose weights are a tree beside the function: `fn(params, *args)` and Equinox's modules."""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any, Self, cast

import jax
import jax.numpy as jnp
import numpy as np

from bridges.arrays.framework import Array
from bridges.autodiff.weights import Weight
from bridges.frameworks.jax.flags import is_in_eval_as_a_whole
from bridges.frameworks.jax.trees import Tree, with_distinct_names
from bridges.frameworks.jax.weights import Leaf
from bridges.models import seeds
from bridges.models.guest import Inputs, Mode, Outputs, mode_at, owner_of
from bridges.models.tracing.watched import WatchedGuest

_KEY_NAMES = ("key", "rng")
_TRAINING_NAMES = ("train", "training", "is_training")
_EVAL_NAMES = ("deterministic", "use_running_average", "inference")

Values = dict[Weight, Array]


class FunctionGuest(WatchedGuest):
    """`fn(*args)`, or `fn(params, *args)`. With a state, it takes `state` and returns `(y, state)`."""

    is_immutable = True
    has_weights_as_attributes = False

    def __init__(self, model: Any, params: Any = None, state: Any = None) -> None:
        super().__init__(model)
        self.params = None if params is None else Tree(params, True)
        self.state = None if state is None else Tree(state, False, "state")
        self.generator = None
        if self.wants_key():
            seed_and_count = seeds.source().integers(2**30, size=2).astype(np.uint32)
            with jax.core.eval_context():
                self.generator = Leaf(jnp.asarray(seed_and_count), is_parameter=False, is_seed=True)
        # Equinox keeps the mode in `inference` fields.
        names, constants = (self.params.names, self.params.constants) if self.params else ([], [])
        self._flags = [
            index
            for index, name in enumerate(names)
            if name.rpartition(".")[2] == "inference" and type(constants[index]) is bool
        ]
        flags = [(_layer_class(params, index), constants[index]) for index in self._flags]
        self._is_in_eval = is_in_eval_as_a_whole(flags)

    def wants_key(self) -> bool:
        return any(name in self.arguments for name in _KEY_NAMES)

    def is_part(self, node: Any) -> bool:
        # A closure's models are constants of the trace, so their values are watched too.
        return type(node).__module__.startswith(
            ("flax.nnx", "equinox.nn", "keras.src.layers", "keras.src.models")
        )

    def roots(self) -> list[object]:
        return [self.model, *(part for tree in self._trees() for part in tree.settings())]

    def _trees(self) -> list[Tree]:
        return [tree for tree in (self.params, self.state) if tree is not None]

    def find_weights(self) -> dict[str, Weight]:
        named = [pair for tree in self._trees() for pair in tree.named_weights()]
        return with_distinct_names([*named, ("random.key", self.generator)] if self.generator else named)

    def entry_point(self) -> Callable[..., Any]:
        return functools.partial(self.model, None) if self.params else self.model

    def __call__(self, inputs: Inputs, mode: Mode) -> Outputs:
        return self.call_with({weight: weight.read() for weight in self.weights().values()}, inputs, mode)[0]

    def call_with(
        self, values: Mapping[Weight, Array], inputs: Inputs, mode: Mode
    ) -> tuple[Outputs, list[Array]]:
        after = dict(values)
        return Outputs(self.run(after, inputs, mode)), list(after.values())

    def run(self, values: Values, inputs: Inputs, mode: Mode) -> Any:
        """Call the function on `values`, and put its new state there."""
        args, kwargs = inputs.args, self.keywords(values, inputs, mode)
        if self.params is not None:
            switches = self._is_in_eval or not mode.training
            flags = dict.fromkeys(self._flags if switches else (), not mode.training)
            names = self.params.names
            flags |= {index: True for index in self._flags if mode_at(names[index], mode.overrides) is False}
            args = (self.params.build(values, flags), *args)
        if self.state is None:
            return self.model(*args, **kwargs)
        y, state = self.model(*args, state=self.state.build(values), **kwargs)
        if mode.training:
            self.state.take(state, values)
        return y

    def next_key(self, values: Values, mode: Mode) -> Array:
        assert self.generator is not None
        seed, count = counter = values[self.generator]
        if mode.training:
            values[self.generator] = counter.at[1].add(1)
        return jax.random.fold_in(jax.random.key(seed), count)

    def keywords(self, values: Values, inputs: Inputs, mode: Mode) -> dict[str, Any]:
        offered: dict[str, Any] = dict.fromkeys(_TRAINING_NAMES, mode.training)
        offered |= dict.fromkeys(_EVAL_NAMES, not mode.training)
        if self.generator is not None and FunctionGuest.wants_key(self):
            offered |= dict.fromkeys(_KEY_NAMES, self.next_key(values, mode))
        return self.with_defaults(inputs, **offered)

    def is_in_training(self) -> bool:
        return not self._is_in_eval

    def layer_names(self) -> Mapping[str, str | None] | None:
        if self.params is None or (self.state is not None and not self._flags):
            return None
        if not set(self.arguments).isdisjoint(_TRAINING_NAMES + _EVAL_NAMES):
            return None
        paths = (self.params.names[index].rpartition(".")[0] for index in self._flags)
        return dict.fromkeys(filter(None, paths))

    def set_trainable(self, weight: Weight, trainable: bool) -> None:
        vars(weight)["trainable"] = trainable

    def current_params(self) -> Any:
        return self.params and self.params.build()

    def clone(self, memo: dict[int, Any]) -> Self:
        twin = copy.copy(self)
        twin.params, twin.state = (tree and tree.clone() for tree in (self.params, self.state))
        twin.generator = self.generator and self.generator.clone()
        twin.forget_weights()
        return twin


def _layer_class(tree: Any, index: int) -> type:
    """Return the class of the node that holds the leaf at `index`."""
    node: Any = jax.tree.structure(tree)
    while True:
        for child in node.children():
            if index < child.num_leaves:
                break
            index -= child.num_leaves
        if child.node_data() is None:
            return cast(type, (node.node_data() or (object,))[0])
        node = child


class EquinoxGuest(FunctionGuest):
    """The module is its own tree of parameters."""

    def __init__(self, model: Any, state: Any = None) -> None:
        owner = owner_of(model)
        super().__init__(getattr(model, "__func__", type(owner).__call__), owner, state)
        self._name = type(owner).__name__

    @property
    def name(self) -> str:
        return self._name

    def current_model(self) -> Any:
        return self.current_params()
