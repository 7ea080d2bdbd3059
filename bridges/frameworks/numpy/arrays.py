"""NumPy's arrays, which are also the common view of host memory."""

from collections.abc import Iterable, Sequence
from operator import attrgetter

import numpy as np

from bridges.arrays.dtypes import DType, is_text
from bridges.arrays.framework import Array, Arrays
from bridges.arrays.memory import HostArray
from bridges.arrays.parts import Parts, SparseParts, Text
from bridges.frameworks.numpy import sparse


class NumpyArrays(Arrays):
    name = "numpy"
    types = (np.ndarray, np.generic)
    xp = np
    has_read_only = True
    strides = "any"
    kind_of = staticmethod(attrgetter("dtype"))
    sparse_layouts = ("coo", "csr", "csc")

    def owns(self, cls: type) -> bool:
        return super().owns(cls) or sparse.is_sparse(cls)

    def has_shortcuts(self, cls: type) -> bool:
        return cls is np.ndarray  # a subclass may have a mask

    def plain(self, x: object) -> HostArray:
        if type(x) is np.ndarray:
            return x
        if isinstance(x, np.ma.MaskedArray):
            raise self.refuse(
                "a masked array", "The mask would be lost: pass x.filled(value), and x.mask too"
            )
        if sparse.is_sparse(type(x)):
            raise self.refuse("a sparse array to a dense one", "Pass x.toarray()")
        return np.asarray(x)

    def is_special(self, x: object) -> bool:
        return sparse.is_sparse(type(x))

    def take_apart(self, x: object) -> Parts | None:
        if isinstance(x, np.ndarray):
            return Text(lambda: self.plain(x)) if is_text(x) else None
        return sparse.take_apart(x) if sparse.is_sparse(type(x)) else None

    def from_sparse(self, parts: SparseParts) -> Array:
        return sparse.assemble(parts)

    def from_text(self, strings: HostArray) -> HostArray:
        return strings

    def dtype(self, x: HostArray) -> DType:
        dtype: DType = x.dtype
        return dtype

    def addresses(self, arrays: Sequence[HostArray]) -> Iterable[int]:
        return [array.__array_interface__["data"][0] for array in arrays]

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
