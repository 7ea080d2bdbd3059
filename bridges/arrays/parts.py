"""What the arrays that are not one block of numbers are made of, in terms that all frameworks share."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias

from bridges.arrays.memory import HostArray

# An array of any framework. They have no base class in common.
Array: TypeAlias = Any
SparseLayout: TypeAlias = Literal["coo", "csr", "csc"]


class SparseParts(NamedTuple):
    """The dense arrays that a sparse one consists of.

    Attributes:
        indices: For "coo", one array with a row of coordinates for each value. For the other layouts,
            where each row or column starts, and then the position of each value within it.
        is_canonical: Whether the values are known to be in order, with no position used twice.
        is_padded: Whether positions beyond the shape stand for no value, as they do in JAX.
        copied: Why taking the array apart made a copy, if it did.
    """

    layout: SparseLayout
    shape: tuple[int, ...]
    values: Array
    indices: tuple[Array, ...]
    is_canonical: bool = False
    is_padded: bool = False
    copied: str | None = None


class RaggedParts(NamedTuple):
    """Sequences end to end, and the length of each. `data` may be ragged itself, or text."""

    data: Array
    lengths: Array
    copied: str | None = None


class Text(NamedTuple):
    """An array of strings. `read` gives them as a NumPy array of `str` or `bytes`, which may take a copy."""

    read: Callable[[], HostArray]


Parts: TypeAlias = SparseParts | RaggedParts | Text
