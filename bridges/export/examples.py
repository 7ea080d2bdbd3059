"""The example arguments of an export, and the same arguments at other sizes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bridges.arrays import trees
from bridges.arrays.memory import HostArray
from bridges.arrays.registry import arrays_of
from bridges.autodiff.values import Value, as_value, to_host
from bridges.errors import ArgumentError, ExportError
from bridges.models.guest import Inputs
from bridges.models.model import Args, Kwargs

BATCH = "batch"
AxisNames = tuple[str | None, ...]


class OpenAxes:
    """An example for `export`, with names for the leading axes whose size the file leaves open.

    `OpenAxes(ids, "batch", "tokens")` opens two axes. Axes with the same name have the same size. An axis that
    is named None, or not at all, keeps the example's size. On a nesting, the names apply to every array in it.
    """

    def __init__(self, example: Any, *names: str | None) -> None:
        if not all(name is None or (isinstance(name, str) and name.isidentifier()) for name in names):
            raise ArgumentError(
                f'OpenAxes takes a name or None for each axis, as in OpenAxes(x, "batch", None), not {names}'
            )
        self.example, self.names = example, names


class Example:
    """The arguments that `export` was given, with their arrays in NumPy.

    Attributes:
        positions: Where the arrays stand among the leaves of `Inputs(args, kwargs)`.
        axes: For each array, the name of each of its axes, or None where its size is fixed.
        sizes: The size that each open axis has in the example.
    """

    def __init__(self, args: Args, kwargs: Kwargs) -> None:
        self.leaves, self.structure = trees.flatten(trees.map_leaves(_mark_arrays, Inputs(args, kwargs)))
        self.positions: list[int] = []
        self.arrays: list[HostArray] = []
        self.axes: list[AxisNames] = []
        self.sizes: dict[str, int] = {}
        marked = [leaf if isinstance(leaf, OpenAxes) else None for leaf in self.leaves]
        for position, mark in enumerate(marked):
            leaf = self.leaves[position] = mark.example if mark else self.leaves[position]
            if arrays_of(leaf) is not None:
                self._add_array(position, leaf, mark.names if mark else None)
        if not self.arrays:
            raise ArgumentError(
                "export needs an example with at least one array, as in bridges.export(model, path, x)"
            )

    def _add_array(self, position: int, leaf: Any, names: AxisNames | None) -> None:
        place = trees.path(self.structure, position, "").removeprefix(".")
        value = as_value(leaf)
        if type(value) is not Value:
            raise ExportError(f"{place} cannot be an input of the file. Pass dense arrays of numbers")
        array = np.array(to_host(value))
        if names is None:
            # An array with another leading size, such as a table, is no part of the batch.
            is_batched = array.ndim > 0 and self.sizes.get(BATCH, len(array)) == len(array)
            names = (BATCH,) if is_batched else ()
        names = (*names, *[None] * array.ndim)[: array.ndim]
        for name, size in zip(names, array.shape):
            if name is not None and size == 0:
                raise ArgumentError(f"the axis {name!r} of {place} is empty. Pass an example with data in it")
            if name is not None and self.sizes.setdefault(name, size) != size:
                raise ArgumentError(
                    f"the axis {name!r} has size {self.sizes[name]}, but size {size} in {place}. "
                    "Give axes that differ names of their own"
                )
        self.positions.append(position)
        self.arrays.append(array)
        self.axes.append(names)

    def resized(self, sizes: Mapping[str, int]) -> Inputs:
        """Return new arguments, in which the example is cut or repeated along its open axes."""
        leaves = list(self.leaves)
        for position, array, names in zip(self.positions, self.arrays, self.axes):
            leaves[position] = array.copy()
            for axis, name in enumerate(names):
                if name is not None:
                    leaves[position] = leaves[position].take(np.arange(sizes[name]), axis, mode="wrap")
        inputs: Inputs = self.structure.unflatten(leaves)
        return inputs


def other_sizes(size: int) -> list[int]:
    """Return the sizes at which to try an open axis, best first.

    They are far from the example's, so that every axis that depends on this one changes too. None is 1, which
    exporters take for a fixed size. An odd size shows more faults, but some models need a multiple of their stride.
    """
    larger, smaller = [2 * size + 1, 2 * size], [size // 2 | 1, size // 2]
    ordered = larger + smaller if size <= 32 else smaller + larger
    return [other for other in dict.fromkeys(ordered) if other > 1]


def _mark_arrays(leaf: Any) -> Any:
    """Move the names that `OpenAxes` gives a nesting onto its leaves. The innermost names win."""
    if not isinstance(leaf, OpenAxes):
        return leaf
    return trees.map_leaves(
        lambda inner: _mark_arrays(inner) if isinstance(inner, OpenAxes) else OpenAxes(inner, *leaf.names),
        leaf.example,
    )
