"""NumPy's arrays, which are also the common view of host memory."""

from typing import Any

import numpy as np

from bridges.arrays.dtypes import DType
from bridges.arrays.framework import Array, Arrays
from bridges.arrays.memory import HostArray


class NumpyArrays(Arrays):
    name = "numpy"
    types = (np.ndarray, np.generic)
    xp = np
    has_read_only = True
    strides = "any"

    def has_shortcuts(self, cls: type) -> bool:
        return cls is np.ndarray  # a subclass may have a mask

    def plain(self, x: Any) -> Array:
        if type(x) is np.ndarray:
            return x
        if isinstance(x, np.ma.MaskedArray):
            raise self.refuse(
                "a masked array", "The mask would be lost: pass x.filled(value), and x.mask too"
            )
        return np.asarray(x)

    def dtype(self, x: HostArray) -> DType:
        dtype: DType = x.dtype
        return dtype

    def holds(self, dtype: DType) -> bool:
        return True

    def view(self, x: HostArray) -> HostArray:
        return x

    def share(self, view: HostArray) -> Array:
        return view

    quick_view, quick_share = view, share

    def seed(self, seed: int) -> None:
        np.random.seed(seed)


ARRAYS = NumpyArrays()
