"""Arrays that a host's own autograd follows, for passes that run directly inside that host."""

from collections.abc import Sequence

from bridges.arrays.crossing import cross
from bridges.arrays.dtypes import DType
from bridges.arrays.framework import Array, Arrays
from bridges.arrays.memory import HostArray


class TracedArrays(Arrays):
    """A framework's arrays with their history, tracers and symbolic tensors among them. They never cross.

    A host writes `is_dense`, `cast` and `stop_gradient`, and overrides `device` and `dtype` if its tracers need that.
    """

    def __init__(self, concrete: Arrays) -> None:
        self.concrete = concrete
        self.name, self.xp, self.mutable = concrete.name, concrete.xp, concrete.mutable

    def is_dense(self, leaf: object) -> bool:
        """Whether `leaf` is one of the host's dense, numeric arrays."""
        raise NotImplementedError

    def cast(self, x: Array, device: str, dtype: DType, copy: bool) -> Array:
        """Return `x` on a device and in a dtype, by operations that the host can differentiate."""
        raise NotImplementedError

    def stop_gradient(self, x: Array) -> Array:
        raise NotImplementedError

    def convert(self, x: Array, target: Arrays, device: str, dtype: DType, copy: bool) -> Array:
        if target is self:
            return self.cast(x, device, dtype, copy)
        # A stage needs the values themselves, as `with_padded` needs lengths. Tracers refuse with the remedy.
        return cross(self.concrete.plain(x), self.concrete, target, device, dtype)

    def dtype(self, x: Array) -> DType:
        return self.concrete.dtype(x)

    def device(self, x: Array) -> str:
        return self.concrete.device(x)

    def narrowed(self, dtype: DType) -> DType:
        return self.concrete.narrowed(dtype)

    def reaches(self, device: str) -> bool:
        return self.concrete.reaches(device)

    def share(self, view: HostArray) -> Array:
        return self.concrete.share(view)

    def upload(self, view: HostArray, device: str) -> Array:
        return self.concrete.upload(view, device)

    def zeros(self, shape: Sequence[int], dtype: DType, device: str) -> Array:
        return self.concrete.zeros(shape, dtype, device)

    def take(self, x: Array, rows: Array) -> Array:
        return self.concrete.take(x, rows)
