"""CuPy's arrays, which live on a GPU."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import cupy
import numpy as np

from bridges.arrays import dlpack, dtypes
from bridges.arrays.devices import gpu_index, is_gpu
from bridges.arrays.dtypes import DType
from bridges.arrays.framework import Array, Arrays, Pool
from bridges.arrays.memory import ALIGNMENT, HostArray
from bridges.errors import DeviceError

_PER_THREAD_STREAM = 2
_UNORDERED = -1


@functools.cache
def _gpu_count() -> int:
    try:
        return int(cupy.cuda.runtime.getDeviceCount())
    except cupy.cuda.runtime.CUDARuntimeError:  # no driver, or no device
        return 0


@functools.lru_cache(64)
def _waiter(index: int, stream: Any) -> Callable[[], object]:
    if stream.ptr == _PER_THREAD_STREAM:  # another thread cannot name it; the default stream waits for it
        stream = cupy.cuda.Stream.null

    def wait() -> None:
        with cupy.cuda.Device(index):
            stream.record().synchronize()

    return wait


class CupyArrays(Arrays):
    name = "cupy"
    types = quick_types = (cupy.ndarray,)
    dtypes = dtypes.STANDARD | dtypes.named("bfloat16")
    xp = cupy
    strides = "forward"

    def dtype(self, x: Array) -> DType:
        return x.dtype  # type: ignore[no-any-return]

    def device(self, x: Array) -> str:
        return f"cuda:{x.data.device_id}"

    def export_obstacle(self, x: Array) -> str | None:
        # CuPy exports a negative stride as a huge positive one.
        if any(step < 0 for step in x.strides):
            return "negative strides"
        return "strides that are not whole elements" if any(step % x.itemsize for step in x.strides) else None

    def capsule(self, x: Array, stream: int | None = None) -> dlpack.Capsule:
        if stream is None:
            capsule = x.__dlpack__(stream=_UNORDERED)
        else:
            with x.device:
                capsule = x.__dlpack__(stream=stream)
        return capsule if x.__dlpack_device__()[0] == dlpack.CUDA else dlpack.as_device_memory(capsule)

    def from_dlpack(self, producer: dlpack.Producer) -> Array:
        with cupy.cuda.Device(producer.__dlpack_device__()[1]):
            return cupy.from_dlpack(producer)

    def from_capsule(self, capsule: dlpack.Capsule) -> Array:
        return cupy.from_dlpack(capsule)

    def fill(self, out: HostArray, x: Array) -> None:
        with x.device:
            if out.dtype == x.dtype:
                cupy.ascontiguousarray(x).reshape(x.shape).get(out=out)
            else:
                np.copyto(out, x.get(), casting="unsafe")

    def quick_gpu(self, x: Any, target: Arrays) -> str | None:
        is_ordinary = (
            x.dtype in dtypes.ORDINARY and x.size and x.flags.c_contiguous and min(x.strides, default=0) >= 0
        )
        return self.device(x) if is_ordinary and not x.data.ptr % ALIGNMENT else None

    def reaches(self, device: str) -> bool:
        return is_gpu(device) and gpu_index(device) < _gpu_count()

    def current_gpu(self) -> str:
        if not _gpu_count():
            raise DeviceError("CuPy finds no GPU. Check the driver with nvidia-smi, or convert to NumPy")
        return f"cuda:{cupy.cuda.runtime.getDevice()}"

    def home(self, device: str) -> str:
        return device if self.reaches(device) else self.current_gpu()

    def upload(self, view: HostArray, device: str) -> Array:
        with cupy.cuda.Device(gpu_index(device)):
            return cupy.asarray(view, blocking=True)

    def duplicate(self, x: Array, dtype: DType, device: str) -> Array:
        with x.device:
            copied = x.astype(dtype, order="C")
        if device == self.device(x):
            return copied
        self.waiter(self.device(x))()
        with cupy.cuda.Device(gpu_index(device)):
            moved = copied.copy()
        self.waiter(device)()  # `copied` is freed on return
        return moved

    def stream(self, device: str) -> int:
        return cupy.cuda.get_current_stream(gpu_index(device)).ptr or dlpack.DEFAULT_STREAM

    def waiter(self, device: str) -> Callable[[], object]:
        return _waiter(gpu_index(device), cupy.cuda.get_current_stream(gpu_index(device)))

    def seed(self, seed: int) -> None:
        if _gpu_count():
            cupy.random.seed(seed)

    def zeros(self, shape: Sequence[int], dtype: DType, device: str) -> Array:
        with cupy.cuda.Device(gpu_index(device)):
            return cupy.zeros(shape, dtype)

    def share_gpu(self, pool: Pool | None) -> None:
        if pool is None:
            return

        def allocate(size: int, index: int) -> int:
            return pool.allocate(size, index, cupy.cuda.get_current_stream(index).ptr)

        allocator = cupy.cuda.PythonFunctionAllocator(allocate, lambda start, index: pool.free(start))
        cupy.cuda.set_allocator(allocator.malloc)


ARRAYS = CupyArrays()
