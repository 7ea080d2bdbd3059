"""Runs an operation on concrete arrays, at once and on the caller's thread. Nothing is compiled."""

import weakref
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from bridges.frameworks.jax.arrays import ARRAYS
from bridges.frameworks.jax.internals import COMMITTED
from bridges.frameworks.jax.operations import Operation, specs_of
from bridges.hosts.delivery import hand_over
from bridges.hosts.shapes import check_shapes

_DTYPE = attrgetter("aval.dtype")


def evaluate(operation: Operation, arrays: list[Any]) -> list[Any]:
    """Return the results as JAX's own arrays, on the devices where JAX itself would put them."""
    # JAX passes literals and NumPy's arrays to a primitive as they are.
    is_ready = dict.fromkeys(map(type, arrays))
    is_ready = {cls: cls in (tuple, type(None)) or ARRAYS.has_shortcuts(cls) for cls in is_ready}
    arrays = [x if is_ready[type(x)] else jnp.asarray(x) for x in arrays]
    has_several_devices = jax.device_count() > 1 or jax.default_backend() != "cpu"
    place = _place_of(arrays) if has_several_devices else None
    if place is not None and place.num_devices > 1:
        arrays = [_gathered(x) if isinstance(x, jax.Array) else x for x in arrays]

    evaluated, specs = operation.step.evaluate(arrays, (False,) * len(arrays)), operation.known_specs
    if specs is not None:
        check_shapes(evaluated, [spec and spec.shape for spec in specs])
        evaluated.results[:] = [spec and result for spec, result in zip(specs, evaluated.results)]
    results = hand_over(evaluated, ARRAYS, [None] * len(evaluated.results))
    if specs is None:
        operation.learn(specs_of(results))
    else:
        for index, (spec, result) in enumerate(zip(specs, results)):
            if spec is not None and (result is None or _DTYPE(result) != spec.dtype):
                results[index] = jnp.zeros(*spec) if result is None else result.astype(spec.dtype)
    if has_several_devices:
        results = jax.device_put(results, place) if place else uncommitted(results)
    if operation.saves:
        weakref.finalize(results[-1], operation.root.store.drop, int(np.asarray(results[-1]).flat[0]))
    return results


def _place_of(arrays: Sequence[Any]) -> Sharding | None:
    """Return the devices to which the arguments are committed, if any."""
    sharding = next((x.sharding for x in arrays if getattr(x, COMMITTED, False)), None)
    return NamedSharding(sharding.mesh, PartitionSpec()) if isinstance(sharding, NamedSharding) else sharding


def _gathered(x: jax.Array) -> jax.Array:
    if x.is_fully_replicated:
        return x
    whole: jax.Array = jax.device_put(x, min(x.sharding.addressable_devices, key=attrgetter("id")))
    return whole


def uncommitted(arrays: list[Any]) -> list[Any]:
    """Return arrays on the default device that are free to follow other arguments to other devices."""
    if jax.device_count() == 1:
        return jax.device_put(arrays, jax.devices()[0])  # type: ignore[no-any-return]
    # JAX has no public way to release an array from its device, other than through the host.
    return jax.device_put([np.asarray(x) if x is not None and x.committed else x for x in arrays])  # type: ignore[no-any-return]
