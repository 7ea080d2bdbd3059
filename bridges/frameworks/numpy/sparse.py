"""SciPy's sparse arrays, which stand in for those that NumPy does not have."""

import sys
from typing import Any

import numpy as np

from bridges.arrays.dtypes import STANDARD, cannot_hold
from bridges.arrays.parts import Array, SparseParts
from bridges.errors import MissingFrameworkError


def is_sparse(cls: type) -> bool:
    module = sys.modules.get("scipy.sparse")
    return module is not None and issubclass(cls, (module.sparray, module.spmatrix))


def take_apart(x: Any) -> SparseParts:
    shape = tuple(map(int, x.shape))
    if x.format == "coo" or x.ndim != 2:
        listed = x.tocoo()
        apart = "SciPy keeps the coordinates of each axis apart"
        return SparseParts("coo", shape, listed.data, (np.stack(listed.coords, 1),), copied=apart)
    copied = None
    if x.format not in ("csr", "csc") or not x.has_canonical_format:
        copied = "its values are repeated or in another order"
        x = x.copy() if x.format in ("csr", "csc") else x.tocsr(copy=True)
        x.sum_duplicates()
    indices = x.indptr, x.indices[: x.nnz]
    return SparseParts(x.format, shape, x.data[: x.nnz], indices, is_canonical=True, copied=copied)


def assemble(parts: SparseParts) -> Array:
    try:
        from scipy import sparse  # It is optional, and slow to import.
    except ModuleNotFoundError as error:
        raise MissingFrameworkError("sparse arrays reach NumPy as SciPy's. Run: pip install scipy") from error
    if parts.values.dtype not in STANDARD or parts.values.dtype == np.float16:
        raise cannot_hold("SciPy", parts.values.dtype)
    if parts.layout == "coo":
        x = sparse.coo_array((parts.values, tuple(parts.indices[0].T)), parts.shape)
    else:
        x = getattr(sparse, f"{parts.layout}_array")((parts.values, *parts.indices[::-1]), parts.shape)
    x.has_canonical_format = True  # SciPy would otherwise sort parts that may be read-only.
    return x
