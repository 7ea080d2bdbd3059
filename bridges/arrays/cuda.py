"""Waits and copies for CUDA streams and buffers that belong to none of the frameworks, through the driver itself."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator

from bridges.errors import DeviceError


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_driver(), name)(*arguments):
        raise DeviceError(f"CUDA's {name} failed with error {status}. An earlier kernel may have failed")


@functools.cache
def _context(index: int) -> ctypes.c_void_p:
    """Return the GPU's primary context, which is the one that all frameworks use."""
    device, context = ctypes.c_int(), ctypes.c_void_p()
    _call("cuInit", 0)
    _call("cuDeviceGet", ctypes.byref(device), index)
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    return context


@contextlib.contextmanager
def _on_gpu(index: int) -> Iterator[None]:
    _call("cuCtxPushCurrent_v2", _context(index))
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))


def synchronize(index: int, stream: int) -> None:
    """Block until the work queued on a stream of GPU `index` is done. Stream 1 is the default stream."""
    with _on_gpu(index):
        _call("cuStreamSynchronize", ctypes.c_void_p(stream))


def copy(index: int, target: int, source: int, nbytes: int) -> None:
    """Copy between two addresses, each on the host or on GPU `index`, and block until that is done."""
    with _on_gpu(index):
        _call("cuMemcpy", ctypes.c_void_p(target), ctypes.c_void_p(source), ctypes.c_size_t(nbytes))
        _call("cuStreamSynchronize", ctypes.c_void_p(0))
