"""A step inside JAX's transformations, as a callback with a custom derivative."""

import functools
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.experimental.buffer_callback import buffer_callback

from bridges.arrays import dlpack
from bridges.arrays.dtypes import is_differentiable
from bridges.arrays.memory import address, alias
from bridges.arrays.registry import arrays_named
from bridges.autodiff.tape import Flags
from bridges.frameworks.jax.arrays import ARRAYS
from bridges.frameworks.jax.programs import conjugated
from bridges.hosts.delivery import hand_over
from bridges.hosts.saved import TICKET, PassStore, SavedForward, SavedGradient
from bridges.hosts.shapes import Spec
from bridges.hosts.steps import Step


def _write_results(step: Step, context: Any, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
    """Runs inside the compiled program, on XLA's own buffers."""
    first = next(buffer for buffer in outputs if buffer is not None)
    on_host = first.__dlpack_device__()[0] == dlpack.CPU
    arrays = arrays_named("numpy" if on_host else "cupy")
    if not on_host:
        arrays.xp.cuda.runtime.streamSynchronize(context.stream)
    outs, given = ([None if b is None else arrays.xp.asarray(b) for b in part] for part in (outputs, inputs))
    # A read-only array would be copied for torch, and the guest does not write to what it borrows.
    if on_host:
        given = [x if x is None or x.flags.writeable else alias(x, writable=True) for x in given]
    results = hand_over(step.evaluate(given, (False,) * len(given)), arrays, [None] * len(outs), False)
    for out, result in zip(outs, results):
        if out is not None:
            out[...] = 0 if result is None else result
    if not on_host:
        arrays.waiter(arrays.device(arrays.xp.asarray(first)))()


def _addresses(views: Sequence[Any]) -> Hashable:
    return tuple([x if x is None else address(x) if type(x) is np.ndarray else x.data.ptr for x in views])


class Lifted:
    """A step as a JAX function of a list, with every reverse-mode derivative."""

    def __init__(self, step: Step, specs: Sequence[Spec | None]) -> None:
        self.step, self.specs = step, specs
        self._pairs: dict[Flags, tuple[SavedForward, Lifted, Lifted]] = {}
        shapes = [spec and jax.ShapeDtypeStruct(spec.shape, ARRAYS.narrowed(spec.dtype)) for spec in specs]
        callback = buffer_callback(functools.partial(_write_results, step), shapes, vmap_method="sequential")
        self._run = jax.jit(callback) if any(specs) else lambda arrays: shapes
        self.call = jax.custom_vjp(lambda arrays: self._run(arrays))
        self.call.defvjp(self._forward, self._backward, symbolic_zeros=True)

    def _forward(self, primals: list[Any]) -> tuple[list[Any], Any]:
        arrays = [primal and primal.value for primal in primals]
        wanted = tuple(bool(p and p.perturbed and is_differentiable(p.value.dtype)) for p in primals)
        if wanted not in self._pairs:
            kept = SavedForward(self.step, wanted, PassStore(), _addresses)
            specs = [Spec(array.shape, array.dtype) if flag else None for array, flag in zip(arrays, wanted)]
            self._pairs[wanted] = (
                kept,
                Lifted(kept, [*self.specs, TICKET]),
                Lifted(SavedGradient(kept), specs),
            )
        kept, forward, _ = self._pairs[wanted]
        *results, ticket = forward.call(arrays)
        if not isinstance(ticket, jax.core.Tracer):
            weakref.finalize(ticket, kept.store.drop, int(ticket))
        return results, (arrays, results, ticket, _Static(wanted))

    def _backward(self, held: Any, cotangents: list[Any]) -> tuple[list[Any]]:
        arrays, results, ticket, wanted = held
        given = [
            None if c is None or isinstance(c, SymbolicZero) or not is_differentiable(c.dtype) else c
            for c in cotangents
        ]
        return (
            conjugated(self._pairs[wanted.flags][2].call([*arrays, *conjugated(given), *results, ticket])),
        )


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Static:
    flags: Flags
