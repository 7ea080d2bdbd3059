"""Arrays of other libraries, which offer `__dlpack__` or `__cuda_array_interface__`."""

from typing import Any

import numpy as np

from bridges.arrays import dlpack
from bridges.arrays.framework import Array, Arrays
from bridges.arrays.registry import arrays_named
from bridges.errors import BridgesError, UnsupportedArrayError


class ForeignArrays(Arrays):
    """Host memory is taken over by NumPy, which honours the read-only flag, and GPU memory by CuPy."""

    name = "dlpack"
    is_holder = True

    def plain(self, x: Any) -> Array:
        try:
            if not hasattr(x, "__dlpack__"):
                return arrays_named("cupy").xp.asarray(x)
            if x.__dlpack_device__()[0] in (dlpack.CUDA, dlpack.CUDA_MANAGED):
                return arrays_named("cupy").from_dlpack(x)
            return np.from_dlpack(x)
        except BridgesError:
            raise
        except (BufferError, TypeError, ValueError, RuntimeError) as error:
            raise UnsupportedArrayError(
                f"this {type(x).__name__} cannot be exported ({error}). Make it a NumPy array first"
            ) from error


ARRAYS = ForeignArrays()
