"""Mends what jax2onnx cannot translate, or translates into something that onnxruntime cannot run."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx_ir as ir
from jax.extend.core import ClosedJaxpr, JaxprEqn

_MOST_POOLED_AXES = 3


def with_translatable_primitives(traced: ClosedJaxpr) -> ClosedJaxpr:
    """Replace the primitives that jax2onnx cannot translate, at any depth, by others that compute the same."""
    equations = []
    for equation in traced.jaxpr.eqns:
        params = {
            name: with_translatable_primitives(value) if isinstance(value, ClosedJaxpr) else value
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


def mend_pooling(model: ir.Model) -> None:
    """jax2onnx pools over all axes of an image, behind two new ones, and onnxruntime refuses that many."""
    for node in list(model.graph.all_nodes()):
        if (
            node.op_type == "MaxPool"
            and len(node.attributes.get_ints("kernel_shape", ())) > _MOST_POOLED_AXES
        ):
            _pool_fewer_axes(node)


def _pool_fewer_axes(pool: ir.Node) -> None:
    """Move two axes that the window leaves alone to the front, as the batch and the channels."""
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
