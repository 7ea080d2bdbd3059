"""JAX's sparse arrays, taken apart and put together. Their module is slow to import, so this one is loaded late."""

import jax.numpy as jnp
from jax.experimental import sparse

from bridges.arrays.parts import SparseLayout, SparseParts


def take_apart(x: sparse.JAXSparse) -> SparseParts:
    shape, copied = tuple(x.shape), None
    if isinstance(x, sparse.BCSR) and len(shape) != 2:
        x, copied = x.to_bcoo(), "only JAX has batches of compressed rows"
    if isinstance(x, sparse.BCSR | sparse.CSR | sparse.CSC):
        layout: SparseLayout = "csc" if isinstance(x, sparse.CSC) else "csr"
        return SparseParts(layout, shape, x.data, (x.indptr, x.indices), is_padded=True)
    if isinstance(x, sparse.COO):
        return SparseParts("coo", shape, x.data, (jnp.stack([x.row, x.col], 1),), is_padded=True)
    assert isinstance(x, sparse.BCOO)
    if x.n_batch:
        x, copied = sparse.bcoo_update_layout(x, n_batch=0), "only JAX has batches of coordinates"
    return SparseParts("coo", shape, x.data, (x.indices,), is_padded=True, copied=copied)


def assemble(parts: SparseParts) -> sparse.JAXSparse:
    if parts.layout == "coo":
        return sparse.BCOO(
            (parts.values, parts.indices[0]), shape=parts.shape, indices_sorted=True, unique_indices=True
        )
    starts, positions = parts.indices
    return sparse.BCSR(
        (parts.values, positions, starts), shape=parts.shape, indices_sorted=True, unique_indices=True
    )
