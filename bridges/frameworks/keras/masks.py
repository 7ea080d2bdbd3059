"""Keras keeps a mask as an attribute of its tensor. Through a host it goes as a `Masked` pair."""

from collections.abc import Callable
from typing import Any

import keras

from bridges.arrays import trees
from bridges.arrays.framework import Array
from bridges.autodiff.values import Masked
from bridges.frameworks.keras import internals


def as_pair(leaf: Any, mask: Array | None) -> Any:
    return leaf if mask is None else Masked(leaf, mask)


def map_pairs(function: Callable[[Any, Array | None], Any], node: Any) -> Any:
    """Call `function` with each leaf of a nesting, and with its mask or None."""
    if type(node) is Masked:
        return function(node.array, node.mask)
    below = trees.children(node)
    if below is None:
        return function(node, None)
    return trees.rebuild(node, [map_pairs(function, child) for child in below.values()])


def attached(leaf: Any, mask: Array | None) -> Any:
    if mask is not None:
        internals.set_mask(leaf, mask)
    return leaf


def without_masks(node: Any) -> tuple[Any, Array | None]:
    """Return the nesting with plain arrays, and the first of their masks."""
    found: list[Array] = []

    def strip(leaf: Any, mask: Array | None) -> Any:
        found.extend(() if mask is None else [mask])
        return leaf

    return map_pairs(strip, node), next(iter(found), None)


def with_mask_passed_on(node: Any, mask: Array) -> Any:
    """Give the mask to the arrays that still have its axes."""
    axes = tuple(mask.shape)

    def pair(leaf: Any) -> Any:
        shape = tuple(getattr(leaf, "shape", ()))
        return Masked(leaf, mask) if len(shape) > len(axes) and shape[: len(axes)] == axes else leaf

    return trees.map_leaves(pair, node)


@keras.saving.register_keras_serializable("bridges")
class MaskOf(keras.Operation):
    """Gives the mask that a tensor carries, as a node of a functional model."""

    def call(self, x: Array) -> Array | None:
        return internals.get_mask(x)

    def compute_output_spec(self, x: Any) -> Any:
        mask = internals.get_mask(x)
        return keras.KerasTensor(x.shape[:-1] if mask is None else mask.shape, "bool")


def connect(outputs: Any) -> None:
    """Make the masks of symbolic outputs part of the graph. Older releases pass a mask on as an edge of it."""
    for leaf in keras.tree.flatten(outputs):
        if isinstance(leaf, keras.KerasTensor) and internals.get_mask(leaf) is not None:
            internals.set_mask(leaf, MaskOf()(leaf))
