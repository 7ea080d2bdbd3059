"""A hosted model as an Equinox module."""

from typing import Any

import equinox as eqx
import jax

from bridges.errors import ArgumentError
from bridges.frameworks.jax.calling import NO_KEY, HostedModel, Named, integers_of


class EquinoxModule(eqx.nn.StatefulLayer):
    """Holds a model's parameters as its leaves, and follows `eqx.nn.inference_mode`.

    If the model has state, it is used as `eqx.nn.BatchNorm` is: `y, state = module(x, state)`.
    """

    params: dict[str, jax.Array]
    index: eqx.nn.StateIndex[dict[str, jax.Array]] | None
    inference: bool
    hosted: HostedModel = eqx.field(static=True)

    def __init__(self, hosted: HostedModel, params: Named, state: Named) -> None:
        self.hosted, self.params, self.inference = hosted, dict(params), False
        self.index = eqx.nn.StateIndex(dict(state)) if state else None

    def is_stateful(self) -> bool:
        return self.index is not None

    def __call__(
        self, *args: Any, state: eqx.nn.State | None = None, key: jax.Array | None = None, **kwargs: Any
    ) -> Any:
        """Call the model. In training mode, it draws from its framework's own generator if there is no key."""
        if args and isinstance(args[-1], eqx.nn.State):
            args, state = args[:-1], args[-1]
        integers = integers_of(key) if key is not None else NO_KEY if self.inference else None
        y, after, _ = self.hosted.call(
            self.params, self._read(state), integers, args, kwargs, not self.inference
        )
        if state is None:
            return y
        return y, state if self.index is None or self.inference else state.set(self.index, after)

    def assign(self, state: eqx.nn.State | None = None) -> None:
        """Write the parameters and the state back to the model."""
        self.hosted.assign({**self.params, **self._read(state)})

    def _read(self, state: eqx.nn.State | None) -> Named:
        if self.index is None:
            return {}
        if state is None:
            raise ArgumentError(
                f"{self.hosted.guest.name} has state, such as running statistics. Build your model with "
                "eqx.nn.make_with_state, and pass its state: y, state = module(x, state)"
            )
        return state.get(self.index)
