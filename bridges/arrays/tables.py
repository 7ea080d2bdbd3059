"""Data frames and their columns, whose own `__array__` gives objects, or rounds, when dtypes are mixed."""

from collections.abc import Hashable, Iterable
from typing import Protocol, TypeGuard

import numpy as np

from bridges.arrays.dtypes import is_text
from bridges.arrays.memory import HostArray
from bridges.errors import OutOfRangeError, UnsupportedArrayError


class Table(Protocol):
    """What is used of pandas's `DataFrame` and `Series`."""

    @property
    def dtypes(self) -> object: ...
    def items(self) -> Iterable[tuple[Hashable, "Table"]]: ...


def is_table(x: object) -> TypeGuard[Table]:
    return hasattr(type(x), "dtypes") and hasattr(type(x), "items")


def numbers_of(table: Table, array: HostArray) -> HostArray:
    """Return `array`, which NumPy made of `table`, or better the numbers of its columns in one dtype."""
    if array.ndim == 2 and array.dtype == object and not is_text(array):
        columns = [(name, np.asarray(column)) for name, column in table.items()]
        if others := [name for name, column in columns if column.dtype.kind not in "biufc"]:
            raise UnsupportedArrayError(
                f"the columns {others[:8]} of this {type(table).__name__} hold text, dates or missing "
                "booleans. Drop or encode them, or pass dict(x), in which text stays text"
            )
        array = np.stack([column for _, column in columns], 1)
    if array.dtype == np.float64 and array.size and np.fmax.reduce(abs(array), None) >= 2**53:
        _refuse_rounded_integers(table, array)
    return array


def _refuse_rounded_integers(table: Table, array: HostArray) -> None:
    columns = table.items() if array.ndim == 2 else [(getattr(table, "name", None), table)]
    for (name, column), values in zip(columns, array.reshape(len(array), -1).T):
        if getattr(column.dtypes, "kind", None) in ("i", "u") and (abs(values) >= 2**53).any():
            raise OutOfRangeError(
                f"the integers of column {name!r} are too large for float64, which floats or missing values "
                "beside them call for. Pass dict(x), and fill the missing values"
            )
