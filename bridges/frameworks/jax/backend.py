"""JAX under `as_keras`."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax

from bridges.arrays.framework import Array
from bridges.autodiff.weights import Weight
from bridges.frameworks.jax import lifting
from bridges.frameworks.jax.arrays import ARRAYS
from bridges.frameworks.jax.eager import uncommitted
from bridges.hosts.backends import Backend
from bridges.hosts.copies import Copier
from bridges.hosts.saved import PassStore
from bridges.hosts.steps import Forward
from bridges.models.model import Args, Kwargs, Model

_Result = TypeVar("_Result")


class JaxBackend(Backend):
    traced = lifting.TRACED
    compiles_callbacks = True
    has_variables = False

    def __init__(self, model: Model) -> None:
        self.copier = Copier(model, ARRAYS)

    def storage_for(self, weights: Sequence[Weight]) -> list[Array]:
        return [self.current(weight, None) for weight in weights]

    def current(self, weight: Weight, storage: Array | None) -> Array:
        with jax.core.eval_context():
            is_there = storage is not None and not self.are_traced([storage]) and not storage.is_deleted()
            if is_there and not self.copier.changed([weight], [storage]):
                return storage
            # Keras donates its variables, and JAX must own what is donated.
            copy = jax.numpy.copy(self.copier.read(weight))
            return uncommitted([copy])[0] if jax.device_count() > 1 else copy

    def pass_on(self, weight: Weight, storage: Array) -> None:
        if not self.are_traced([storage]) and self.copier.changed([weight], [storage]):
            self.copier.write(
                [weight], [storage.addressable_data(0) if storage.is_fully_replicated else storage]
            )

    def are_traced(self, arrays: Sequence[Array]) -> bool:
        return any(isinstance(x, jax.core.Tracer) for x in arrays)

    def make_step(
        self, model: Model, args: Args, kwargs: Kwargs, *names: Any, **options: Any
    ) -> tuple[Forward, list[Array]]:
        return lifting.make_step(model, args, kwargs, *names, **options)

    def call_step(
        self, step: Forward, arrays: list[Any], store: PassStore, output_shapes: Any
    ) -> Sequence[Any]:
        return lifting.call_step(step, arrays, store=store, output_shapes=output_shapes)

    def outside_traces(self, function: Callable[..., _Result], *args: Any) -> _Result:
        return lifting.outside_traces(function, *args)


BACKEND = JaxBackend
