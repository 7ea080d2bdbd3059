"""jaxlib's non-public capsule functions, several times as fast as the public route behind them."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxlib import _jax

from bridges.arrays.dlpack import Offer


def public_import(capsule: Any) -> Any:
    return jax.dlpack.from_dlpack(Offer(capsule))


def public_export(x: Any) -> Any:
    return x.__dlpack__()


@functools.cache
def host_capsule_functions() -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
    """The import and the export for host memory. Looking them up starts JAX's backends."""
    cpu = jax.local_devices(backend="cpu")[0]
    try:
        to_buffer, export = _jax.dlpack_managed_tensor_to_buffer, _jax.buffer_to_dlpack_managed_tensor

        def accept(capsule: Any) -> Any:
            return to_buffer(capsule, cpu, None)

        export(accept(np.zeros(1, "float32").__dlpack__()))
    except (AttributeError, TypeError):
        return public_import, public_export
    return accept, export


def import_on_gpu(producer: Any, gpu: Any) -> Any:
    if host_capsule_functions()[0] is public_import:
        return jax.dlpack.from_dlpack(producer)
    stream = gpu.get_stream_for_external_ready_events()
    return _jax.dlpack_managed_tensor_to_buffer(producer.__dlpack__(stream=stream), gpu, stream)


def has_started() -> bool:
    """Whether JAX has set up its devices. Every public way to ask would set them up."""
    return bool(jax._src.xla_bridge.backends_are_initialized())
