"""Any model as a pure JAX function."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp

from bridges.frameworks.jax.calling import NO_KEY, HostedModel, Named, integers_of
from bridges.models.model import Model

if TYPE_CHECKING:
    from flax import nnx

    from bridges.frameworks.jax.equinox_module import EquinoxModule
    from bridges.frameworks.jax.nnx_module import NnxModule


@jax.tree_util.register_pytree_with_keys_class
class JaxHost:
    """A `bridges.Model` as a function of its parameters.

    It is also a pytree whose leaves are `params`, so a module that holds it in a field is differentiated by them.
    """

    def __init__(self, model: Model, output_shapes: Any = None) -> None:
        self._hosted = HostedModel(model, output_shapes)
        self._leaves: dict[str, jax.Array] | None = None
        if register := getattr(sys.modules.get("flax.nnx"), "register_data_type", None):
            register(JaxHost)  # Else NNX refuses it as an attribute, since it has leaves.

    @property
    def guest(self) -> Model:
        return self._hosted.guest

    @property
    def params(self) -> dict[str, jax.Array]:
        """A copy of the parameters that are not frozen. The model keeps the others."""
        return self._hosted.read(params=True) if self._leaves is None else dict(self._leaves)

    @property
    def state(self) -> dict[str, jax.Array]:
        """A copy of the buffers, such as running statistics."""
        return self._hosted.read(params=False)

    def __call__(self, params: Named, /, *args: Any, **kwargs: Any) -> Any:
        """Run in eval mode, on the model's own state."""
        return self._hosted.call(params, {}, NO_KEY, args, kwargs, False)[0]

    def train(
        self, params: Named, state: Named, key: jax.Array, /, *args: Any, **kwargs: Any
    ) -> tuple[Any, dict[str, jax.Array]]:
        """Run in training mode, and return the outputs and the new state. All randomness follows `key`."""
        return self._hosted.call(params, state, integers_of(key), args, kwargs, True)[:2]

    def penalty(self, params: Named, state: Named, key: jax.Array, /, *args: Any, **kwargs: Any) -> jax.Array:
        """Return the regularisers and `add_loss` terms of the same call as `train`. `apply` gives both at once."""
        return self.apply(params, state, key, args, kwargs)[2]

    def apply(
        self,
        params: Named,
        state: Named,
        key: jax.Array | None,
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None = None,
        *,
        training: bool = True,
    ) -> tuple[Any, dict[str, jax.Array], jax.Array]:
        """Return the outputs, the new state and the penalty."""
        y, after, penalty = self._hosted.call(params, state, integers_of(key), args, kwargs or {}, training)
        return y, after, jnp.zeros(()) if penalty is None else penalty

    def assign(self, params: Named, state: Named | None = None) -> None:
        """Write trained values back to the model: all of them, or none if one does not fit."""
        self._hosted.assign({**params, **(state or {})})

    def as_nnx(self, rngs: "nnx.Rngs | None" = None) -> "NnxModule":
        """Return a Flax NNX module that holds the parameters and the state. It draws its keys from `rngs`."""
        from bridges.frameworks.jax.nnx_module import NnxModule

        return NnxModule(self._hosted, self.params, self.state, rngs)

    def as_equinox(self) -> "EquinoxModule":
        """Return an Equinox module that holds the parameters. It is a stateful layer if the model has state."""
        from bridges.frameworks.jax.equinox_module import EquinoxModule

        return EquinoxModule(self._hosted, self.params, self.state)

    def __repr__(self) -> str:
        return f"as_jax({self.guest!r})"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], HostedModel]:
        return [(jax.tree_util.GetAttrKey("params"), self.params)], self._hosted

    @classmethod
    def tree_unflatten(cls, hosted: HostedModel, children: Iterable[Any]) -> Self:
        host = object.__new__(cls)
        host._hosted, [host._leaves] = hosted, children
        return host
