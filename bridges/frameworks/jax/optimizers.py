"""One compiled update for all of a step's JAX arrays, and optax as a stage's own optimizer."""

import functools
import weakref
from collections.abc import Callable, Mapping
from itertools import repeat
from operator import attrgetter, call, is_
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from bridges.arrays.framework import Array
from bridges.autodiff.weights import Box, Weight
from bridges.frameworks.jax.arrays import ARRAYS
from bridges.training.entries import Entry
from bridges.training.natives import NativeOptimizer, check_shapes
from bridges.training.rules import AdamRule, Rule, Slots, descent_gradient
from bridges.training.updater import State, Update, Updater, set_all

_array, _read, _private_gradient = attrgetter("array"), attrgetter("read"), attrgetter("private_gradient")


def _new_values(
    rule: Rule, params: list[Array], gradients: list[Array], slots: list[Array], scalars: Array
) -> tuple[list[Array], list[Array]]:
    """Return the new parameters and slots. The slots of one parameter lie next to each other."""
    numbers = tuple(scalars.astype(jnp.promote_types(params[0].dtype, "float32")))
    # optax's AMSGrad and momentum differ from torch's, and it rounds beta in half precision.
    uses_optax = isinstance(rule, AdamRule) and not rule.amsgrad and params[0].itemsize >= 4
    apply = (
        functools.partial(_adam, rule)
        if uses_optax
        else functools.partial(Updater([Box(params[0], ARRAYS)]).apply, rule)
    )
    held = iter(slots)
    results = [
        apply(param, gradient, {name: next(held) for name in rule.slots}, numbers)
        for param, gradient in zip(params, gradients)
    ]
    return [param for param, _ in results], [new[name] for _, new in results for name in rule.slots]


# The old parameters are never donated, since the user, or a pass that is still open, may hold them.
_step = jax.jit(_new_values, static_argnums=0, donate_argnums=3)
_step_over_gradients = jax.jit(_new_values, static_argnums=0, donate_argnums=(2, 3))


def _adam(rule: Any, param: Array, gradient: Array, slots: Slots, scalars: Any) -> tuple[Array, Slots]:
    size, epsilon, keep = scalars
    # The bias corrections are in the scalars already. At so late a step optax's own are 1.
    state = optax.ScaleByAdamState(jnp.int32(2**31 - 2), slots["exp_avg"], slots["exp_avg_sq"])
    direction, state = optax.scale_by_adam(*rule.betas, epsilon).update(
        descent_gradient(rule, param, gradient), state
    )
    return keep * param - size * direction, {"exp_avg": state.mu, "exp_avg_sq": state.nu}


class _Slot(Box):
    """JAX owns its memory, so that each step can donate it."""

    def write(self, array: Array) -> None:
        self.array = jnp.copy(array)


class JaxUpdater(Updater):
    def __init__(self, weights: list[Weight]) -> None:
        super().__init__(weights)
        self._results: list[weakref.ref[jax.Array]] = []
        self._placement: object = None

    def placement(self) -> object:
        """Weights that still hold the results of the last update have not moved."""
        if not self._results or not all(map(is_, self.values(), map(call, self._results))):
            self._results, self._placement = [], super().placement()
        return self._placement

    def values(self) -> list[Array]:
        return list(map(call, map(_read, self.weights)))

    def _bind(self, arrays: list[Array]) -> None:
        for weight, array in zip(self.weights, arrays):
            weight.bind(array)
        self._results = list(map(weakref.ref, arrays))

    @staticmethod
    def new_slot(weight: Weight) -> Weight:
        return _Slot(ARRAYS.zeros(weight.shape, weight.dtype, weight.device), ARRAYS)

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return jax.jit(function)

    def prepare(self, rule: Rule, states: list[State]) -> Update:
        slots = [state.slots[name] for state in states for name in rule.slots]

        def update(gradients: list[Array], lr: float, step: int) -> None:
            scalars = np.array(rule.scalars(lr, step), "float64")
            # Writing the parameters over their gradients, and not to new memory, saves a sixth of a whole step.
            self.set_gradients(self.weights, repeat(None))  # No other thread can ask for them after this.
            are_private = all(map(is_, gradients, map(call, map(_private_gradient, self.weights))))
            step_for = _step_over_gradients if are_private else _step
            params, arrays = step_for(rule, self.values(), gradients, list(map(_array, slots)), scalars)
            set_all(slots, "array", arrays)
            try:
                self._bind(params)
            except KeyboardInterrupt:  # It came from no SIGINT, which would wait. The old slots are gone.
                self._bind(params)
                raise

        return update


class OptaxOptimizer(NativeOptimizer):
    """It sees the parameters as a flat dict, by their names."""

    def __init__(self, optimizer: optax.GradientTransformation) -> None:
        self.optimizer = optimizer
        self._state: Any = None

        @jax.jit
        def update(gradients: Any, state: Any, params: Any) -> tuple[Any, Any]:
            updates, state = optimizer.update(gradients, state, params)
            return optax.apply_updates(params, updates), state

        self._update = update

    def _params(self, weights: Mapping[str, Weight]) -> dict[str, Array]:
        params = {name: w.read() for name, w in weights.items() if jnp.issubdtype(w.dtype, jnp.inexact)}
        if self._state is None:
            self._state = self.optimizer.init(params)
        return params

    def step(self, weights: Mapping[str, Weight]) -> None:
        ready = {name: w.gradient for name, w in weights.items() if w.gradient is not None and w.trainable}
        if ready:
            params = self._params(weights)
            gradients = {
                name: ready[name] if name in ready else jnp.zeros_like(p) for name, p in params.items()
            }
            params, self._state = self._update(gradients, self._state, params)
            for name in ready:
                weights[name].bind(params[name])

    def state(self, weights: Mapping[str, Weight]) -> dict[str, Array]:
        self._params(weights)
        return {str(index): jnp.asarray(leaf) for index, leaf in enumerate(jax.tree.leaves(self._state))}

    def plan_load(self, weights: Mapping[str, Weight], state: Mapping[str, Entry]) -> Callable[[], None]:
        shapes = {name: leaf.shape for name, leaf in self.state(weights).items()}
        check_shapes(state, shapes)

        def load() -> None:
            leaves = [jnp.asarray(state[name].read()) for name in shapes]
            self._state = jax.tree.unflatten(jax.tree.structure(self._state), leaves)

        return load


def adopt(optimizer: object) -> NativeOptimizer | None:
    return OptaxOptimizer(optimizer) if isinstance(optimizer, optax.GradientTransformation) else None


UPDATER = JaxUpdater
