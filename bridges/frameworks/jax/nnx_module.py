"""A hosted model as a Flax NNX module."""

from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx

from bridges.frameworks.jax.calling import NO_KEY, HostedModel, Named, integers_of
from bridges.models import seeds


class Penalty(nnx.Variable[jax.Array]):
    """The regularisers and `add_loss` terms of the last call."""


class _Variables(nnx.Module):
    """Variables as attributes, which every release of NNX finds. They have the names of the model's weights."""

    def __init__(self, kind: type[nnx.Variable[Any]], arrays: Named) -> None:
        self._names = tuple(arrays)
        for name, array in arrays.items():
            setattr(self, name, kind(array))

    def __getitem__(self, name: str) -> nnx.Variable[jax.Array]:
        variable: nnx.Variable[jax.Array] = getattr(self, name)
        return variable

    def _read(self) -> dict[str, jax.Array]:
        return {name: self[name][...] for name in self._names}

    def _write(self, arrays: Mapping[str, jax.Array]) -> None:
        for name, array in arrays.items():
            self[name][...] = array


class NnxModule(nnx.Module):
    """Holds a model's parameters as `nnx.Param`, and its state as `nnx.BatchStat`. It follows `train` and `eval`."""

    def __init__(self, hosted: HostedModel, params: Named, state: Named, rngs: nnx.Rngs | None) -> None:
        self.hosted, self.deterministic = hosted, False
        self.params, self.state = _Variables(nnx.Param, params), _Variables(nnx.BatchStat, state)
        self.rngs = nnx.Rngs(dropout=(rngs or nnx.Rngs(int(seeds.source().integers(2**30)))).dropout())
        self.penalty = Penalty(jax.numpy.zeros(()))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        training = not self.deterministic
        key = integers_of(self.rngs.dropout()) if training else NO_KEY
        y, state, penalty = self.hosted.call(
            self.params._read(), self.state._read(), key, args, kwargs, training
        )
        if training:
            self.state._write(state)
            if penalty is not None:
                self.penalty[...] = penalty.astype(self.penalty[...].dtype)
        return y

    def set_view(self, deterministic: bool | None = None) -> None:
        """Follow `nnx.view`."""
        if deterministic is not None:
            self.deterministic = deterministic

    def assign(self) -> None:
        """Write the parameters and the state back to the model."""
        self.hosted.assign(self.params._read() | self.state._read())
