"""Saves the attributes of a Thinc model's nodes, as `to_bytes` does."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import thinc.api

from bridges.training.entries import Entry
from bridges.training.keepers import Keeper, hosted_model


class AttributesKeeper(Keeper):
    def __init__(self, node: thinc.api.Model[Any, Any]) -> None:
        self.node = node

    def collect(self) -> dict[str, bytes] | None:
        state = {}
        for name, value in self.node.attrs.items():
            # To Thinc, an attribute with no serialiser, such as a function, belongs to the architecture.
            with suppress(TypeError):
                state[name] = thinc.api.serialize_attr(value, value, name, self.node)
        return state or None

    def restore(self, state: Any, misfits: Mapping[str, Entry]) -> None:
        for name, data in (state or {}).items():
            self.node.attrs[name] = thinc.api.deserialize_attr(
                self.node.attrs.get(name), data, name, self.node
            )


def find_parts(owner: object) -> dict[str, object] | None:
    if not isinstance(owner, thinc.api.Model):
        return None
    nodes = enumerate(owner.walk())
    return {str(index): hosted_model(node) or AttributesKeeper(node) for index, node in nodes}
