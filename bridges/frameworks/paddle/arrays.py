"""Paddle's tensors. They live on the host; those on a GPU reach the others through it."""

from typing import Any

import numpy as np
import paddle

from bridges.arrays import dtypes
from bridges.arrays.dtypes import DType
from bridges.arrays.framework import Array, Arrays
from bridges.arrays.memory import HostArray, address, array_at, holder_of
from bridges.arrays.origins import share_second_hand

_HOST = paddle.CPUPlace()
_NUMPY_DTYPES = {
    getattr(paddle, dtype.name): dtype
    for dtype in dtypes.ORDINARY
    | dtypes.named("int64 float64 complex64 complex128 bfloat16 float8_e4m3fn float8_e5m2")
}


def _borrow(view: HostArray) -> Array:
    # `paddle.Tensor(view, zero_copy=True)` leaks a string at each call.
    tensor = paddle.empty([0], "float32")
    tensor.get_tensor().set(view.view(view.dtype.str), _HOST, True)
    return tensor


class PaddleArrays(Arrays):
    name = "paddle"
    has_wide_integers = True
    types = (paddle.Tensor, paddle.pir.Value)
    dtypes = frozenset(_NUMPY_DTYPES.values())
    xp = paddle
    strides = "forward"
    datasets = (paddle.io.Dataset, paddle.io.DataLoader)

    def plain(self, x: Any) -> Array:
        if isinstance(x, paddle.pir.Value):
            raise self.refuse("a symbolic tensor", "Convert it outside paddle.jit.to_static")
        if x.is_sparse() or x.is_selected_rows():
            raise self.refuse("a sparse tensor", "Pass x.to_dense(), or its parts")
        if x.is_dist():
            raise self.refuse("a tensor that is sharded over devices", "Pass unshard_dtensor(x)")
        if x.dtype not in _NUMPY_DTYPES:
            raise self.refuse(f"dtype {x.dtype}", "Cast it with x.astype(dtype) first")
        return x if x.stop_gradient else x.detach()

    def dtype(self, x: Array) -> DType:
        return _NUMPY_DTYPES[x.dtype]

    def device(self, x: Array) -> str:
        return "cpu" if x.place.is_cpu_place() else str(x.place)

    def share(self, view: HostArray) -> Array:
        # Paddle's aliases of a tensor do not get its notes, so its own memory is recognised here.
        own: Any = holder_of(view)
        if (
            isinstance(own, paddle.Tensor)
            and view.flags.c_contiguous
            and own.is_contiguous()
            and (own.data_ptr(), own.size, self.dtype(own)) == (address(view), view.size, view.dtype)
        ):
            return own.detach().reshape(view.shape)
        # Paddle's DLPack import frees under one global lock, and so hangs on memory that has been
        # through Paddle before. Its NumPy import does not, but it takes only flat standard dtypes.
        if view.flags.c_contiguous and view.dtype in dtypes.STANDARD:
            return _borrow(view)
        steps = [step // view.itemsize for step in view.strides]
        span = 1 + sum((size - 1) * step for size, step in zip(view.shape, steps)) if view.size else 0
        carrier = view.dtype if view.dtype in dtypes.STANDARD else np.dtype(f"i{view.itemsize}")
        flat = _borrow(array_at(address(view), (span,), None, carrier, view, writable=True))
        if carrier != view.dtype:
            flat = flat.view(view.dtype.name)
        return flat.reshape(view.shape) if view.flags.c_contiguous else flat.as_strided(view.shape, steps)

    def quick_share(self, view: HostArray) -> Array | None:
        is_ordinary = view.dtype in dtypes.ORDINARY and view.flags.carray and view.size
        return share_second_hand(view, self) if is_ordinary else None

    def fill(self, out: HostArray, x: Array) -> None:
        np.copyto(out, self.view(x if x.place.is_cpu_place() else x.cpu()), casting="unsafe")

    def seed(self, seed: int) -> None:
        paddle.seed(seed)

    def take(self, x: Array, rows: Array) -> Array:
        return paddle.gather(x, rows)


ARRAYS = PaddleArrays()
