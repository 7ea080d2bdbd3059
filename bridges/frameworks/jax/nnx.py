"""Flax NNX modules, whose variables are updated in place."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax import nnx

from bridges.arrays.framework import Array
from bridges.autodiff.weights import Weight
from bridges.frameworks.jax.arrays import ARRAYS
from bridges.frameworks.jax.weights import as_data, like
from bridges.models.guest import Inputs, Mode, Outputs
from bridges.models.watched import WatchedGuest

_EVAL_FLAGS = ("deterministic", "use_running_average")


class NnxWeight(Weight):
    arrays = ARRAYS

    def __init__(self, holder: Any) -> None:
        super().__init__(holder)
        self.is_parameter = isinstance(holder, nnx.Param)
        self.is_seed = isinstance(holder, nnx.RngState)

    def read(self) -> Array:
        return as_data(self.holder.get_value())

    def bind(self, array: Array) -> None:
        self.holder.set_value(like(array, self.holder.get_value()))


class NnxGuest(WatchedGuest):
    runs_on_a_replica = True
    ignored = ("_pytree__state", "_pytree__nodes")

    def is_part(self, node: Any) -> bool:
        return isinstance(node, nnx.Pytree)

    def named_parts(self, node: Any) -> Mapping[str, Any]:
        return {str(index): item for index, item in enumerate(node)} if isinstance(node, nnx.List) else {}

    def weight_for(self, node: Any) -> Weight | None:
        holds_array = isinstance(node, nnx.Variable) and isinstance(node.get_value(), jax.Array)
        return NnxWeight.of(node) if holds_array else None

    def entry_point(self) -> Callable[..., Any]:
        return self.model.__call__ if self.model is self.owner else self.model  # type: ignore[no-any-return]

    def call_with(
        self, values: Mapping[Weight, Array], inputs: Inputs, mode: Mode
    ) -> tuple[Outputs, list[Array]]:
        """Runs a clone, since NNX lets no trace change a variable that was made outside it."""
        clone = nnx.clone(self.owner)
        twins = {
            id(node): twin for (_, node), (_, twin) in zip(nnx.iter_graph(self.owner), nnx.iter_graph(clone))
        }
        weights = [NnxWeight(twins[id(weight.holder)]) for weight in values]
        for weight, value in zip(weights, values.values()):
            weight.bind(value)
        flags = [
            getattr(node, name, None) for node in twins.values() if self.is_part(node) for name in _EVAL_FLAGS
        ]
        if not mode.training:
            clone.eval()
        elif False not in flags:  # if only some parts are in eval, that was done on purpose
            clone.train()
        function = clone if self.model is self.owner else getattr(clone, self.model.__name__)
        kwargs = self.with_defaults(inputs, train=mode.training, training=mode.training)
        return Outputs(function(*inputs.args, **kwargs)), [weight.read() for weight in weights]
