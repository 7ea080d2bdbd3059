"""Flax Linen modules, whose variables are a tree of collections."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax import errors

from bridges.frameworks.jax.guests import FunctionGuest, Values
from bridges.frameworks.jax.trees import Tree
from bridges.frameworks.jax.weights import with_values
from bridges.models.guest import Inputs, Mode

_USUAL_COLLECTIONS = frozenset({"params", "batch_stats", "cache"})


class LinenGuest(FunctionGuest):
    """A module, one of its methods, or its `apply`.

    `params` is what `init` returned, or its "params" alone. Without it, the first call runs `init`.
    """

    def __init__(self, model: Any, params: Any = None) -> None:
        super().__init__(model)
        name = "__call__" if model is self.owner else model.__name__
        self.is_apply = name == "apply"
        self.method = "__call__" if self.is_apply else name
        self.is_bare = params is not None and not _looks_like_variables(params)
        if params is not None:
            self._take({"params": params} if self.is_bare else params)

    def _take(self, variables: Mapping[str, Any]) -> None:
        # A function's weights are named by their path in its first argument.
        prefix = "params" if self.is_apply and not self.is_bare else ""
        self.has_params = "params" in variables
        self.state = Tree({name: part for name, part in variables.items() if name != "params"}, False)
        self.params = Tree(variables.get("params", {}), True, prefix)
        self.forget_weights()

    @property
    def name(self) -> str:
        return type(self.owner).__name__ if self.is_apply else super().name

    def wants_key(self) -> bool:
        return True

    def entry_point(self) -> Callable[..., Any]:
        return getattr(self.owner, self.method)  # type: ignore[no-any-return]

    def with_defaults(self, inputs: Inputs, **offered: Any) -> dict[str, Any]:
        """Linen refuses a mode that the module was built with, so a layer that was built frozen stays so."""
        free = {
            name: value
            for name, value in offered.items()
            if not isinstance(getattr(self.owner, name, None), bool)
        }
        return super().with_defaults(inputs, **free)

    def is_built(self) -> bool:
        return self.params is not None

    def build(self, inputs: Inputs) -> None:
        # Under a host's `jit` the inputs have no values, and the weights must still get real ones.
        with jax.core.eval_context():
            self._take(self._init(jax.tree.map(with_values, inputs)))

    def _init(self, inputs: Inputs) -> Any:
        assert self.generator is not None
        mode, values = Mode(False), Values({self.generator: self.generator.read()})
        options = {"method": self.method} | self.keywords(values, inputs, mode)
        options = {name: value for name, value in options.items() if name not in ("rngs", "mutable")}
        return self.owner.init(self.next_key(values, mode), *inputs.args, **options)

    def run(self, values: Values, inputs: Inputs, mode: Mode) -> Any:
        assert self.params is not None
        assert self.state is not None
        state = self.state.build(values)
        options = {
            "rngs": {"params": self.next_key(values, mode)},  # Every other stream falls back on this one.
            "mutable": list(state) if mode.training else [],
            "method": self.method,
        } | self.keywords(values, inputs, mode)
        try:
            result = self.owner.apply({"params": self.params.build(values), **state}, *inputs.args, **options)
        except errors.ScopeCollectionNotFound:
            self._reconsider(inputs)
            raise
        if not inputs.kwargs.keys().isdisjoint(("mutable", "capture_intermediates")):
            return result  # The caller has asked `apply` for the collections, and deals with them.
        y, updated = result
        if mode.training:
            self.state.take(dict(updated), values)
        return y

    def _reconsider(self, inputs: Inputs) -> None:
        """Ask the module whether what looked like bare parameters are collections with names of its own."""
        if self.is_bare and "params" not in jax.eval_shape(lambda: self._init(inputs)):
            variables, self.is_bare = self.current_params(), False
            self._take(variables)

    def current_params(self) -> Any:
        if self.params is None or self.state is None:
            return None
        if self.is_bare:
            return self.params.build()
        return ({"params": self.params.build()} if self.has_params else {}) | self.state.build()


def _looks_like_variables(tree: Any) -> bool:
    return isinstance(tree, Mapping) and not (tree and _USUAL_COLLECTIONS.isdisjoint(tree))
