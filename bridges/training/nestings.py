"""Stores a nesting of plain values and arrays as JSON beside its arrays, so that no pickle is needed."""

import collections
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from bridges.arrays.registry import arrays_named, arrays_of
from bridges.autodiff.values import Value, as_value
from bridges.errors import CheckpointError
from bridges.training.entries import Entry
from bridges.training.keepers import Keeper

_SEQUENCES = {cls.__name__: cls for cls in (list, tuple, set, frozenset)}
_MAPPINGS = {cls.__name__: cls for cls in (dict, collections.OrderedDict, collections.Counter)}


def encode(state: object, keeper: Keeper) -> dict[str, Entry]:
    """Return the entry "json", in which all but a plain value is a list that starts with its kind, and the arrays."""
    entries: dict[str, Entry] = {}

    def store(array: object) -> str:
        name = str(len(entries))
        entries[name] = Entry.of_array(array)
        return name

    def describe(node: Any, path: str) -> object:
        cls = type(node)
        if node is None or cls in (bool, int, float, str):
            return node
        if cls in (bytes, bytearray):
            return [cls.__name__, node.decode("latin-1")]
        if cls is complex:
            return ["complex", node.real, node.imag]
        if cls in _SEQUENCES.values():
            return [cls.__name__, *(describe(item, path) for item in node)]
        if cls in _MAPPINGS.values():
            pairs = ([describe(key, path), describe(item, f"{path}[{key!r}]")] for key, item in node.items())
            return [cls.__name__, *pairs]
        if (parts := keeper.take_apart(node)) is not None:
            return ["own", describe(parts, path)]
        if isinstance(node, np.ndarray | np.generic) and node.dtype.kind in "USO":
            return ["text", node.dtype.str, list(node.shape), describe(node.ravel().tolist(), path)]
        if isinstance(node, np.generic) and arrays_of(node):
            return ["scalar", store(np.asarray(node))]
        if isinstance(value := as_value(node), Value):
            return ["array", store(node), value.arrays.name, value.device]
        raise CheckpointError(
            f"{path} is a {cls.__name__}, which cannot be stored without pickle. Have the model give its "
            "state as numbers, text, arrays, lists and dicts"
        )

    text = json.dumps(describe(state, "state"))
    return entries | {"json": Entry.of_array(np.frombuffer(text.encode(), np.uint8))}


def decode(entries: Mapping[str, Entry], keeper: Keeper) -> object:
    """Undo `encode`. An array comes back in its framework, and on its device if that is there."""

    def build(node: Any) -> Any:
        match node:
            case ["bytes" | "bytearray" as kind, text]:
                return (bytes if kind == "bytes" else bytearray)(text, "latin-1")
            case ["complex", real, imaginary]:
                return complex(real, imaginary)
            case ["own", parts]:
                return keeper.put_together(build(parts))
            case ["text", dtype, shape, items]:
                return np.array(build(items), dtype).reshape(shape)[()]
            case ["scalar", name]:
                return entries[name].read()[()]
            case ["array", name, framework, device]:
                arrays = arrays_named(framework)
                return as_value(entries[name].read()).to(arrays, arrays.home(device))
            case [kind, *pairs] if kind in _MAPPINGS:
                return _MAPPINGS[kind]({build(key): build(item) for key, item in pairs})
            case [kind, *items]:
                return _SEQUENCES[kind](map(build, items))
        return node

    return build(json.loads(entries["json"].read().tobytes()))
