"""Saves what a Paddle layer's `state_dict` has beyond its parameters and buffers."""

from collections.abc import Mapping
from typing import Any

import paddle

from bridges.errors import CheckpointError
from bridges.training.entries import Entry
from bridges.training.keepers import Keeper


class StateDictKeeper(Keeper):
    def __init__(self, layer: Any) -> None:
        self.layer = layer

    def collect(self) -> dict[str, object] | None:
        weights = set(map(id, (*self.layer.parameters(), *self.layer.buffers())))
        return {
            key: value for key, value in self.layer.state_dict().items() if id(value) not in weights
        } or None

    def restore(self, state: Any, misfits: Mapping[str, Entry]) -> None:
        own = self.layer.state_dict()
        for key in (state or {}).keys() - own.keys():
            raise CheckpointError(f"its state_dict has no entry {key!r}")
        self.layer.set_state_dict(own | (state or {}))


def find_parts(owner: Any) -> dict[str, object] | None:
    if not isinstance(owner, paddle.nn.Layer):
        return None
    keeper = StateDictKeeper(owner)
    is_plain = type(owner).set_state_dict is paddle.nn.Layer.set_state_dict and keeper.collect() is None
    return {} if is_plain else {"": keeper}
