"""torch's non-public entry points, each with the public route behind it."""

from collections.abc import Callable

import torch

_use_count = getattr(torch._C, "_storage_Use_Count", None)


def is_exclusive(x: torch.Tensor) -> bool:
    """Whether `x` alone holds its memory. The public route is to assume not, and copy."""
    storage = x.untyped_storage()
    # Two uses are `x` and `storage`. Memory that another library owns is not resizable, and an
    # expanded tensor shares its memory with itself.
    if _use_count is None or _use_count(storage._cdata) != 2:
        return False
    return bool(storage.resizable() and storage.nbytes() >= x.nbytes)


def _public_raw_stream(index: int) -> int:
    return int(torch.cuda.current_stream(index).cuda_stream)


raw_stream: Callable[[int], int] = getattr(torch._C, "_cuda_getCurrentRawStream", _public_raw_stream)
