"""What a framework says about its arrays. The converter is written against this class alone."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from bridges.arrays import dlpack
from bridges.arrays.dtypes import DType
from bridges.arrays.memory import HostArray
from bridges.errors import DeviceError, UnsupportedArrayError

Array = Any


class Pool(NamedTuple):
    allocate: Callable[[int, int, int], int]  # size, GPU and stream to an address
    free: Callable[[int], None]


class Arrays:
    """One framework's arrays.

    A framework on the CPU sets the attributes and writes `dtype` and `from_dlpack`. The other
    methods have defaults that go through DLPack.

    Attributes:
        name: The framework's registered name.
        types: Its array classes, also those that `plain` refuses.
        quick_types: The classes that its shortcuts take.
        dtypes: The dtypes that it can hold.
        dtypes_without_dlpack: Those of them that it takes only as a copy, through `upload`.
        xp: A NumPy-like namespace, for the arithmetic of combinators and optimizers.
        mutable: Whether its arrays can be written in place.
        has_read_only: Whether one of its arrays can be marked as read-only, as NumPy's can.
        alignment: What an address must be a multiple of, on the host.
        device_alignment: The same on a GPU.
        strides: The layouts that it can share: any, those with no negative stride, transposes of a
            compact array, or only row-major ones.
        takes_stream: Whether its import passes a CUDA stream to the producer.
        is_one_object_a_buffer: Whether two of its array objects never share memory.
        is_holder: Whether its objects only hold another framework's array, which `plain` returns.
    """

    name: str
    types: tuple[type, ...] = ()
    quick_types: tuple[type, ...] = ()
    dtypes: Collection[DType] = ()
    dtypes_without_dlpack: Collection[DType] = ()
    xp: Any = None
    mutable = True
    has_read_only = False
    alignment = 1
    device_alignment = 1
    strides: Literal["any", "forward", "permuted", "compact"] = "compact"
    takes_stream = True
    is_holder = False
    is_one_object_a_buffer = False

    def __reduce__(self) -> tuple[Any, ...]:
        from bridges.arrays.registry import arrays_named  # it needs this module

        return arrays_named, (self.name,)

    # Describing an array

    def owns(self, cls: type) -> bool:
        return issubclass(cls, self.types)

    def has_shortcuts(self, cls: type) -> bool:
        return issubclass(cls, self.quick_types)

    def plain(self, x: Any) -> Array:
        """`x` as a dense array with no autograd history. Raises `UnsupportedArrayError` if it is none."""
        return x

    def is_special(self, x: Any) -> bool:
        """Whether this framework's own models can take `x`, although `plain` refuses it."""
        return False

    def without_history(self, x: Array) -> Array:
        """A plain array that no open gradient tape follows."""
        return x

    def dtype(self, x: Array) -> DType:
        raise NotImplementedError

    def device(self, x: Array) -> str:
        return "cpu"

    def address(self, x: Array) -> int:
        return dlpack.start_of(self.capsule(x))

    def nbytes(self, x: Array) -> int:
        return math.prod(map(int, x.shape)) * self.dtype(x).itemsize

    def narrowed(self, dtype: DType) -> DType:
        """The dtype in which this framework stores `dtype`."""
        return dtype

    def holds(self, dtype: DType) -> bool:
        return dtype in self.dtypes

    def export_obstacle(self, x: Array) -> str | None:
        """Why the memory of `x` does not show its values to others, if it does not."""
        return None

    def is_cached(self, x: Array) -> bool:
        """Whether the framework may keep the memory of `x` for itself, so that nobody may write to it."""
        return False

    def clone(self, x: Array) -> Array | None:
        """A copy in the same place, if the framework has a quicker way to one than through NumPy."""
        return None

    def is_exclusive(self, x: Array) -> bool:
        """Whether nothing but the object `x` holds its memory. False if unknown."""
        return False

    # Sharing

    def capsule(self, x: Array, stream: int | None = None) -> Any:
        """An unversioned DLPack capsule, ready to be read on `stream`. With None, the caller orders."""
        return x.__dlpack__() if stream is None else x.__dlpack__(stream=stream)

    def from_dlpack(self, producer: Any) -> Array:
        raise NotImplementedError

    def from_capsule(self, capsule: Any) -> Array:
        return self.from_dlpack(dlpack.Offer(capsule))

    def view(self, x: Array) -> HostArray:
        """A NumPy view of an array on the host."""
        return dlpack.host_view(self.capsule(x), writable=self.mutable)

    def share(self, view: HostArray) -> Array:
        """An array over the memory of `view`, which is writable and has a layout that it can share."""
        return self.from_capsule(dlpack.host_capsule(view))

    def fill(self, out: HostArray, x: Array) -> None:
        """Copy `x`, from any device, into `out`."""
        np.copyto(out, self.view(x), casting="unsafe")

    # Shortcuts for ordinary arrays. None means "take the full route"; see `routes`.

    def quick_view(self, x: Any) -> HostArray | None:
        return None

    def quick_share(self, view: HostArray) -> Array | None:
        return None

    def quick_copy(self, view: HostArray) -> Array | None:
        """An independent copy of a row-major view, if there is a quicker way to one than through NumPy."""
        return None

    def quick_capsule(self, x: Any, target: "Arrays") -> Any | None:
        return None

    def quick_gpu(self, x: Any, target: "Arrays") -> str | None:
        """The GPU that `x` is on, if `target` can share it as it is."""
        return None

    # Devices

    def reaches(self, device: str) -> bool:
        return device == "cpu"

    def current_gpu(self) -> str:
        return "cuda:0"

    def home(self, device: str) -> str:
        """Where data from `device` lives in this framework."""
        return device if self.reaches(device) else "cpu"

    def upload(self, view: HostArray, device: str) -> Array:
        """A copy of `view` on a device. It has been read when this returns."""
        raise DeviceError(f"{self.name} cannot use {device}")

    def duplicate(self, x: Array, dtype: DType, device: str) -> Array:
        """A row-major copy of a GPU array, on the same or another GPU."""
        raise DeviceError(f"{self.name} cannot use {device}")

    def stream(self, device: str) -> int | None:
        """The current CUDA stream as DLPack numbers it, or None if the framework hides it."""
        return None

    def waiter(self, device: str) -> Callable[[], object]:
        """A function that blocks, in any thread, until the work queued on the current stream is done.

        Calls for one stream should give the same function, so that many loans can share one wait.
        """
        raise DeviceError(f"{self.name} cannot use {device}")

    def gpu_pool(self) -> Pool | None:
        """This framework's GPU allocator, if others can use it."""
        return None

    def share_gpu(self, pool: Pool | None) -> None:
        """Leave GPU memory to other frameworks. Raises `too_late` if it is already taken."""

    # The arithmetic that has no common spelling

    def seed(self, seed: int) -> None:
        """Seed the framework's global random numbers."""

    def zeros(self, shape: Sequence[int], dtype: DType, device: str) -> Array:
        """Zeros on a GPU. Those on the host come from NumPy."""
        return self.upload(np.zeros(shape, dtype), device)

    def take(self, x: Array, rows: Array) -> Array:
        return x[rows]

    # Errors

    def too_late(self, setting: str) -> DeviceError:
        return DeviceError(
            f"{self.name} has already set up its GPU memory. Call bridges.share_gpu_memory() before the "
            f"first array is made, or start Python with {setting}"
        )

    def refuse(self, what: str, remedy: str) -> UnsupportedArrayError:
        return UnsupportedArrayError(f"cannot convert {what} from {self.name}. {remedy}")
