"""Exports a stage with jax2onnx.

While jax2onnx traces, it replaces many functions of JAX and Flax by versions that take fewer arguments. So the
stage is traced first, with JAX as it is, and jax2onnx only sees a replay of its primitives.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import jax2onnx
import onnx_ir as ir
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.interpreters.partial_eval import dce_jaxpr

from bridges.arrays import trees
from bridges.export.attributes import SavedAttributes
from bridges.export.exporter import OPSET, Argument, FlatFunction, Traced
from bridges.frameworks.jax.export_gaps import mend_pooling, with_translatable_primitives
from bridges.frameworks.jax.shim import JaxShim
from bridges.models.calls import Call


def call_guest(shim: JaxShim, call: Call) -> list[Any]:
    values = {weight: weight.read() for weight in shim.guest.weights().values()}
    with SavedAttributes(shim.guest.settings.found.values()):
        outputs, _ = shim.guest.call_with(values, call.structure.unflatten(call.leaves), call.mode)
    return trees.flatten(outputs)[0]


def to_onnx(function: FlatFunction, arguments: Sequence[Argument]) -> Traced:
    scope = jax.export.SymbolicScope()
    # JAX parses the names of axes, so it gets plain ones.
    names = {size: None for argument in arguments for size in argument.shape if isinstance(size, str)}
    sizes = {name: jax.export.symbolic_shape(f"n{i}", scope=scope)[0] for i, name in enumerate(names)}
    specs = [
        jax.ShapeDtypeStruct(
            [sizes[size] if isinstance(size, str) else size for size in shape], example.dtype
        )
        for _, shape, example in arguments
    ]
    traced = jax.make_jaxpr(lambda *arrays: [jnp.asarray(y) for y in function(arrays)])(*specs)
    # Inference leaves random keys unused, and jax2onnx cannot translate all that makes them.
    jaxpr, _ = dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals), instantiate=True)
    replay = jaxpr_as_fun(with_translatable_primitives(ClosedJaxpr(jaxpr, traced.consts)))
    cumsum = jnp.cumsum
    try:
        model: ir.Model = jax2onnx.to_onnx(
            replay,
            specs,
            opset=OPSET,
            input_names=[argument.name for argument in arguments],
            return_mode="ir",
        )
    finally:
        jnp.cumsum = cumsum  # jax2onnx never takes this one patch back.
    mend_pooling(model)
    return Traced(model)
