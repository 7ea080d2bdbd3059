"""Carries masks, which mark the positions that are no padding, into and past a stage."""

from typing import Any

from bridges.autodiff.values import Value


def masks_of(leaves: list[Any]) -> tuple[Value | None, ...]:
    return tuple(leaf.mask if type(leaf) is Value else None for leaf in leaves)


def attach_masks(outputs: list[Any], masks: tuple[Value | None, ...] | None, arrived: Value | None) -> None:
    """Give the outputs their masks. If the guest knows none, the one that arrived goes to outputs with its axes."""
    for index, leaf in enumerate(outputs):
        if type(leaf) is Value and masks is not None:
            leaf.mask = masks[index]
        elif type(leaf) is Value and arrived and len(leaf.shape) > len(arrived.shape):
            leaf.mask = arrived if leaf.shape[: len(arrived.shape)] == arrived.shape else None
