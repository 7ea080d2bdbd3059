"""Any model as a pure JAX function. Backward runs the pass again, so nothing is kept that could leak."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.experimental.buffer_callback import buffer_callback

from bridges.arrays import dlpack
from bridges.arrays.convert import to_jax
from bridges.arrays.dtypes import is_differentiable
from bridges.arrays.framework import Array
from bridges.arrays.memory import alias
from bridges.arrays.registry import arrays_named
from bridges.errors import ArgumentError, UnsupportedOperationError
from bridges.frameworks.jax.arrays import ARRAYS
from bridges.frameworks.jax.programs import conjugated
from bridges.frameworks.jax.weights import as_data
from bridges.models.hosting import (
    Flags,
    Gradient,
    Invocation,
    Spec,
    Step,
    in_another_thread,
    lock_of,
    require_built,
    split_call,
)
from bridges.models.model import Model
from bridges.models.traces import MAX_KEPT, static_key
from bridges.models.values import as_value
from bridges.models.weights import match


def _write_results(step: Step, context: Any, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
    """Runs inside the compiled program, on XLA's own buffers."""
    first = next(buffer for buffer in outputs if buffer is not None)
    on_host = first.__dlpack_device__()[0] == dlpack.CPU
    arrays = arrays_named("numpy" if on_host else "cupy")
    if on_host:  # the guest does not write to what it borrows
        views = [
            [None if b is None else alias(np.asarray(b), writable=True) for b in part]
            for part in (outputs, inputs)
        ]
    else:
        arrays.xp.cuda.runtime.streamSynchronize(context.stream)
        views = [[None if b is None else arrays.xp.asarray(b) for b in part] for part in (outputs, inputs)]
    results = step.evaluate(views[1], (False,) * len(inputs))[0]
    for out, result in zip(views[0], results):
        if out is not None:
            out[...] = 0 if result is None else as_value(result).to(arrays, arrays.device(out), out.dtype)
    if not on_host:
        arrays.waiter(arrays.device(next(out for out in views[0] if out is not None)))()


class Lifted:
    """A step as a JAX function of a list, with every reverse-mode derivative."""

    def __init__(self, step: Step, specs: Sequence[Spec | None]) -> None:
        self.step = step
        self._gradients: dict[Hashable, Lifted] = {}
        shapes = [spec and jax.ShapeDtypeStruct(spec.shape, ARRAYS.narrowed(spec.dtype)) for spec in specs]
        callback = buffer_callback(functools.partial(_write_results, step), shapes, vmap_method="sequential")
        self._run = jax.jit(callback) if any(specs) else lambda arrays: shapes
        self.call = jax.custom_vjp(lambda arrays: self._run(arrays))
        self.call.defvjp(self._forward, self._backward, symbolic_zeros=True)

    def _forward(self, primals: list[Any]) -> tuple[list[Any], Any]:
        arrays = [primal and primal.value for primal in primals]
        wanted = tuple(bool(p and p.perturbed and is_differentiable(p.value.dtype)) for p in primals)
        return self.call(arrays), (arrays, _Static(wanted))

    def _backward(self, held: Any, cotangents: list[Any]) -> tuple[list[Any]]:
        arrays, wanted = held[0], held[1].flags
        given = [
            None if c is None or isinstance(c, SymbolicZero) or not is_differentiable(c.dtype) else c
            for c in cotangents
        ]
        if wanted not in self._gradients:
            specs = [Spec(array.shape, array.dtype) if flag else None for array, flag in zip(arrays, wanted)]
            self._gradients[wanted] = Lifted(Gradient(self.step, wanted), specs)
        return (conjugated(self._gradients[wanted].call([*arrays, *conjugated(given)])),)


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Static:
    flags: Flags


class JaxHost:
    """A `bridges.Model` as a function of its parameters. Shapes come from one call on ones."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._lifted: dict[Hashable, tuple[Invocation, Lifted]] = {}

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
        with lock_of(self.model):  # JAX must own them, so that they can be donated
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
        structure, constants, positions, inputs = split_call(args, dict(kwargs or {}))
        statics = tuple(map(static_key, constants))
        if None in statics:
            raise UnsupportedOperationError(
                "a JAX function takes only arrays and plain values, such as numbers"
            )
        given = [*inputs, *params.values(), *state.values()]
        arrays = [x if isinstance(x, jax.Array) else jnp.asarray(to_jax(x, copy=True)) for x in given]
        arrays.append(jnp.zeros(2, "uint32") if key is None else as_data(key))
        specs = tuple(Spec(array.shape, array.dtype) for array in arrays)
        signature = structure, statics, specs, tuple(params), tuple(state), training
        if signature not in self._lifted:
            if len(self._lifted) >= MAX_KEPT:
                self._lifted.clear()
            step = Invocation(
                self.model, structure, constants, positions, list(params), list(state), training
            )
            self._lifted[signature] = step, Lifted(step, outside_traces(step.infer, specs))
        step, lifted = self._lifted[signature]
        y, penalty, updated = step.rebuild(lifted.call(arrays))
        return y, updated, jnp.zeros(()) if penalty is None else penalty

    def assign(self, params: Mapping[str, Array], state: Mapping[str, Array] | None = None) -> None:
        """Write trained values back to the model."""
        values = jax.block_until_ready({**params, **(state or {})})
        with lock_of(self.model):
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


def with_value(function: Callable[[Any], None], array: Array) -> None:
    if is_eager([array]):
        function(array)


def as_written(function: Callable[..., Any]) -> Callable[..., Any]:
    return function
