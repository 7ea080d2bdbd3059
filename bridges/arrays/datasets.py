"""Datasets and data loaders, whose batches are converted as they are read."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from bridges.arrays.framework import Arrays
from bridges.arrays.registry import arrays_pieces, frameworks_of


class ConvertedBatches:
    """A dataset or loader that converts each batch when it is read, and can be read as often as `source`."""

    def __init__(self, source: Any, convert: Callable[[object], object]) -> None:
        self.source, self._convert = source, convert

    def __iter__(self) -> Iterator[Any]:
        if hasattr(self.source, "__iter__"):
            return map(self._convert, self.source)
        return map(self.__getitem__, range(len(self.source)))

    def __len__(self) -> int:
        return len(self.source)

    def __bool__(self) -> bool:
        return True  # A stream has no length to decide by.

    def __getitem__(self, index: object) -> Any:
        return self._convert(self.source[index])

    def __repr__(self) -> str:
        return f"ConvertedBatches({self.source!r})"


@functools.lru_cache(1024)
def dataset_owner(cls: type) -> Arrays | None:
    """Return the piece of the framework that has `cls` among its datasets and loaders, if one has."""
    return next((each for each in arrays_pieces(frameworks_of(cls)) if issubclass(cls, each.datasets)), None)
