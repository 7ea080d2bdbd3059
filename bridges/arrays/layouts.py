"""Decides from an array's address and strides whether a framework can share it."""

from collections.abc import Iterable
from typing import NamedTuple


class Layout(NamedTuple):
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # in bytes; None is row-major
    itemsize: int

    def obstacle(self, strides: str, alignment: int) -> str | None:
        """Why a framework with these needs (see `Arrays`) cannot share the array, if it cannot."""
        if strides == "any":
            return None
        if self.strides is not None:
            axes = [(step, size) for step, size in zip(self.strides, self.shape) if size > 1]
            if any(step < 0 for step, _ in axes):
                return "negative strides"
            if any(step % self.itemsize for step, _ in axes):
                return "strides that are not whole elements"
            if strides == "compact" and not self._is_dense(reversed(axes)):
                return "not contiguous"
            if strides == "permuted" and not self._is_dense(sorted(axes)):
                return "not contiguous"
        alignment = max(alignment, self.itemsize)
        return f"not aligned to {alignment} bytes" if self.start % alignment else None

    def _is_dense(self, innermost_first: Iterable[tuple[int, int]]) -> bool:
        expected = self.itemsize
        for step, size in innermost_first:
            if step != expected:
                return False
            expected *= size
        return True
