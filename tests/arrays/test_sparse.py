"""Sparse arrays among SciPy, torch, TensorFlow and JAX, against each one's own dense form."""

import numpy as np
import pytest

import bridges as br
from tests import native
from tests.native import need

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
torch, tf, scipy_sparse = need("torch"), need("tensorflow"), need("scipy.sparse")
jax_sparse, jnp = need("jax.experimental.sparse"), need("jax.numpy")
TARGETS = ["numpy", "torch", "tensorflow", "jax"]
DENSE = np.array([[0, 1, 0, 2], [0, 0, 0, 0], [3, 0, 4, 0], [0, 0, 0, 5]], "float32")
# The same matrix, out of order and with one position used twice.
PLACES = np.array([[3, 3], [2, 2], [0, 3], [2, 0], [0, 1], [3, 3]])
VALUES = np.array([2, 4, 2, 3, 1, 3], "float32")

SOURCES = {
    **{f"scipy {name}": lambda name=name: getattr(scipy_sparse, name)(DENSE) for name in ("csr_matrix", "csc_array", "coo_array", "lil_matrix", "dok_array", "dia_array", "bsr_array")},
    "scipy unsorted csr": lambda: scipy_sparse.csr_matrix(
        (np.float32([2, 1, 4, 3, 2, 3]), [3, 1, 2, 0, 3, 3], [0, 2, 2, 4, 6])
    ),
    "scipy repeated coo": lambda: scipy_sparse.coo_matrix((VALUES, tuple(PLACES.T))),
    "torch coo": lambda: torch.tensor(DENSE, requires_grad=True).to_sparse(),
    "torch repeated coo": lambda: torch.sparse_coo_tensor(PLACES.T, VALUES),
    "torch hybrid": lambda: torch.tensor(DENSE).to_sparse(1),
    "torch csr": lambda: torch.tensor(DENSE).to_sparse_csr(),
    "torch unsorted csr": lambda: torch.sparse_csr_tensor([0, 2, 2, 4, 5], [3, 1, 0, 2, 3], [2.0, 1, 3, 4, 5]),
    "torch csc": lambda: torch.tensor(DENSE).to_sparse_csc(),
    "torch bsr": lambda: torch.tensor(DENSE).to_sparse_bsr((2, 2)),
    "tensorflow": lambda: tf.sparse.from_dense(DENSE),
    "tensorflow repeated": lambda: tf.SparseTensor(PLACES, VALUES, (4, 4)),
    "jax padded bcoo": lambda: jax_sparse.BCOO.fromdense(DENSE, nse=8),
    "jax batched bcoo": lambda: jax_sparse.BCOO.fromdense(DENSE, n_batch=1),
    "jax padded bcsr": lambda: jax_sparse.BCSR.fromdense(DENSE, nse=8),
    "jax coo": lambda: jax_sparse.COO.fromdense(jnp.asarray(DENSE)),
    "jax csc": lambda: jax_sparse.CSC.fromdense(jnp.asarray(DENSE)),
}  # fmt: skip


def densify(x, framework):
    if framework == "torch":
        assert x.layout is not torch.strided
        if x.layout is torch.sparse_csr:
            torch.sparse_csr_tensor(
                x.crow_indices(), x.col_indices(), x.values(), x.shape, check_invariants=True
            )
        return x.to_dense().numpy()
    if framework == "tensorflow":
        return tf.sparse.to_dense(x).numpy()
    return x.toarray() if framework == "numpy" else np.asarray(x.todense())


def values_of(x):
    return (
        x.values() if isinstance(x, torch.Tensor) else x.values if isinstance(x, tf.SparseTensor) else x.data
    )


@pytest.mark.parametrize("source", SOURCES)
def test_every_layout_reaches_every_framework(source):
    x = SOURCES[source]()
    for target in TARGETS:
        if source in ("tensorflow repeated", "torch unsorted csr") and source.startswith(target):
            continue  # It stays as it is, which its own framework refuses.
        np.testing.assert_array_equal(densify(br.convert(x, target), target), DENSE, strict=True)
        wide = br.convert({"x": x}, target, dtype="complex64" if target == "jax" else "float64", copy=True)[
            "x"
        ]
        np.testing.assert_array_equal(densify(wide, target), DENSE)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("shape", [(3, 4), (0, 4), (2, 3, 4), (5,)])
def test_other_shapes_and_no_values_at_all(target, shape):
    for dense in (torch.zeros(shape), torch.rand(shape).round()):
        y = br.convert(dense.to_sparse(), target)
        np.testing.assert_array_equal(densify(br.to_torch(y), "torch"), dense.numpy(), strict=True)


@pytest.mark.parametrize("target", TARGETS)
def test_values_are_shared_unless_a_copy_is_asked_for(target):
    x = SOURCES["torch csr"]()
    shared, copied = (values_of(br.convert(x, target, copy=copy)) for copy in (None, True))
    assert native.address(shared) == x.values().data_ptr() != native.address(copied)


def test_all_parts_of_a_scipy_matrix_are_shared_with_torch():
    x = SOURCES["scipy csr_matrix"]()
    y = br.to_torch(x, copy=False)
    ours = [part.data_ptr() for part in (y.values(), y.col_indices(), y.crow_indices())]
    assert ours == [part.ctypes.data for part in (x.data, x.indices, x.indptr)]


def test_sorting_is_a_copy_that_leaves_the_source_alone():
    x = SOURCES["scipy unsorted csr"]()
    with br.record_transfers() as log:
        br.to_torch(x)
    assert [entry.reason for entry in log.copies] == ["its values are repeated or in another order"]
    assert x.indices.tolist() == [3, 1, 2, 0, 3, 3]
    with pytest.raises(br.CopyRequiredError, match="another order"):
        br.to_torch(x, copy=False)


def test_what_cannot_cross_as_sparse_is_refused():
    with pytest.raises(br.ArgumentError, match=r"x\[0\]: .*outside its shape"):
        br.to_torch([tf.SparseTensor([[0, 9]], [1.0], (2, 2))])
    with pytest.raises(br.UnsupportedArrayError, match=r"SciPy.*float16"):
        br.to_numpy(torch.eye(2).half().to_sparse())
    with pytest.raises(br.UnsupportedArrayError, match="dense first"):
        br.to_paddle(SOURCES["tensorflow"]())
