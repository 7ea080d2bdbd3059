"""Thinc's non-public attributes."""

from collections.abc import Mapping
from typing import Any

import thinc.api


def detach(twin: thinc.api.Model[Any, Any], twins: Mapping[int, thinc.api.Model[Any, Any]]) -> None:
    """Give a shallow copy of a layer an empty store for parameters and gradients, and the copies as children."""
    twin._params = type(twin._params)()
    twin._layers = [twins[id(layer)] for layer in twin.layers]
    twin._refs = {name: twins.get(id(ref), ref) for name, ref in twin._refs.items()}
