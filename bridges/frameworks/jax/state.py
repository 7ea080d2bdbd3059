"""Saves the variables of a Flax NNX module that hold something other than one JAX array."""

import sys
from collections.abc import Mapping
from typing import Any

import jax

from bridges.frameworks.jax.internals import nnx_value, set_nnx_value
from bridges.training.entries import Entry
from bridges.training.keepers import Keeper


class VariableKeeper(Keeper):
    def __init__(self, variable: Any) -> None:
        self.variable = variable

    def collect(self) -> object:
        return [nnx_value(self.variable)]

    def restore(self, state: Any, misfits: Mapping[str, Entry]) -> None:
        if state is not None:
            set_nnx_value(self.variable, state[0])


def find_parts(owner: object) -> dict[str, object] | None:
    nnx = sys.modules.get("flax.nnx")
    if nnx is None or not isinstance(owner, nnx.Module):
        return None
    return {
        ".".join(map(str, path)): VariableKeeper(node)
        for path, node in nnx.iter_graph(owner)
        if isinstance(node, nnx.Variable) and not isinstance(nnx_value(node), jax.Array)
    }
