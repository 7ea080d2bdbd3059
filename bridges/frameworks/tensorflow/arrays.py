"""TensorFlow's tensors and variables."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from bridges.arrays import dtypes, readonly
from bridges.arrays.devices import gpu_index, is_gpu
from bridges.arrays.dtypes import DType
from bridges.arrays.framework import Array, Arrays, Pool
from bridges.arrays.memory import ALIGNMENT, HostArray, alias, is_shareable
from bridges.errors import DeviceError

_FLOAT8 = dtypes.named("float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e4m3b11fnuz")
NUMPY_DTYPES = {tf.as_dtype(dtype): dtype for dtype in dtypes.STANDARD | dtypes.named("bfloat16") | _FLOAT8}
# TensorFlow has one object for each dtype, and hashing it is slow.
_BY_IDENTITY = {id(native): dtype for native, dtype in NUMPY_DTYPES.items()}
_STANDARD = frozenset(tf.as_dtype(dtype).as_datatype_enum for dtype in dtypes.STANDARD)
_ORDINARY = frozenset(tf.as_dtype(dtype).as_datatype_enum for dtype in dtypes.ORDINARY)
_to_dlpack, _from_dlpack = tf.experimental.dlpack.to_dlpack, tf.experimental.dlpack.from_dlpack
_HOST = "/job:localhost/replica:0/task:0/device:CPU:0"
_asarray = np.asarray
# A tensor's attributes are slow to look up, so these are taken from its class.
_backing_device = tf.__internal__.EagerTensor.backing_device.__get__
# Not public, and several times as fast as the public routes behind them.
_dtype_number = getattr(tf.__internal__.EagerTensor, "_datatype_enum", lambda x: x.dtype.as_datatype_enum)
_size = getattr(tf.__internal__.EagerTensor, "_num_elements", lambda x: x.shape.num_elements())


def device_name(device: str) -> str:
    return f"/GPU:{gpu_index(device)}" if is_gpu(device) else "/CPU:0"


@functools.cache
def device_of(name: str) -> str:
    spec = tf.DeviceSpec.from_string(name)
    if spec.device_type != "GPU":
        return "cpu"
    if spec.device_index >= gpu_count():
        raise DeviceError(
            "TensorFlow numbers its GPUs differently from the other frameworks. Choose GPUs with "
            "CUDA_VISIBLE_DEVICES, not with tf.config.set_visible_devices or logical devices"
        )
    return f"cuda:{spec.device_index}"


@functools.cache
def gpu_count() -> int:
    """How many of TensorFlow's GPUs have the number that CUDA gives them."""
    visible, physical = tf.config.get_visible_devices("GPU"), tf.config.list_physical_devices("GPU")
    if len(tf.config.list_logical_devices("GPU")) != len(visible):
        return 0
    return sum(ours == theirs for ours, theirs in zip(visible, physical))


class TensorFlowArrays(Arrays):
    name = "tensorflow"
    types = (
        tf.Tensor,
        tf.Variable,
        tf.SparseTensor,
        tf.RaggedTensor,
        tf.IndexedSlices,
        tf.distribute.DistributedValues,
    )
    quick_types = (tf.__internal__.EagerTensor,)
    dtypes = frozenset(NUMPY_DTYPES.values())
    dtypes_without_dlpack = _FLOAT8
    xp = tf.experimental.numpy
    mutable = False
    alignment = device_alignment = ALIGNMENT
    takes_stream = False

    def plain(self, x: Any) -> Array:
        if not isinstance(x, self.quick_types):
            x = self._read(x)
        if id(x.dtype) not in _BY_IDENTITY and x.dtype not in NUMPY_DTYPES:
            if x.dtype == tf.string:
                raise self.refuse("a tensor of strings", "Turn text into numbers first, or use x.numpy()")
            if x.dtype.is_quantized:
                raise self.refuse("a quantized tensor", "Pass tf.quantization.dequantize(x, ...)")
            raise self.refuse(f"dtype {x.dtype.name}", "Cast it with tf.cast first")
        return x

    def _read(self, x: Any) -> Array:
        if isinstance(x, tf.SparseTensor):
            raise self.refuse("a sparse tensor", "Pass tf.sparse.to_dense(x), or its parts")
        if isinstance(x, tf.IndexedSlices):
            raise self.refuse("sparse IndexedSlices", "Pass tf.convert_to_tensor(x)")
        if isinstance(x, tf.RaggedTensor):
            raise self.refuse("a ragged tensor", "Pass x.to_tensor(), or x.values and x.row_lengths()")
        if not isinstance(x, tf.Tensor | tf.Variable):
            raise self.refuse("a value that is sharded over devices", "Pass strategy.gather(x, axis=0)")
        tensor = tf.convert_to_tensor(x)
        if tf.is_symbolic_tensor(tensor):
            raise self.refuse(
                "a symbolic tensor", "To use another framework inside tf.function, see bridges.as_keras"
            )
        return tensor

    def dtype(self, x: Array) -> DType:
        return _BY_IDENTITY.get(id(x.dtype)) or NUMPY_DTYPES[x.dtype]

    def device(self, x: Array) -> str:
        # `device` says GPU also for the int32 tensors that TensorFlow keeps in host memory.
        return device_of(x.backing_device)

    def is_cached(self, x: Array) -> bool:
        # Scalars are cached, and a reshaped scalar shares their memory.
        return bool(_size(x) == 1)

    def is_special(self, x: Any) -> bool:
        return isinstance(x, (*self.quick_types, tf.SparseTensor, tf.RaggedTensor))

    def without_history(self, x: Array) -> Array:
        return tf.stop_gradient(x)

    def capsule(self, x: Array, stream: int | None = None) -> Any:
        # The export waits for TensorFlow's stream, so there is nothing left to order.
        return _to_dlpack(x)

    def from_dlpack(self, producer: Any) -> Array:
        return _from_dlpack(producer.__dlpack__())

    from_capsule = staticmethod(_from_dlpack)

    def view(self, x: Array) -> HostArray:
        if self.dtype(x) in _FLOAT8:  # `__array__` shares memory too, unless it returns a scalar
            return alias(tf.reshape(x, [-1]).__array__().reshape(x.shape), writable=False)
        view = self.quick_view(x)
        return super().view(x) if view is None else view

    def fill(self, out: HostArray, x: Array) -> None:
        np.copyto(out, self.view(x) if self.device(x) == "cpu" else x.numpy(), casting="unsafe")

    def quick_view(self, x: Any) -> HostArray | None:
        if _dtype_number(x) in _STANDARD and _backing_device(x) == _HOST:
            return _asarray(x)  # by the buffer protocol, which shares and is read-only
        return None

    def quick_share(self, view: HostArray) -> Array | None:
        if view.dtype in dtypes.STANDARD and is_shareable(view):
            return _from_dlpack(view.__dlpack__())
        return None

    def quick_capsule(self, x: Any, target: Arrays) -> Any | None:
        if _dtype_number(x) in _ORDINARY and _backing_device(x) == _HOST and not readonly.cells:
            return _to_dlpack(x) if _size(x) > 1 else None
        return None

    def reaches(self, device: str) -> bool:
        return device == "cpu" or (is_gpu(device) and gpu_index(device) < gpu_count())

    def upload(self, view: HostArray, device: str) -> Array:
        with tf.device(device_name(device)):
            return tf.identity(tf.constant(view)) if is_gpu(device) else tf.constant(view)

    def duplicate(self, x: Array, dtype: DType, device: str) -> Array:
        with tf.device(device_name(device)):
            return tf.raw_ops.DeepCopy(x=x) if dtype == self.dtype(x) else tf.cast(x, tf.as_dtype(dtype))

    def waiter(self, device: str) -> Callable[[], object]:
        return tf.test.experimental.sync_devices  # type: ignore[no-any-return]

    def share_gpu(self, pool: Pool | None) -> None:
        if os.environ.get("TF_FORCE_GPU_ALLOW_GROWTH") == "true":
            return
        try:
            for gpu in tf.config.list_physical_devices("GPU"):
                tf.config.experimental.set_memory_growth(gpu, True)
        except RuntimeError as error:
            raise self.too_late("TF_FORCE_GPU_ALLOW_GROWTH=true") from error

    def seed(self, seed: int) -> None:
        tf.random.set_seed(seed)

    def zeros(self, shape: Sequence[int], dtype: DType, device: str) -> Array:
        with tf.device(device_name(device)):
            return tf.zeros(shape, tf.as_dtype(dtype))

    def take(self, x: Array, rows: Array) -> Array:
        return tf.gather(x, rows)


ARRAYS = TensorFlowArrays()
