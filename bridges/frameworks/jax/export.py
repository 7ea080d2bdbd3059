"""Exports a stage with jax2onnx.

While jax2onnx traces, it replaces many functions of JAX and Flax by versions that take fewer arguments. So the
stage is traced first, with JAX as it is, and jax2onnx only sees a replay of its primitives.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import jax2onnx
import numpy as np
import onnx_ir as ir
from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxpr_as_fun
from jax.interpreters.partial_eval import dce_jaxpr

from bridges.arrays import trees
from bridges.export.attributes import SavedAttributes
from bridges.export.exporter import OPSET, Argument, FlatFunction, Traced
from bridges.frameworks.jax.shim import JaxShim
from bridges.models.calls import Call

_MOST_POOLED_AXES = 3  # in onnxruntime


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
    replay = jaxpr_as_fun(_mended(ClosedJaxpr(jaxpr, traced.consts)))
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
    for node in list(model.graph.all_nodes()):
        if (
            node.op_type == "MaxPool"
            and len(node.attributes.get_ints("kernel_shape", ())) > _MOST_POOLED_AXES
        ):
            _pool_fewer_axes(node)
    return Traced(model)


def _mended(traced: ClosedJaxpr) -> ClosedJaxpr:
    """Replace the primitives that jax2onnx cannot translate, at any depth, by others that compute the same."""
    equations = []
    for equation in traced.jaxpr.eqns:
        params = {
            name: _mended(value) if isinstance(value, ClosedJaxpr) else value
            for name, value in equation.params.items()
        }
        equation = equation.replace(params=params)
        if substitute := _substitute_for(equation):
            [call] = jax.make_jaxpr(jax.jit(substitute))(*(atom.aval for atom in equation.invars)).eqns
            equation = call.replace(invars=equation.invars, outvars=equation.outvars)
        equations.append(equation)
    return ClosedJaxpr(traced.jaxpr.replace(eqns=equations), traced.consts)


def _substitute_for(equation: JaxprEqn) -> Callable[..., Any] | None:
    """jax2onnx lacks reverse scans, and its `pad` and `clamp` fail on arrays with an open axis."""
    name, params = equation.primitive.name, equation.params
    if name == "scan" and params["reverse"]:
        return functools.partial(_scan_flipped, equation)
    if name == "pad" and all(min(low, high) >= 0 == inner for low, high, inner in params["padding_config"]):
        return functools.partial(_pad_by_joining, params["padding_config"])
    if name == "clamp":
        return lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high)
    return None


def _scan_flipped(scan: JaxprEqn, *inputs: jax.Array) -> list[jax.Array]:
    carried = scan.params["num_carry"]
    whole = scan.params["num_consts"] + carried
    steps = [jax.lax.rev(x, (0,)) for x in inputs[whole:]]
    outputs = scan.primitive.bind(*inputs[:whole], *steps, **scan.params | {"reverse": False})
    return [*outputs[:carried], *(jax.lax.rev(y, (0,)) for y in outputs[carried:])]


def _pad_by_joining(widths: Sequence[tuple[int, int, int]], x: jax.Array, value: jax.Array) -> jax.Array:
    for axis, (low, high, _) in enumerate(widths):
        before, after = (
            [jnp.full((*x.shape[:axis], size, *x.shape[axis + 1 :]), value)] if size != 0 else []
            for size in (low, high)
        )
        x = jax.lax.concatenate([*before, x, *after], axis)
    return x


def _pool_fewer_axes(pool: ir.Node) -> None:
    """jax2onnx pools over all axes of an image, behind two new ones. Use its own batch and channels instead."""
    settings = {name: list(attribute.as_ints()) for name, attribute in pool.attributes.items()}
    rank = len(settings["kernel_shape"])
    rows = {name: np.reshape(values, (-1, rank)) for name, values in settings.items()}  # `pads` has two rows.
    is_untouched = np.all([(row == int(name != "pads")).all(0) for name, row in rows.items()], 0)
    order = [int(axis) for axis in np.argsort(~is_untouched, kind="stable")]
    if is_untouched.sum() < 2:
        return
    tape = ir.tape.Tape()
    added = tape.op("Constant", [], {"value_ints": [0, 1]})
    x = tape.op("Transpose", [tape.op("Squeeze", [pool.inputs[0], added])], {"perm": order})
    y = tape.op("MaxPool", [x], {name: row[:, order[2:]].ravel().tolist() for name, row in rows.items()})
    y = tape.op("Unsqueeze", [tape.op("Transpose", [y], {"perm": np.argsort(order).tolist()}), added])
    assert pool.graph is not None
    ir.convenience.replace_nodes_and_values(pool.graph, pool, [pool], tape.nodes, pool.outputs, [y])
