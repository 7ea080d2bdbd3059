"""Any model as a pure JAX function."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from bridges.arrays.convert import to_jax
from bridges.arrays.framework import Array
from bridges.autodiff.values import as_value
from bridges.autodiff.weights import check_fit, match
from bridges.errors import ArgumentError, UnsupportedOperationError
from bridges.frameworks.jax.arrays import ARRAYS
from bridges.frameworks.jax.lifting import Lifted
from bridges.frameworks.jax.weights import as_data
from bridges.hosts.hosting import in_another_thread, require_built
from bridges.hosts.shapes import Spec, infer
from bridges.hosts.steps import Forward, Step, split_call
from bridges.models.model import Model
from bridges.models.traces import remembered, static_key


class JaxHost:
    """A `bridges.Model` as a function of its parameters. Shapes come from one call on ones."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._lifted: dict[Hashable, tuple[Forward, Lifted]] = {}

    @property
    def params(self) -> dict[str, Array]:
        """A copy of the parameters that are not frozen. The model keeps the others."""
        require_built(self.model)
        trainable = self.model.trainable_weights()
        return self._copies({name: w.read() for name, w in self.model.weights().items() if w in trainable})

    @property
    def state(self) -> dict[str, Array]:
        """A copy of the buffers, such as running statistics."""
        require_built(self.model)
        return self._copies(self.model.state())

    def _copies(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        if True:  # JAX must own them, so that they can be donated
            values = {name: as_value(array) for name, array in arrays.items()}
            return {name: jnp.copy(v.to(ARRAYS, v.device)).block_until_ready() for name, v in values.items()}

    def __call__(self, params: Mapping[str, Array], /, *args: Any, **kwargs: Any) -> Any:
        """Eval mode, on the model's own state."""
        return self.apply(params, {}, None, args, kwargs, training=False)[0]

    def train(self, params: Any, state: Any, key: Array, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        """Training mode: the outputs and the new state. All randomness follows `key`."""
        return self.apply(params, state, key, args, kwargs)[:2]

    def penalty(self, params: Any, state: Any, key: Array, /, *args: Any, **kwargs: Any) -> Array:
        """The regularisers and `add_loss` terms of the same call as `train`. `apply` gives both in one pass."""
        return self.apply(params, state, key, args, kwargs)[2]

    def apply(
        self,
        params: Mapping[str, Array],
        state: Mapping[str, Array],
        key: Array | None,
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None = None,
        *,
        training: bool = True,
    ) -> tuple[Any, dict[str, Array], Array]:
        """The outputs, the new state and the penalty."""
        if not isinstance(params, Mapping) or not isinstance(state, Mapping):
            raise ArgumentError(
                "the parameters come first: fn(fn.params, x), or fn.train(params, state, key, x)"
            )
        signature, inputs = split_call(args, kwargs or {})
        statics = tuple(map(static_key, signature.constants))
        if None in statics:
            raise UnsupportedOperationError(
                "a JAX function takes only arrays and plain values, such as numbers"
            )
        given = [*inputs, *params.values(), *state.values()]
        arrays = [x if isinstance(x, jax.Array) else jnp.asarray(to_jax(x, copy=True)) for x in given]
        arrays.append(jnp.zeros(2, "uint32") if key is None else as_data(key))
        specs = tuple(Spec(array.shape, array.dtype) for array in arrays)

        def lift() -> tuple[Forward, Lifted]:
            check_fit(self.model.weights(), {**params, **state})
            step = Forward(self.model, signature, list(params), list(state), training)
            return step, Lifted(step, outside_traces(infer, step, specs[: len(inputs)]))

        kind = signature.structure, statics, specs, tuple(params), tuple(state), training
        step, lifted = remembered(self._lifted, kind, lift)
        y, penalty, updated = step.rebuild(lifted.call(arrays))
        return y, updated, jnp.zeros(()) if penalty is None else penalty

    def assign(self, params: Mapping[str, Array], state: Mapping[str, Array] | None = None) -> None:
        """Write trained values back to the model."""
        values = jax.block_until_ready({**params, **(state or {})})
        if True:
            for weight, array in match(self.model.weights(), values, "JAX may donate it").items():
                weight.write(array)


def outside_traces(function: Callable[..., Any], *args: Any) -> Any:
    return in_another_thread(_with_x64, jax.config.jax_enable_x64, function, *args)


def _with_x64(enabled: bool, function: Callable[..., Any], *args: Any) -> Any:
    with jax.enable_x64(enabled):
        return function(*args)


def call_step(step: Step, arrays: list[Any], specs: Sequence[Spec | None]) -> list[Any]:
    """For a library that computes with JAX and keeps the weights itself, as Keras does."""
    return Lifted(step, specs).call(arrays)  # type: ignore[no-any-return]


def is_eager(inputs: Sequence[Any]) -> bool:
    return not any(isinstance(x, jax.core.Tracer) for x in inputs)


def with_values(function: Callable[..., None], arrays: Sequence[Array]) -> None:
    if is_eager(arrays):
        function(*arrays)


def trace_position() -> None:
    """Keras assigns to variables only outside JAX's traces."""


def as_written(function: Callable[..., Any]) -> Callable[..., Any]:
    return function
