"""A model inside JAX's transformations. Its JAX stages are called directly, and the rest through a primitive."""

import dataclasses
import itertools
import weakref
from collections.abc import Callable, Collection, Sequence
from itertools import repeat
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from bridges.arrays.dtypes import FLOAT64, DType
from bridges.arrays.framework import Array
from bridges.autodiff.tape import Flags
from bridges.autodiff.traced import TracedArrays
from bridges.autodiff.weights import Weight
from bridges.errors import ArgumentError, BridgesError, UnsupportedOperationError
from bridges.frameworks.jax import eager
from bridges.frameworks.jax.arrays import ARRAYS
from bridges.frameworks.jax.operations import Root
from bridges.frameworks.jax.primitive import bind
from bridges.hosts.constants import fixed
from bridges.hosts.direct import call_directly, split
from bridges.hosts.hosting import in_another_thread
from bridges.hosts.saved import PassStore
from bridges.hosts.shapes import Spec, infer
from bridges.hosts.steps import Batch, Evaluated, Forward, split_call
from bridges.models.model import Args, Kwargs, Model
from bridges.models.passes import Pass
from bridges.models.shim import Shim
from bridges.models.tracing.traces import static_key

_Result = TypeVar("_Result")
# The integers of a key, as an array or as constants. With None, a guest draws from its own generators.
Key = jax.Array | tuple[int, ...] | None

_MAX_COPIED_BYTES = 2**20
_stores: weakref.WeakKeyDictionary[Model, PassStore] = weakref.WeakKeyDictionary()


class _Tracers(TracedArrays):
    def is_dense(self, leaf: object) -> bool:
        return isinstance(leaf, jax.Array) and isinstance(leaf.dtype, np.dtype)

    def device(self, x: Array) -> str:
        return "cpu" if jax.default_backend() == "cpu" else "cuda:0"  # JAX places the arrays by itself.

    def cast(self, x: Array, device: str, dtype: DType, copy: bool) -> Array:
        return x.astype(self.narrowed(dtype))

    def stop_gradient(self, x: Array) -> Array:
        return jax.lax.stop_gradient(x)


TRACED = _Tracers(ARRAYS)


def outside_traces(function: Callable[..., _Result], *args: Any) -> _Result:
    """Call `function` where none of the caller's transformations or scopes is open."""
    result: _Result = in_another_thread(_with_x64, _has_x64(), function, *args)
    return result


def _has_x64() -> bool:
    return ARRAYS.narrowed(FLOAT64) == FLOAT64


def _with_x64(enabled: bool, function: Callable[..., _Result], *args: Any) -> _Result:
    home: Any = jax if hasattr(jax, "enable_x64") else jax.experimental  # It moved in JAX 0.8.
    with home.enable_x64(enabled):
        return function(*args)


def is_staging() -> bool:
    """Tell whether JAX is recording a program, in which concrete arrays become constants."""
    return isinstance(jax.lax.neg(np.int32(0)), jax.core.Tracer)


@dataclasses.dataclass(eq=False)
class WideningForward(Forward):
    """A call whose int32 inputs may stand for the int64 that JAX lacks without x64.

    They reach a framework as int64 if that is its usual integer. A model that refuses those gets int32.
    """

    def evaluate(self, arrays: Sequence[Any], wanted: Flags, batch: Batch | None = None) -> Evaluated:
        if not self.widens:
            return super().evaluate(arrays, wanted, batch)
        try:
            return super().evaluate(arrays, wanted, batch)
        except BridgesError:
            raise
        except Exception as error:  # No framework has a class of error for a wrong dtype.
            narrow = dataclasses.replace(self, widens=False)
            try:
                evaluated = narrow.evaluate(arrays, wanted, batch)
            except Exception:
                raise error from None
        self.widens, self.outputs = False, narrow.outputs
        return evaluated


def call_step(
    step: Forward,
    arrays: Sequence[Any],
    specs: Sequence[Spec | None] | None = None,
    *,
    store: PassStore | None = None,
    output_shapes: Any = None,
) -> list[Any]:
    """Call a step on JAX's arrays or tracers, and return its results.

    Args:
        specs: Those of the results. Without them, an eager call shows them and a trace infers them,
            and `step` must then serve this one call.
    """
    inputs = [Spec(x.shape, x.dtype) for x in arrays[: len(step.arguments.positions)]]
    if store is None:
        store = _stores.setdefault(step.model, PassStore())
    root = Root(step, store, lambda: specs or outside_traces(infer, step, inputs, output_shapes))
    if specs is not None:
        root.learn(root.find_specs())
    is_plain = not (any(issubclass(cls, jax.core.Tracer) for cls in set(map(type, arrays))) or is_staging())
    if not is_plain and None in map(static_key, step.arguments.constants):
        raise UnsupportedOperationError(
            "under jit, grad or vmap, a model takes only arrays and plain values, such as numbers"
        )
    params = [] if is_plain else arrays[root.params]
    if params and not any(issubclass(cls, jax.core.Tracer) for cls in set(map(type, params))):
        # XLA gives each loop its own copy of a constant, so backward would not find those that a pass borrowed.
        root.copies_params = sum(map(getattr, params, repeat("nbytes"), repeat(0))) <= _MAX_COPIED_BYTES
    results = eager.evaluate(root, list(arrays)) if is_plain else bind(root, arrays)
    structure, others = step.outputs
    if any(static_key(leaf) is None for leaf in others if leaf is not None):
        # JAX cannot follow the arrays inside an object, so only a plain call may return one.
        checked = [fixed(leaf, step.arguments.constants) for leaf in others]
        step.outputs = structure, others if is_plain else checked
    return results


def make_step(
    model: Model, args: Args, kwargs: Kwargs, *names: Any, **options: Any
) -> tuple[Forward, list[Any]]:
    """Return the `Forward` step of a call, and its input arrays. The rest goes to `Forward`."""
    arguments, inputs = split_call(args, kwargs)
    widens = not _has_x64() and any(x.dtype == "int32" for x in inputs)
    widens = widens and any(isinstance(s, Shim) and s.arrays.has_wide_integers for _, s in model.walk())
    options["widens"] = widens
    return WideningForward(model, arguments, *names, **options), inputs


def direct_form(model: Model) -> Model | None:
    """Return the model as `call_split` takes it, or None if no stage of it can be called directly."""
    return split(model, lambda shim: shim.arrays is ARRAYS and shim.compile is not False, has_values=False)


def call_split(
    model: Model,
    args: Args,
    kwargs: Kwargs,
    *,
    training: bool,
    values: dict[Weight, Array],
    key: Key,
    store: PassStore,
    thawed: Collection[Weight] = (),
) -> tuple[Any, Array | None]:
    """Call what `direct_form` gave, and return the outputs and the penalty. The model stays as it is.

    Args:
        values: The arrays to run on in place of some weights' own. The new state is put here.
    """
    shims = [stage for _, stage in model.walk() if isinstance(stage, Shim)]
    weights = dict.fromkeys(weight for shim in shims for weight in shim.own_weights().values())
    state = [weight for weight in weights if not weight.is_parameter and weight not in values]
    generators = [weight for weight in state if weight.is_seed]
    values.update({weight: weight.read() for weight in state})
    if generators and key is None:
        raise ArgumentError(f"{model.name} has random generators, so it needs a key in training mode")
    if generators:
        drawn = _drawn(np.asarray(key) if type(key) is tuple else key, [values[w] for w in generators])
        values.update(zip(generators, drawn))
    numbers = itertools.count()

    def callback(part: Model, run: Pass, args: Args, kwargs: Kwargs) -> tuple[Any, Array | None]:
        return _call_part(part, run, args, kwargs, _key_for(key, next(numbers)), store)

    try:
        return call_directly(
            model, TRACED, callback, args, kwargs, training=training, values=values, thawed=thawed
        )
    except jax.errors.ConcretizationTypeError as error:
        error.add_note(
            "bridges: a JAX stage that needs its inputs' values runs under jit with wrap(..., compile=False)"
        )
        raise


@jax.jit
def _drawn(key: jax.Array, likes: list[jax.Array]) -> list[jax.Array]:
    """Return new states for generators, which follow the integers of a key."""
    source = jax.random.key(0)
    for word in key.ravel():
        source = jax.random.fold_in(source, word)
    keys = jax.random.split(source, len(likes))
    return [(jax.random.bits(k, x.shape, "uint32") >> 2).astype(x.dtype) for k, x in zip(keys, likes)]


def _key_for(key: Key, part: int) -> Key:
    if key is None:
        return None
    return (*key, part) if isinstance(key, tuple) else jnp.append(key, np.array(part, key.dtype))


def _call_part(
    part: Model, run: Pass, args: Args, kwargs: Kwargs, key: Key, store: PassStore
) -> tuple[Any, Array | None]:
    given = {name: weight for name, weight in part.weights().items() if weight in run.values}
    params = {name: weight for name, weight in given.items() if weight.is_parameter}
    state = {name: weight for name, weight in given.items() if not weight.is_parameter}
    step, inputs = make_step(
        *(part, args, kwargs, list(params), list(state), run.training),
        thaws=True,
        has_masks=True,
        regularized=frozenset(run.regularized),
        settings={name: getattr(run, name) for name in ("frozen", "padded", "device", "path")},
    )
    # A weight that another part trains gets no gradient from its frozen use here.
    held = (set(params.values()) if run.frozen else step.plan.layout.only_frozen).difference(run.thawed)
    arrays = [jax.lax.stop_gradient(run.values[w]) if w in held else run.values[w] for w in params.values()]
    arrays += map(run.values.__getitem__, state.values())
    y, penalty, after = step.rebuild(call_step(step, [*inputs, *arrays, key], store=store))
    run.values.update(zip(state.values(), after.values()))
    return y, penalty
