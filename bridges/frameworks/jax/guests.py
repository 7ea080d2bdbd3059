"""Models whose weights are a tree beside the function: `fn(params, *args)`, Equinox and Linen."""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import numpy as np

from bridges.arrays.convert import to_jax
from bridges.arrays.framework import Array
from bridges.arrays.registry import arrays_of
from bridges.autodiff.weights import Box, Weight
from bridges.errors import ArgumentError
from bridges.frameworks.jax.arrays import ARRAYS
from bridges.frameworks.jax.weights import as_data, is_key, like
from bridges.models import seeds
from bridges.models.guest import Inputs, Mode, Outputs
from bridges.models.watched import WatchedGuest

_KEY_NAMES = ("key", "rng")


class Tree:
    """A pytree whose arrays live in weights."""

    def __init__(self, tree: Any, is_parameter: bool, prefix: str = "") -> None:
        paths, self.structure = jax.tree.flatten_with_path(tree)
        self.names = [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in paths]
        self.constants = [leaf for _, leaf in paths]
        self.boxes: dict[int, Box] = {}
        for index, leaf in enumerate(self.constants):
            if arrays_of(leaf) is not None:
                array = leaf if isinstance(leaf, jax.Array) else jax.numpy.asarray(to_jax(leaf, copy=True))
                self.boxes[index] = Box(as_data(array), ARRAYS, is_parameter and not is_key(array))
                self.constants[index] = array if is_key(array) else None
        self.weights: dict[str, Weight] = {
            ".".join(filter(None, (prefix, self.names[index]))) or "params": box
            for index, box in self.boxes.items()
        }

    def build(self, training: bool | None = None) -> Any:
        leaves = list(self.constants)
        for index, box in self.boxes.items():
            leaves[index] = box.array if leaves[index] is None else like(box.array, leaves[index])
        # Equinox keeps the mode in `inference` fields. If only some are set, that was done on purpose.
        flags = [
            i for i, name in enumerate(self.names) if name.endswith("inference") and type(leaves[i]) is bool
        ]
        if training is False or (training and all(leaves[index] for index in flags)):
            for index in flags:
                leaves[index] = not training
        return self.structure.unflatten(leaves)

    def take(self, tree: Any) -> None:
        leaves, structure = jax.tree.flatten(tree)
        if structure != self.structure:
            raise ArgumentError(f"the new tree must have the structure {self.structure}, not {structure}")
        for index, box in self.boxes.items():
            box.array = as_data(jax.numpy.asarray(leaves[index]))

    def clone(self) -> "Tree":
        twin = copy.copy(self)
        boxes = {box: copy.copy(box) for box in self.weights.values()}
        twin.boxes = {index: boxes[box] for index, box in self.boxes.items()}  # type: ignore[misc]
        twin.weights = {name: boxes[box] for name, box in self.weights.items()}
        return twin


class FunctionGuest(WatchedGuest):
    """`fn(*args)`, or `fn(params, *args)`. With a state, it takes `state` and returns `(y, state)`."""

    is_immutable = True

    def __init__(self, model: Any, params: Any = None, state: Any = None) -> None:
        super().__init__(model)
        self.params = None if params is None else Tree(params, True)
        self.state = None if state is None else Tree(state, False, "state")
        self.generator = None
        if self.wants_key():
            self.generator = Box(None, ARRAYS, is_parameter=False)
            self.generator.is_seed = True
            self.generator.array = jax.numpy.asarray(seeds.source().integers(2**30, size=2).astype(np.uint32))

    def wants_key(self) -> bool:
        return any(name in self.arguments for name in _KEY_NAMES)

    def is_part(self, node: Any) -> bool:
        # A closure's models are constants of the trace, so their values are watched too.
        return type(node).__module__.startswith(("flax.nnx", "keras."))

    def find_weights(self) -> dict[str, Weight]:
        weights = {name: w for tree in (self.params, self.state) if tree for name, w in tree.weights.items()}
        return weights | ({"random.key": self.generator} if self.generator else {})

    def entry_point(self) -> Callable[..., Any]:
        return functools.partial(self.model, None) if self.params else self.model

    def next_key(self, mode: Mode) -> Array:
        assert self.generator is not None
        seed, count = counter = self.generator.array
        if mode.training:
            self.generator.array = counter.at[1].add(1)
        return jax.random.fold_in(jax.random.key(seed), count)

    def keywords(self, inputs: Inputs, mode: Mode) -> dict[str, Any]:
        offered: dict[str, Any] = dict.fromkeys(("train", "training", "is_training"), mode.training)
        offered |= dict.fromkeys(("deterministic", "use_running_average", "inference"), not mode.training)
        if self.generator is not None and FunctionGuest.wants_key(self):
            offered |= dict.fromkeys(_KEY_NAMES, self.next_key(mode))
        return self.with_defaults(inputs, **offered)

    def __call__(self, inputs: Inputs, mode: Mode) -> Outputs:
        function, kwargs = self.bound_function(mode), self.keywords(inputs, mode)
        if self.state is None:
            return Outputs(function(*inputs.args, **kwargs))
        y, state = function(*inputs.args, state=self.state.build(), **kwargs)
        if mode.training:
            self.state.take(state)
        return Outputs(y)

    def bound_function(self, mode: Mode) -> Callable[..., Any]:
        return (
            self.model
            if self.params is None
            else functools.partial(self.model, self.params.build(mode.training))
        )

    def current_params(self) -> Any:
        return self.params and self.params.build()

    def clone(self, memo: dict[int, Any]) -> Self:
        twin = copy.copy(self)
        twin.params, twin.state = (tree and tree.clone() for tree in (self.params, self.state))
        twin.generator, twin._revision = copy.copy(self.generator), -1
        return twin


class EquinoxGuest(FunctionGuest):
    """The module is its own tree of parameters."""

    def __init__(self, model: Any, state: Any = None) -> None:
        owner = getattr(model, "__self__", model)
        super().__init__(getattr(model, "__func__", type(owner).__call__), owner, state)

    @property
    def name(self) -> str:
        return type(self.current_params()).__name__

    def current_model(self) -> Any:
        return self.current_params()


class LinenGuest(FunctionGuest):
    """`params` is what `init` returned, or its "params" alone. Without it, the first call runs `init`."""

    def __init__(self, model: Any, params: Any = None) -> None:
        super().__init__(model)
        self.is_bare = params is not None and not (isinstance(params, Mapping) and "params" in params)
        if params is not None:
            self._take({"params": params} if self.is_bare else params)

    def _take(self, variables: Mapping[str, Any]) -> None:
        self.params = Tree(variables.get("params", {}), True)
        self.state = Tree({name: part for name, part in variables.items() if name != "params"}, False)
        self._revision = -1

    def wants_key(self) -> bool:
        return True

    def entry_point(self) -> Callable[..., Any]:
        return self.model.__call__ if self.model is self.owner else self.model  # type: ignore[no-any-return]

    @property
    def method(self) -> str:
        return "__call__" if self.model is self.owner else self.model.__name__

    def is_built(self) -> bool:
        return self.params is not None

    def build(self, inputs: Inputs) -> None:
        mode = Mode(False)
        self._take(
            self.owner.init(
                self.next_key(mode), *inputs.args, method=self.method, **self.keywords(inputs, mode)
            )
        )

    def __call__(self, inputs: Inputs, mode: Mode) -> Outputs:
        assert self.params is not None
        assert self.state is not None
        state = self.state.build()
        y, updated = self.owner.apply(
            {"params": self.params.build(), **state},
            *inputs.args,
            rngs={"params": self.next_key(mode)},  # every other stream falls back on this one
            mutable=list(state) if mode.training else [],
            method=self.method,
            **self.keywords(inputs, mode),
        )
        if mode.training:
            self.state.take(dict(updated))
        return Outputs(y)

    def current_params(self) -> Any:
        if self.params is None or self.state is None:
            return None
        return self.params.build() if self.is_bare else {"params": self.params.build(), **self.state.build()}
