"""JAX behind the contract."""

import sys
from typing import Any

import jax

from bridges.arrays.dtypes import is_differentiable
from bridges.arrays.registry import arrays_of
from bridges.errors import ArgumentError
from bridges.frameworks.jax.arrays import ARRAYS, jax_device
from bridges.frameworks.jax.guests import EquinoxGuest, FunctionGuest, LinenGuest
from bridges.frameworks.jax.programs import Program, ResidualPullback, are_new
from bridges.models.calls import Call, Result
from bridges.models.guest import Guest
from bridges.models.shim import Shim
from bridges.models.traces import TraceCache, call_key
from bridges.models.tracing.watcher import NeedsEager
from bridges.models.watched import WatchedGuest


def _is_instance(candidate: Any, module: str) -> bool:
    return module in sys.modules and isinstance(candidate, sys.modules[module].Module)


class JaxShim(Shim):
    """A function of JAX arrays, or a Flax NNX, Flax Linen, Equinox or Keras model."""

    arrays = ARRAYS
    guest: WatchedGuest
    guest_options = ("params", "state")

    def guest_for(self, model: Any, params: Any = None, state: Any = None) -> Guest:
        owner = getattr(model, "__self__", model)
        if not is_model(owner):
            return FunctionGuest(model, params, state)
        if _is_instance(owner, "flax.linen") and state is None:
            return LinenGuest(model, params)
        if _is_instance(owner, "equinox") and params is None:
            return EquinoxGuest(model, state)
        if params is not None or state is not None:
            raise ArgumentError(
                "Linen takes params=, Equinox takes state=, and an NNX module holds both itself"
            )
        from bridges.frameworks.jax.nnx import NnxGuest

        return NnxGuest(model)

    @property
    def params(self) -> Any:
        """The current parameters, in the structure in which they were given."""
        return self.guest.current_params() if isinstance(self.guest, FunctionGuest) else self.parameters()

    def forget_traces(self) -> None:
        self.traces: TraceCache[Program] = TraceCache(self.guest, self.arrays.name, self.compile is True)

    def execute(self, call: Call) -> Result:
        positions = [index for index, leaf in enumerate(call.leaves) if isinstance(leaf, jax.Array)]
        weights = self.guest.known_weights.values()
        for weight in weights:
            if weight.is_seed and weight.device != call.device:  # `jit` refuses arrays on two devices
                weight.bind(jax.device_put(weight.read(), jax_device(call.device)))
        primals = [call.leaves[position] for position in positions] + [weight.read() for weight in weights]
        key = call_key(call, positions, tuple(weights))
        program = None
        if self.compile is not False and not self.guest.runs_eagerly:
            program = self.traces.find(
                key, call, lambda watcher: Program(self.guest, call, positions, watcher)
            )
            self.eager_reason = self.traces.eager_reason
        try:
            program = program or Program(self.guest, call, positions, None)
            arrays, state, layout, residuals = program.forward(primals)
        except NeedsEager as refusal:
            self.eager_reason, program = str(refusal), Program(self.guest, call, positions, None)
            arrays, state, layout, residuals = program.forward(primals)
        for index, value in zip(layout.updated, state):
            program.weights[index].bind(value)
        # Dispatch is asynchronous, and the caller may refill an input that is shared.
        if call.device == "cpu":
            next((array.block_until_ready() for array in (*arrays, *state) if array is not None), None)
        leaves = [constant if array is None else array for array, constant in zip(arrays, layout.constants)]
        fresh = (
            program.again.compile and are_new(arrays, primals) and not any(map(arrays_of, layout.constants))
        )
        if not program.sources:
            return Result(leaves, layout.structure, None, fresh)
        floats = [array is not None and is_differentiable(array.dtype) for array in arrays]
        return Result(
            leaves, layout.structure, ResidualPullback(program, primals, layout, residuals, floats), fresh
        )


def is_model(candidate: Any) -> bool:
    return any(_is_instance(candidate, module) for module in ("flax.nnx", "flax.linen", "equinox"))


wrap = JaxShim
