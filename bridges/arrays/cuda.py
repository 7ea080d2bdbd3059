"""Waiting for a CUDA stream that belongs to none of the frameworks, through the driver itself."""

import ctypes
import functools
import sys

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


def synchronize(index: int, stream: int) -> None:
    """Block until the work queued on a stream of GPU `index` is done. Stream 1 is the default stream."""
    _call("cuCtxPushCurrent_v2", _context(index))
    try:
        _call("cuStreamSynchronize", ctypes.c_void_p(stream))
    finally:
        _call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))
