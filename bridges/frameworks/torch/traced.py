"""torch's tensors with their history, for passes that run directly inside torch's autograd."""

import torch

from bridges.arrays.dtypes import DType
from bridges.autodiff.traced import TracedArrays
from bridges.frameworks.torch.arrays import ARRAYS


class TracedTensors(TracedArrays):
    def is_dense(self, leaf: object) -> bool:
        return isinstance(leaf, torch.Tensor) and not ARRAYS.is_special(leaf)

    def cast(self, x: torch.Tensor, device: str, dtype: DType, copy: bool) -> torch.Tensor:
        return x.to(device, getattr(torch, dtype.name), copy=copy)

    def stop_gradient(self, x: torch.Tensor) -> torch.Tensor:
        return x.detach()


TRACED = TracedTensors(ARRAYS)
