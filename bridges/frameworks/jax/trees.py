"""A pytree that the user gave, with its arrays as named weights."""

import copy
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import jax
import jax.numpy as jnp

from bridges.arrays.convert import to_jax
from bridges.arrays.framework import Array
from bridges.arrays.registry import arrays_of
from bridges.autodiff.weights import Weight
from bridges.errors import ArgumentError
from bridges.frameworks.jax.weights import Leaf, as_data, like


def _names_and_leaves(tree: Any) -> tuple[list[str], list[Any], Any]:
    paths, structure = jax.tree.flatten_with_path(tree)
    names = [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in paths]
    return names, [leaf for _, leaf in paths], structure


class Tree:
    """A pytree whose arrays live in weights.

    Attributes:
        constants: The leaves, with None in place of each array.
        weights: The weight for each array, by its place among the leaves.
    """

    def __init__(self, tree: Any, is_parameter: bool, prefix: str = "") -> None:
        self.prefix = prefix
        self.names, self.constants, self.structure = _names_and_leaves(tree)
        self.weights: dict[int, Leaf] = {}
        for index, leaf in enumerate(self.constants):
            if arrays_of(leaf) is not None:
                array = leaf if isinstance(leaf, jax.Array) else jnp.asarray(to_jax(leaf, copy=True))
                self.weights[index], self.constants[index] = Leaf(array, is_parameter), None

    def named_weights(self) -> Iterator[tuple[str, Weight]]:
        for index, weight in self.weights.items():
            yield ".".join(filter(None, (self.prefix, self.names[index]))) or "params", weight

    def build(self, values: Mapping[Weight, Array] | None = None, constants: Mapping[int, Any] = {}) -> Any:
        """Return the tree, with the weights' own arrays unless `values` gives others."""
        leaves = [constants.get(index, leaf) for index, leaf in enumerate(self.constants)]
        for index, weight in self.weights.items():
            leaves[index] = weight.stored() if values is None else like(values[weight], weight.stored())
        return self.structure.unflatten(leaves)

    def take(self, tree: Any, values: MutableMapping[Weight, Array]) -> None:
        """Put the arrays of a tree like this one into `values`."""
        names, leaves, structure = _names_and_leaves(tree)
        if names != self.names:
            raise ArgumentError(f"the new state must have the structure {self.structure}, not {structure}")
        values.update({weight: as_data(jnp.asarray(leaves[index])) for index, weight in self.weights.items()})

    def settings(self) -> list[object]:
        """Return all that the tree holds besides its arrays, the classes of its nodes included."""
        found, pending = list(self.constants), [self.structure]
        while pending:
            node = pending.pop()
            found += node.node_data() or ()
            pending += node.children()
        return found

    def clone(self) -> "Tree":
        twin = copy.copy(self)
        twin.weights = {index: weight.clone() for index, weight in self.weights.items()}
        return twin


def with_distinct_names(named: Iterable[tuple[str, Weight]]) -> dict[str, Weight]:
    """Return the weights by name. Of those that share one, the last keeps it, and the others get a number."""
    named = list(named)
    last = dict(named)
    found: dict[str, Weight] = {}
    for name, weight in named:
        distinct, number = name, 0
        while distinct in found or last.get(distinct, weight) is not weight:
            number += 1
            distinct = f"{name}_{number}"
        found[distinct] = weight
    return found
