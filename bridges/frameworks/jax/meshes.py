"""The types of a step's arrays under `shard_map`, and on meshes with explicit axes."""

import importlib
from collections.abc import Sequence
from typing import Any

import jax
from jax.core import ShapedArray
from jax.sharding import NamedSharding, PartitionSpec

from bridges.hosts.shapes import Spec


def made_alike(operands: list[Any]) -> list[Any]:
    """Give each device all of every operand that it can see, and make all vary over the same manual axes.

    JAX then adds up the gradients of a parameter that the devices share, by transposing that cast.
    """
    if jax.device_count() == 1 and jax.sharding.get_abstract_mesh().empty:
        return operands
    types = list(map(jax.typeof, operands))
    meshes = [aval.sharding.mesh for aval in types if not aval.sharding.mesh.empty]
    if not meshes:
        return operands
    axes = frozenset().union(*map(_varying, types))
    alike = []
    for x, aval in zip(operands, types):
        if meshes[0].explicit_axes and (aval.sharding.mesh.empty or any(aval.sharding.spec)):
            mesh = meshes[0] if isinstance(x, jax.core.Tracer) else _concrete_mesh(operands) or meshes[0]
            x = _reshard(x, NamedSharding(mesh, PartitionSpec()))
        missing = tuple(sorted(axes - _varying(aval), key=str))
        alike.append(_vary(x, missing) if missing else x)
    return alike


def result_types(operands: Sequence[ShapedArray], specs: Sequence[Spec]) -> list[ShapedArray]:
    """Return types that lie on the operands' mesh, and vary over the same axes."""
    like = next((aval for aval in operands if not aval.sharding.mesh.empty), None)
    if like is None:
        return [ShapedArray(*spec) for spec in specs]
    whole = NamedSharding(like.sharding.mesh, PartitionSpec())
    return [like.update(*spec, weak_type=False, sharding=whole) for spec in specs]


def _concrete_mesh(operands: Sequence[Any]) -> Any:
    shardings = (x.sharding for x in operands if not isinstance(x, jax.core.Tracer))
    return next((each.mesh for each in shardings if isinstance(each, NamedSharding)), None)


# JAX has renamed all of these since the oldest release that we support.


def _varying(aval: Any) -> frozenset[Any]:
    return frozenset(aval.manual_axis_type.varying if hasattr(aval, "manual_axis_type") else aval.vma)


def _vary(x: jax.Array, axes: tuple[Any, ...]) -> Any:
    lax: Any = jax.lax
    return lax.pcast(x, axes, to="varying") if hasattr(lax, "pcast") else lax.pvary(x, axes)


def _reshard(x: jax.Array, sharding: NamedSharding) -> Any:
    home = "jax.sharding" if hasattr(jax.sharding, "reshard") else "jax.experimental.shard"
    return importlib.import_module(home).reshard(x, sharding)
