"""One call of a hosted model, from the user's named arrays. The function and the modules all call this."""

from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bridges.arrays import trees
from bridges.arrays.convert import to_jax
from bridges.arrays.dtypes import DType
from bridges.arrays.framework import Array
from bridges.arrays.registry import arrays_named, arrays_of
from bridges.autodiff.values import Value
from bridges.autodiff.weights import Weight, check_fit, match
from bridges.errors import ArgumentError, UnsupportedArrayError
from bridges.frameworks.jax.arrays import ARRAYS
from bridges.frameworks.jax.eager import uncommitted
from bridges.frameworks.jax.lifting import Key, call_split, call_step, direct_form, is_staging, make_step
from bridges.frameworks.jax.weights import as_data
from bridges.hosts.exporting import EXPORT
from bridges.hosts.hosting import require_built
from bridges.hosts.saved import PassStore
from bridges.interrupts import uninterrupted
from bridges.models.isolation.locks import with_locks
from bridges.models.model import Model
from bridges.models.plans import Layout, Signature
from bridges.training import extras

Named = Mapping[str, jax.Array]
NO_KEY = (0, 0)  # A call without a key is still a pure function.
_SHAPE, _DTYPE = attrgetter("aval.shape"), attrgetter("aval.dtype")
_HALVES = frozenset(map(np.dtype, (jnp.bfloat16, jnp.float16)))


class HostedModel:
    """A model with all that its calls from JAX share. It is no pytree, so a module can hold it as a constant."""

    def __init__(self, guest: Model, output_shapes: Any) -> None:
        self.guest, self.output_shapes, self.store = guest, output_shapes, PassStore()
        self._direct = direct_form(guest)
        self._checked: object = None
        self._constants: set[Weight] = set()  # The weights whose values compiled programs may hold.

    def __reduce__(self) -> tuple[type, tuple[Model, Any]]:
        return HostedModel, (self.guest, self.output_shapes)

    def __repr__(self) -> str:
        return repr(self.guest)

    def read(self, *, params: bool) -> dict[str, jax.Array]:
        """Return copies of the trainable parameters, or of the state, that JAX owns and may donate."""
        require_built(self.guest)
        weights = self.guest.weights()
        is_wanted = self.guest.trainable_weights().__contains__ if params else _is_state
        weights = {name: weight for name, weight in weights.items() if is_wanted(weight)}
        if is_staging():
            self._constants.update(weights.values())

        def snapshot() -> dict[str, Value]:
            # JAX may be running a callback that needs the lock, so nothing here may wait for JAX.
            values = {name: Value(weight.read(), weight.arrays) for name, weight in weights.items()}
            return {name: _private(value) for name, value in values.items()}

        with jax.core.eval_context():
            values = with_locks([stage.lock for _, stage in self.guest.walk() if stage.lock], snapshot, False)
            return {name: _owned(values.pop(name)) for name in weights}

    def assign(self, given: Mapping[str, Array]) -> None:
        if any(isinstance(x, jax.core.Tracer) for x in given.values()):
            raise ArgumentError("assign changes the model, so call it outside jit, grad and vmap")
        given = {name: _whole(x) for name, x in given.items()}
        values = match(self.guest.weights(), jax.block_until_ready(given), "JAX may donate it")
        jax.block_until_ready(list(values.values()))
        self.guest.locked(lambda: uninterrupted(_write, values))
        if not all(weight.is_parameter for weight in values):
            self.guest.locked(lambda: extras.unpack(self.guest, b""))  # `Normalization` reads its state once.
        if not self._constants.isdisjoint(values):
            # JAX cannot forget only the programs that hold the old values.
            self._constants.clear()
            jax.clear_caches()

    def call(
        self,
        params: Named,
        state: Named,
        key: Key,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        training: bool,
    ) -> tuple[Any, dict[str, jax.Array], jax.Array | None]:
        """Return the outputs, the new state, and the penalty if there is one."""
        if not isinstance(params, Mapping) or not isinstance(state, Mapping):
            raise ArgumentError(
                "the parameters come first: fn(fn.params, x), or fn.train(params, state, key, x)"
            )
        if EXPORT.stand_in is not None:
            y = EXPORT.stand_in(self.guest, tuple(args), dict(kwargs), weights={**params, **state})
            return y, dict(state), None
        names = tuple(params), tuple(state)
        layout = self.guest.plan(Signature(training, True, True, *names)).layout
        weights = layout.params.weights + layout.state.weights
        arrays = _as_jax([*params.values(), *state.values()], layout, params, state)
        kinds = layout, list(map(_SHAPE, arrays))
        if kinds != self._checked:
            check_fit(layout.weights, {**params, **state})
            self._checked = kinds
        leaves, structure = trees.flatten((tuple(args), dict(kwargs)))
        leaves = [_converted(leaf) if arrays_of(leaf) else leaf for leaf in leaves]
        half = _narrower_dtype(layout.params.weights, arrays)
        has_half_inputs = half is not None and any(getattr(x, "dtype", None) == half[0] for x in leaves)
        if half is not None:
            leaves = _cast(leaves, *half)
        args, kwargs = structure.unflatten(leaves)

        if self._direct is None:
            step, inputs = make_step(self.guest, args, kwargs, *names, training, thaws=True)
            results = call_step(
                step, [*inputs, *arrays, key], store=self.store, output_shapes=self.output_shapes
            )
            y, penalty, after = step.rebuild(results)
        else:
            values = dict(zip(weights, arrays))
            for weight, array in values.items() if half else ():
                values[weight] = array.astype(ARRAYS.narrowed(weight.dtype))
            if len(values) < len(layout.weights) and is_staging():
                own = (weight for weight in layout.weights.values() if weight.arrays is ARRAYS)
                self._constants.update(w for w in own if w not in values)
            thawed = layout.only_frozen.intersection(layout.params.weights)
            y, penalty = call_split(
                self._direct,
                args,
                kwargs,
                training=training,
                values=values,
                key=key,
                store=self.store,
                thawed=thawed,
            )
            after = dict(zip(state, map(values.__getitem__, layout.state.weights)))
        if half is not None and has_half_inputs:
            outputs, structure = trees.flatten(y)
            y = structure.unflatten(_cast(outputs, half[1], half[0]))
        return y, after, penalty


def _is_state(weight: Weight) -> bool:
    return not (weight.is_parameter or weight.is_seed)


def _private(value: Value) -> Value:
    """Return the value in memory that nobody writes to."""
    if not value.arrays.mutable:
        return value
    return Value(value.to(value.arrays, value.device, why="the model may write to it"), value.arrays)


def _owned(value: Value) -> jax.Array:
    """Return a copy on JAX's default device. It is not committed to that one if there are others."""
    if value.device != "cpu" and jax.device_count() == 1:
        return jnp.copy(value.to(ARRAYS, ARRAYS.home(value.device))).block_until_ready()
    host = value.to(arrays_named("numpy"), "cpu", ARRAYS.narrowed(value.dtype))
    return jnp.array(host).block_until_ready()


def _whole(x: Any) -> Any:
    return np.asarray(x) if isinstance(x, jax.Array) and not x.is_fully_replicated else x


def _write(values: Mapping[Weight, Array]) -> None:
    for weight, array in values.items():
        weight.write(array)


def _converted(x: Any) -> Any:
    """Return an array of any framework as JAX's. It is copied, since JAX may read it after the call returns."""
    if isinstance(x, jax.Array):
        return x
    with jax.core.eval_context():
        converted = to_jax(x, copy=True)
        if not isinstance(converted, jax.Array):
            raise UnsupportedArrayError(
                f"a JAX function takes only dense, numeric arrays, not this {type(x).__name__}"
            )
        return converted if jax.device_count() == 1 else uncommitted([converted])[0]


def _as_jax(arrays: list[Any], layout: Layout, params: Named, state: Named) -> list[jax.Array]:
    if all(ARRAYS.has_shortcuts(cls) or issubclass(cls, jax.core.Tracer) for cls in set(map(type, arrays))):
        return arrays
    check_fit(layout.weights, {**params, **state})
    return list(map(_converted, arrays))


def _narrower_dtype(weights: Iterable[Weight], arrays: Sequence[jax.Array]) -> tuple[DType, DType] | None:
    """If a model is given parameters in half precision but has wider ones, return both dtypes.

    It computes in its own, so inputs in the narrow one are widened for it, and its outputs narrowed again.
    """
    if _HALVES.isdisjoint(map(_DTYPE, arrays)):
        return None
    pairs = {_DTYPE(array): weight for weight, array in zip(weights, arrays)}
    found = ((dtype, weight.dtype) for dtype, weight in pairs.items() if dtype in _HALVES)
    return next(((given, ARRAYS.narrowed(own)) for given, own in found if own.itemsize > 2), None)


def _cast(leaves: list[Any], old: DType, new: DType) -> list[Any]:
    return [x.astype(new) if isinstance(x, jax.Array) and x.dtype == old else x for x in leaves]


def integers_of(key: Any) -> Key:
    if key is None:
        return NO_KEY
    if not isinstance(key, jax.Array | np.ndarray) or jnp.issubdtype(key.dtype, jnp.inexact):
        raise ArgumentError(f"the key must be one like jax.random.key(0), not this {type(key).__name__}")
    return as_data(jnp.asarray(key))  # type: ignore[no-any-return]
