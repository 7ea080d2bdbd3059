"""The non-public entry points of JAX and jaxlib. Each is looked up on use."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from bridges.arrays import dlpack
from bridges.frameworks.nonpublic import find, require

# The two capsule functions are several times as fast as the public routes behind them.
IMPORT = "jaxlib._jax:dlpack_managed_tensor_to_buffer"
EXPORT = "jaxlib._jax:buffer_to_dlpack_managed_tensor"
HAS_STARTED = "jax._src.xla_bridge:backends_are_initialized"

# The public properties of these names read them through several Python calls each.
_ARRAY = find("jaxlib._jax:ArrayImpl")
SHARDING, COMMITTED = (
    f"_{name}" if hasattr(_ARRAY, f"_{name}") else name for name in ("sharding", "committed")
)

_from_dlpack: Callable[[dlpack.Producer], jax.Array] = jax.dlpack.from_dlpack


def public_import(capsule: dlpack.Capsule) -> jax.Array:
    return _from_dlpack(dlpack.Offer(capsule))


def public_export(x: jax.Array, stream: int | None = None) -> dlpack.Capsule:
    return x.__dlpack__(stream=stream)  # type: ignore[call-arg]


@functools.cache
def host_capsule_functions() -> tuple[Callable[[dlpack.Capsule], jax.Array], Callable[..., dlpack.Capsule]]:
    """Return the import of host memory, and the export. Looking them up starts JAX's backends."""
    cpu = jax.local_devices(backend="cpu")[0]
    to_buffer: Callable[..., jax.Array] = find(IMPORT)
    export = find(EXPORT)

    def accept(capsule: dlpack.Capsule) -> jax.Array:
        return to_buffer(capsule, cpu, None)

    try:
        export(accept(np.zeros(1, "float32").__dlpack__()), None)
    except TypeError:  # One of them is gone, or takes other arguments.
        return public_import, public_export
    return accept, export


def import_on_gpu(producer: dlpack.Producer, gpu: jax.Device) -> jax.Array:
    if host_capsule_functions()[0] is public_import:
        return _from_dlpack(producer)
    stream = gpu.get_stream_for_external_ready_events()
    imported: jax.Array = find(IMPORT)(producer.__dlpack__(stream=stream), gpu, stream)
    return imported


def has_started() -> bool:
    """Tell whether JAX has set up its devices. Every public way to ask would set them up."""
    return bool(require(HAS_STARTED, "share_gpu_memory")())


def has_value_in(variable: object, name: str) -> bool:
    """Whether a variable or a random key still keeps its array in the private attribute `name`.

    Reading it there needs no Python call, where the public way needs several for each weight at each call.
    """
    return isinstance(getattr(variable, name, None), jax.Array)


def key_data(key: jax.Array) -> jax.Array:
    """Return the integers of a random key. The public function takes eighty times as long."""
    return key._base_array if has_value_in(key, "_base_array") else jax.random.key_data(key)  # type: ignore[attr-defined]


def nnx_value(variable: Any) -> Any:
    """Return what an NNX variable holds. Newer releases of Flax have methods in place of `value`."""
    return variable.get_value() if hasattr(type(variable), "get_value") else variable.value


def set_nnx_value(variable: Any, value: object) -> None:
    if hasattr(type(variable), "set_value"):
        variable.set_value(value)
    else:
        variable.value = value


KERAS_VALUE, NNX_VALUE, NNX_METADATA = "_value", "_raw_value", "_var_metadata"
NNX_TRACE_STATE = ("_pytree__state", "_object__state")  # The second is the name before Flax 0.11.
NNX_BOOK_KEEPING = (*NNX_TRACE_STATE, "_pytree__nodes")
