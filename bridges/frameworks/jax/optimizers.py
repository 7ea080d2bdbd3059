"""One compiled update for all of a step's JAX arrays, and optax as a stage's own optimizer."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from bridges.arrays.framework import Array
from bridges.arrays.memory import HostArray
from bridges.autodiff.weights import Box, Weight
from bridges.frameworks.jax.arrays import ARRAYS
from bridges.training.rules import AdamRule, Rule, Slots, descent_gradient
from bridges.training.updater import NativeOptimizer, State, Updater


@functools.partial(jax.jit, static_argnums=0, donate_argnums=3)
def _step(
    rule: Rule, params: list[Array], gradients: list[Array], slots: list[Slots], scalars: Array
) -> list[tuple[Array, Slots]]:
    numbers = tuple(scalars.astype(jnp.promote_types(params[0].dtype, "float32")))
    # optax's AMSGrad and momentum differ from torch's, and it rounds beta in half precision.
    uses_optax = isinstance(rule, AdamRule) and not rule.amsgrad and params[0].itemsize >= 4
    apply = functools.partial(_adam, rule) if uses_optax else functools.partial(Updater(ARRAYS).apply, rule)
    return [apply(*parts, numbers) for parts in zip(params, gradients, slots)]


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
    def new_slot(self, weight: Weight) -> Weight:
        return _Slot(ARRAYS.zeros(weight.shape, weight.dtype, weight.device), ARRAYS)

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return jax.jit(function)  # type: ignore[no-any-return]

    def update(
        self, rule: Rule, weights: list[Weight], gradients: list[Array], states: list[State], lr: float
    ) -> None:
        slots = [{name: slot.read() for name, slot in state.slots.items()} for state in states]
        scalars = np.array(rule.scalars(lr, states[0].step))
        results: list[Any] = []

        def store() -> None:
            for weight, state, (param, updated) in zip(weights, states, *results or [()]):
                weight.bind(param)
                for name, array in updated.items():
                    state.slots[name].bind(array)

        # The old slots are donated, so Ctrl-C must not lose the new ones. It cannot come inside `extend`.
        try:
            results.extend(
                map(_step, [rule], [[weight.read() for weight in weights]], [gradients], [slots], [scalars])
            )
            store()
        except KeyboardInterrupt:
            store()
            raise


class OptaxOptimizer(NativeOptimizer):
    """It sees the parameters as a flat dict, by their names."""

    def __init__(self, optimizer: Any) -> None:
        super().__init__(optimizer)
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

    def load(self, weights: Mapping[str, Weight], state: Mapping[str, HostArray]) -> None:
        expected = self.state(weights)
        self.check(state, expected)
        self._state = jax.tree.structure(self._state).unflatten(jnp.asarray(state[name]) for name in expected)


def adopt(optimizer: Any) -> NativeOptimizer | None:
    return OptaxOptimizer(optimizer) if isinstance(optimizer, optax.GradientTransformation) else None


UPDATER = JaxUpdater
