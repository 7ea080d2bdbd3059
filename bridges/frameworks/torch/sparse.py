"""torch's sparse and nested tensors, taken apart and put together."""

import functools
import threading
import warnings

import torch

from bridges.arrays.parts import RaggedParts, SparseParts
from bridges.errors import UnsupportedArrayError
from bridges.frameworks.torch import internals


class _Latest(threading.local):
    offsets: torch.Tensor | None = None


_LATEST = _Latest()


def sparse_parts(x: torch.Tensor) -> SparseParts:
    shape = tuple(x.shape)
    # torch does not check that compressed indices are in order, and those that came from SciPy often are not.
    if x.layout is torch.sparse_csr and len(shape) == 2:
        return SparseParts("csr", shape, x.values(), (x.crow_indices(), x.col_indices()))
    if x.layout is torch.sparse_csc and len(shape) == 2:
        return SparseParts("csc", shape, x.values(), (x.ccol_indices(), x.row_indices()))
    copied = None if x.is_sparse else f"only torch has the layout {x.layout} with this shape"
    listed = x if x.is_sparse else x.to_sparse_coo()
    indices, values = internals.sparse_entries(listed)
    return SparseParts("coo", shape, values, (indices.T,), listed.is_coalesced(), copied=copied)


def sparse_tensor(parts: SparseParts) -> torch.Tensor:
    _use_up_notices()
    if parts.layout == "coo":
        return torch.sparse_coo_tensor(
            parts.indices[0].T, parts.values, parts.shape, check_invariants=False, is_coalesced=True
        )
    make = torch.sparse_csr_tensor if parts.layout == "csr" else torch.sparse_csc_tensor
    starts, positions, values = (part.contiguous() for part in (*parts.indices, parts.values))
    return make(starts, positions, values, parts.shape, check_invariants=False)


@functools.cache
def _use_up_notices() -> None:
    """torch warns once that its layouts are in beta, which says nothing to those who did not choose one."""
    with warnings.catch_warnings(action="ignore"):
        starts = torch.zeros(1, dtype=torch.int64, device="cpu")
        torch.sparse_csr_tensor(starts, starts[:0], starts[:0], (0, 0), check_invariants=False)


def nested_parts(x: torch.Tensor) -> RaggedParts:
    """Return the parts of a nested tensor. The data keeps its history, so that gradients can pass."""
    is_jagged = x.layout is torch.jagged and isinstance(x.shape[1], torch.SymInt)
    if is_jagged and x.lengths() is None:  # type: ignore[attr-defined]
        offsets = x.offsets()  # type: ignore[attr-defined]
        return RaggedParts(x.values()[int(offsets[0]) : int(offsets[-1])], offsets.diff())
    rows = x.unbind()
    if len({row.shape[1:] for row in rows}) != 1 or not rows[0].ndim:
        raise UnsupportedArrayError(
            "cannot convert a nested tensor whose parts differ in more than their first axis. Pass x.unbind()"
        )
    lengths = torch.tensor([len(row) for row in rows], device=x.device)
    if x.layout is torch.strided and x.is_contiguous():
        return RaggedParts(x.values()[: x.numel()].view(int(lengths.sum()), *rows[0].shape[1:]), lengths)
    return RaggedParts(torch.cat(rows), lengths, "its sequences do not lie end to end")


def nested_tensor(data: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).to(data.device)
    # torch combines two nested tensors only if they have the very same offsets, as a model's arguments may need.
    latest = _LATEST.offsets
    if (
        latest is None
        or latest.is_inference()
        or latest.device != offsets.device
        or not latest.equal(offsets)
    ):
        _LATEST.offsets = offsets
    return torch.nested.nested_tensor_from_jagged(data, _LATEST.offsets)
