"""The JAX primitive that calls a step, with its rules for every transformation.

Each rule binds the primitive again, on the step that `bridges.hosts` derives for that transformation.
"""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive, Var
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe

from bridges.arrays.dtypes import is_differentiable
from bridges.autodiff.tape import Flags
from bridges.errors import UnsupportedOperationError
from bridges.frameworks.jax import callbacks, eager, meshes
from bridges.frameworks.jax.operations import Linear, Mapped, Operation, Saving, specs_of
from bridges.frameworks.jax.pullbacks import conjugated
from bridges.models.shim import Shim

CANNOT_EXPORT = (
    "jax.export and jax2tf cannot store a call of another framework's model. "
    "Use bridges.export on the model or pipeline itself"
)

_PRIMITIVE = Primitive("bridges")
_PRIMITIVE.multiple_results = True


class _Site:
    """One use of an operation. Its operands are the arrays of the step that are neither None nor constants."""

    def __init__(self, operation: Operation, blanks: list[Any], places: list[int]) -> None:
        self.operation, self.blanks, self.places = operation, blanks, places

    def spread(self, operands: Sequence[Any], blanks: list[Any] | None = None) -> list[Any]:
        arrays = list(blanks or self.blanks)
        for place, operand in zip(self.places, operands):
            arrays[place] = operand
        return arrays

    def __call__(self, *operands: jax.Array) -> list[jax.Array]:
        """Run eagerly. JAX's caches hold a parameter only weakly if it can be called."""
        return _present(eager.evaluate(self.operation, self.spread(operands)))

    def __repr__(self) -> str:
        return self.operation.step.model.name


def bind(operation: Operation, arrays: Sequence[Any]) -> list[Any]:
    """Call an operation under JAX's transformations. None stands for no array, and a tuple is a constant key."""
    places = [place for place, x in enumerate(arrays) if x is not None and type(x) is not tuple]
    blanks = [x if type(x) is tuple else None for x in arrays]
    operands = meshes.made_alike([arrays[place] for place in places])
    return _placed(operation, _PRIMITIVE.bind(*operands, site=_Site(operation, blanks, places)))


def _present(results: Sequence[Any]) -> list[Any]:
    return [result for result in results if result is not None]


def _placed(operation: Operation, present: Sequence[Any]) -> list[Any]:
    """Undo `_present`."""
    found = iter(present)
    return [spec and next(found) for spec in operation.specs]


def _abstract(*avals: ShapedArray, site: _Site) -> list[ShapedArray]:
    if not {type(size) for aval in avals for size in aval.shape} <= {int}:
        raise UnsupportedOperationError(CANNOT_EXPORT)
    return meshes.result_types(avals, _present(site.operation.specs))


def _lower(context: mlir.LoweringRuleContext, *operands: Any, site: _Site) -> Any:
    module = context.module_context
    if module.lowering_parameters.for_export:
        raise UnsupportedOperationError(CANNOT_EXPORT)
    call = callbacks.callback_for(site.operation, site.spread, is_on_gpu=module.platforms[0] != "cpu")
    return mlir.lower_fun(call, multiple_results=True)(context, *operands)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, site: _Site) -> tuple[list[Any], list[Any]]:
    operation, arrays = site.operation, site.spread(primals)
    moving = [None if type(t) is ad.Zero or jax.typeof(t).dtype == jax.dtypes.float0 else t for t in tangents]
    moving = operation.without_inert(site.spread(moving, [None] * len(arrays)))
    given, linear = tuple(tangent is not None for tangent in moving), operation.linear
    if not any(given):
        results = bind(operation, arrays)
        changes = [None] * len(results)
    elif linear and all(compress(linear, given)):
        results = bind(operation, arrays)
        changes = bind(operation, [t if flag else x for x, t, flag in zip(arrays, moving, linear)])
    else:
        saving = Saving(operation, given)
        if linear:  # It stays a call of its own, so that it can still be transposed.
            results = bind(operation, arrays)
            record = [None] * (len(results) + 1)
        else:
            record = bind(saving, arrays)
            results = record[:-1]
        changes = bind(Linear(saving, specs_of(arrays)), [*arrays, *moving, *record])
    pairs = [(result, change) for result, change in zip(results, changes) if result is not None]
    return [result for result, _ in pairs], [_tangent(*pair) for pair in pairs]


def _tangent(result: jax.Array, change: jax.Array | None) -> Any:
    if change is not None and is_differentiable(result.dtype):
        return change
    return ad.Zero(jax.typeof(result).to_tangent_aval())


def _transpose(cotangents: Sequence[Any], *operands: Any, site: _Site) -> list[Any]:
    operation, arrays = site.operation, site.spread(operands)
    unknown = tuple(map(ad.is_undefined_primal, arrays))
    if not operation.linear or not all(compress(operation.linear, unknown)):
        raise UnsupportedOperationError(
            f"{site} is not known to be linear, so it cannot be transposed. Use jax.vjp instead"
        )
    given = _placed(operation, [None if type(c) is ad.Zero else jnp.asarray(c) for c in cotangents])
    if not _present(given):
        return [None] * len(operands)
    known = [None if flag else x for x, flag in zip(arrays, unknown)]
    gradients = conjugated(_transposed(operation, unknown, known, conjugated(given)))
    return [gradients[place] for place in site.places]


def _transposed(operation: Operation, unknown: Flags, known: list[Any], cotangents: list[Any]) -> list[Any]:
    """Return the gradient of each unknown array of a linear operation, and None for the others."""
    if isinstance(operation, Mapped):
        keys = [x if type(x) is tuple else None for x in known]

        def one_example(arrays: list[Any], cotangents: list[Any]) -> list[Any]:
            arrays = [key or x for key, x in zip(keys, arrays)]
            return _transposed(operation.parent, unknown, arrays, cotangents)

        axes = [0 if flag else None for flag in operation.mapped]
        rows = jax.vmap(one_example, (axes, 0))([None if type(x) is tuple else x for x in known], cotangents)
        return [g if g is None or flag else g.sum(0) for g, flag in zip(rows, operation.mapped)]
    assert isinstance(operation, Linear)
    start, end = operation.span
    opposite = operation.opposite(unknown[start:end])
    gradients = bind(opposite, [*known[:start], *cotangents, *known[end:]])
    return [*[None] * start, *gradients, *[None] * (len(known) - end)]


def _batch(
    operands: Sequence[Any], axes: Sequence[int | None], *, site: _Site
) -> tuple[list[Any], list[int]]:
    size = next(x.shape[axis] for x, axis in zip(operands, axes) if axis is not None)
    arrays = site.spread([jnp.moveaxis(x, axis, 0) if axis else x for x, axis in zip(operands, axes)])
    mapped = site.spread([axis is not None for axis in axes], [False] * len(arrays))
    operation = Mapped(site.operation, size, tuple(mapped))
    if size:
        results = _present(bind(operation, arrays))
    else:
        results = [jnp.zeros(*spec) for spec in _present(operation.specs)]
    return results, [0] * len(results)


def _drop_unused(used: list[bool], equation: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
    """Leave out the gradients that nobody reads, and save no pass whose ticket nobody reads."""
    if all(used) or not any(used):
        return [any(used)] * len(equation.invars), equation if any(used) else None
    site: _Site = equation.params["site"]
    operation = site.operation.keeping(tuple(map(bool, _placed(site.operation, used))))
    params = {"site": _Site(operation, site.blanks, site.places)}
    outputs = list(compress(equation.outvars, used))
    return [True] * len(equation.invars), equation.replace(outvars=outputs, params=params)


def _under_checkpoint(
    policy: object, unknown: Sequence[bool], at_hand: Sequence[bool], equation: JaxprEqn
) -> tuple[JaxprEqn | None, JaxprEqn | None, list[bool], list[bool], list[Var]]:
    """Return a call for forward and for backward, which results each has, and the operands to keep.

    JAX would call the model again and trust the results. If its own Python could make those differ, they
    are kept instead, so that backward can check its repeat against them.
    """
    site: _Site = equation.params["site"]
    yes, no = [True] * len(equation.outvars), [False] * len(equation.outvars)
    kept = [x for x, flag in zip(equation.invars, at_hand) if isinstance(x, Var) and not flag]
    if any(unknown):
        return None, equation, yes, yes, kept
    if all(stage.is_repeatable() for _, stage in site.operation.step.model.walk() if isinstance(stage, Shim)):
        return equation, equation, no, yes, kept
    params = {"site": _Site(site.operation.without_saving(), site.blanks, site.places)}
    return equation.replace(params=params), None, no, no, []


_PRIMITIVE.def_impl(lambda *operands, site: site(*operands))
_PRIMITIVE.def_abstract_eval(_abstract)
mlir.register_lowering(_PRIMITIVE, _lower)
ad.primitive_jvps[_PRIMITIVE] = _jvp
ad.primitive_transposes[_PRIMITIVE] = _transpose
batching.primitive_batchers[_PRIMITIVE] = _batch
pe.dce_rules[_PRIMITIVE] = _drop_unused
pe.partial_eval_jaxpr_custom_rules[_PRIMITIVE] = _under_checkpoint
