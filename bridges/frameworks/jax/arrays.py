"""JAX's arrays."""

import functools
import importlib
import os
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from types import ModuleType
from typing import Any

import jax
import jax.extend.backend
import jax.numpy as jnp
import numpy as np

from bridges.arrays import dlpack, dtypes, readonly
from bridges.arrays.devices import gpu_index, is_gpu
from bridges.arrays.dtypes import DType
from bridges.arrays.framework import LOAN, Array, Arrays, Pool
from bridges.arrays.memory import ALIGNMENT, HostArray, is_shareable
from bridges.arrays.origins import share_second_hand
from bridges.arrays.parts import Parts, SparseParts
from bridges.clashes import release
from bridges.frameworks.jax.internals import (
    SHARDING,
    has_started,
    host_capsule_functions,
    import_on_gpu,
    nnx_value,
)

_ORDINARY, _STANDARD = dtypes.ORDINARY, dtypes.STANDARD
_asarray, _ndarray = np.asarray, np.ndarray


@functools.cache
def jax_device(device: str) -> Any:
    """Return JAX's object for a device, or None if JAX cannot use it."""
    if device == "cpu":
        return jax.local_devices(backend="cpu")[0]
    if not is_gpu(device) or "cuda" not in jax.extend.backend.backends():
        return None
    gpus = jax.local_devices(backend="cuda")
    return next((gpu for gpu in gpus if gpu.local_hardware_id == gpu_index(device)), None)


@functools.cache
def _name_of(sharding: Any) -> str:
    [gpu] = sharding.device_set
    return f"cuda:{gpu.local_hardware_id}"


@functools.lru_cache(64)
def _gpu_of(sharding: Any) -> str | None:
    """Return the GPU that holds all of an array with this sharding in its own memory, if there is one."""
    device, *others = sharding.device_set
    is_on_gpu = not others and device.platform in ("cuda", "gpu") and sharding.memory_kind == "device"
    return _name_of(sharding) if is_on_gpu else None


def _is_concrete(cls: type) -> bool:
    return cls.__module__.startswith("jaxlib")


def _is_nnx_variable(cls: type) -> bool:
    return any(base.__module__.startswith("flax.nnx") and base.__name__ == "Variable" for base in cls.__mro__)


def _is_sparse(cls: type) -> bool:
    return cls.__module__.startswith("jax.experimental.sparse") and hasattr(cls, "todense")


def _sparse() -> ModuleType:
    return importlib.import_module("bridges.frameworks.jax.sparse")


class JaxArrays(Arrays):
    name = "jax"
    types = (jax.Array, jax.core.Tracer)
    dtypes = dtypes.STANDARD | dtypes.existing(dtypes.SMALL_FLOAT_NAMES)
    xp = jnp
    mutable = False
    alignment = ALIGNMENT
    device_alignment = 16
    strides = "permuted" if release(jax.__version__) >= (0, 8) else "compact"
    kind_of = staticmethod(attrgetter("dtype", "sharding"))
    outline_of = attrgetter("__class__", "aval", SHARDING)
    sparse_layouts = ("coo", "csr")

    def owns(self, cls: type) -> bool:
        return super().owns(cls) or _is_sparse(cls) or _is_nnx_variable(cls)

    def has_shortcuts(self, cls: type) -> bool:
        return _is_concrete(cls)

    def plain(self, x: Any) -> Array:
        if not type(x).__module__.startswith("jaxlib"):
            x = self._read(x)
        if x.dtype not in self.dtypes:
            if not isinstance(x.dtype, np.dtype):
                raise self.refuse("a random key", "Pass jax.random.key_data(x)")
            raise self.refuse(f"dtype {x.dtype}", "Cast it with x.astype(dtype) first")
        if x.is_deleted():
            raise self.refuse("a deleted array", "It was donated or deleted: use the result of that call")
        if x.sharding.num_devices == 1:
            return x
        if not x.is_fully_replicated:
            raise self.refuse(
                "an array that is sharded over devices", "Gather it with jax.device_put(x, jax.devices()[0])"
            )
        shard = x.addressable_data(0)
        return self.mark_variable(shard) if self.is_cached(x) else shard

    def _read(self, x: Any) -> Array:
        is_variable = _is_nnx_variable(type(x))
        if is_variable:
            x = jnp.asarray(nnx_value(x))
        if isinstance(x, jax.core.Tracer):
            raise self.refuse(
                "a tracer", "To use another framework under jit, grad or vmap, see bridges.as_jax"
            )
        if not isinstance(x, jax.Array):
            raise self.refuse("a sparse array to a dense one", "Pass x.todense(), or its parts")
        return self.mark_variable(x) if is_variable else x

    def take_apart(self, x: object) -> Parts | None:
        return _sparse().take_apart(x) if _is_sparse(type(x)) else None

    def from_sparse(self, parts: SparseParts) -> Array:
        return _sparse().assemble(parts)

    def is_special(self, x: Any) -> bool:
        return not isinstance(x, jax.core.Tracer)

    def dtype(self, x: Array) -> DType:
        return x.dtype  # type: ignore[no-any-return]

    def device(self, x: Array) -> str:
        platform: str = x.platform()
        if platform == "cpu" or x.sharding.memory_kind != "device":
            return "cpu"
        return _name_of(x.sharding) if platform in ("cuda", "gpu") else platform

    def address(self, x: Array) -> int:
        return int(x.unsafe_buffer_pointer())

    def addresses(self, arrays: Sequence[Array]) -> Iterable[int]:
        return [x.unsafe_buffer_pointer() for x in arrays]

    def narrowed(self, dtype: DType) -> DType:
        return jax.dtypes.canonicalize_dtype(dtype) if dtype in _STANDARD else dtype

    def export_obstacle(self, x: Array) -> str | None:
        return "offloaded from a GPU" if x.platform() != "cpu" and self.device(x) == "cpu" else None

    def capsule(self, x: jax.Array, stream: int | None = None) -> dlpack.Capsule:
        # Without a stream, the export blocks the host until `x` is ready.
        return self._export(x, stream)

    def from_dlpack(self, producer: dlpack.Producer) -> Array:
        kind, index = producer.__dlpack_device__()
        if kind != dlpack.CUDA:
            return jax.dlpack.from_dlpack(producer)
        return import_on_gpu(producer, jax_device(f"cuda:{index}"))

    @functools.cached_property
    def from_capsule(self) -> Callable[[dlpack.Capsule], jax.Array]:
        return host_capsule_functions()[0]

    @functools.cached_property
    def _export(self) -> Callable[..., dlpack.Capsule]:
        return host_capsule_functions()[1]

    def view(self, x: Array) -> HostArray:
        return dlpack.host_view(self._export(x), False, x)

    def fill(self, out: HostArray, x: Array) -> None:
        # `np.asarray(x)` of a GPU array would leave a second copy cached on `x`.
        on_host = x if x.platform() == "cpu" else jax.device_put(x, jax_device("cpu"))
        np.copyto(out, self.view(on_host), casting="unsafe")

    def quick_view(self, x: Any) -> HostArray | None:
        if x.aval.dtype in _STANDARD:
            try:
                return _asarray(memoryview(x))
            except BufferError:  # not row-major, not on the host, sharded or deleted
                pass
        return None

    def quick_share(self, view: HostArray) -> Array | None:
        if view.dtype in _ORDINARY and is_shareable(view):
            base = view.base
            if base is None or (type(base) is _ndarray and base.base is None):
                return self.from_capsule(view.__dlpack__())
            return share_second_hand(view, self)
        return None

    def quick_capsule(self, x: Any, target: Arrays) -> dlpack.Capsule | None:
        kind = x.aval
        if kind.dtype not in _ORDINARY or LOAN in x.__dict__ or 0 in kind.shape:
            return None
        try:
            if target.strides == "compact":
                memoryview(x)
            elif x.is_deleted() or x.platform() != "cpu" or not x.unsafe_buffer_pointer():
                return None
        except (BufferError, ValueError, RuntimeError):  # It is sharded, transposed, deleted or on a GPU.
            return None
        if readonly.cells and readonly.is_protected(x.unsafe_buffer_pointer()):
            return None
        return self._export(x)

    def quick_gpu(self, x: Any, target: Arrays) -> str | None:
        kind = x.aval
        if kind.dtype not in _ORDINARY or 0 in kind.shape or LOAN in x.__dict__ or x.is_deleted():
            return None
        # An imported array may be transposed. JAX aligns even those well enough for any other layout.
        is_shared_as_it_is = target.strides != "compact" and target.device_alignment <= self.device_alignment
        return _gpu_of(x.sharding) if is_shared_as_it_is else None

    def reaches(self, device: str) -> bool:
        return device == "cpu" or jax_device(device) is not None

    def upload(self, view: HostArray, device: str) -> Array:
        return jax.device_put(view, jax_device(device)).block_until_ready()

    def duplicate(self, x: Array, dtype: DType, device: str) -> Array:
        return _row_major_copy(jax.device_put(x, jax_device(device)), dtype)

    def waiter(self, device: str) -> Callable[[], object]:
        return _waiter(device)

    def finish(self, x: jax.Array, device: str) -> None:
        x.block_until_ready()

    def share_gpu(self, pool: Pool | None) -> None:
        variable = "XLA_PYTHON_CLIENT_PREALLOCATE"
        if (
            os.environ.get(variable, "").lower() not in ("false", "0")
            and has_started()
            and self.reaches("cuda:0")
        ):
            raise self.too_late(f"{variable}=false")

    def zeros(self, shape: Sequence[int], dtype: DType, device: str) -> Array:
        return jnp.zeros(shape, dtype, device=jax_device(device))


@functools.partial(jax.jit, static_argnums=1)
def _row_major_copy(x: Array, dtype: DType) -> Array:
    return jnp.array(x, dtype, copy=True)


@functools.cache
def _waiter(device: str) -> Callable[[], object]:
    """JAX hides its stream, but runs one GPU's programs in order."""
    marker = functools.cache(lambda: jax.device_put(np.zeros(1, "float32"), jax_device(device)))
    return lambda: _row_major_copy(marker(), np.dtype("int8")).block_until_ready()


ARRAYS = JaxArrays()
