"""Brings the entries of a version 1 checkpoint to today's names.

One kind of name differs. On Keras's torch backend, version 1 numbered the parameters of a layer that hosts a
model, and left out its running statistics.
"""

import re
from collections.abc import Mapping

from bridges.autodiff.weights import Weight
from bridges.training.archive import Archive
from bridges.training.entries import Entry

_NUMBERED = re.compile(r"weights/(.*?)module\.(non_)?trainable_variables\.\d+")


def migrated(stored: Archive, weights: Mapping[str, Weight]) -> Archive:
    layers: dict[str, bool] = {}  # This says for each layer whether some of its parameters were frozen.
    for found in filter(None, map(_NUMBERED.fullmatch, stored.entries)):
        layers[found[1]] = layers.get(found[1], False) or bool(found[2])
    names: dict[str, str] = {}
    added: dict[str, Entry] = {}
    for layer, has_frozen in layers.items():
        hosted = {name: weight for name, weight in weights.items() if name.startswith(f"{layer}mirrors.")}
        counts = {"trainable": 0, "non_trainable": 0}
        for name in _in_module_order([name for name, weight in hosted.items() if weight.is_parameter]):
            kind = "non_trainable" if has_frozen and not hosted[name].trainable else "trainable"
            names[f"{layer}module.{kind}_variables.{counts[kind]}"] = name
            counts[kind] += 1
        added |= {
            f"weights/{name}": Entry.of_array(w.read()) for name, w in hosted.items() if not w.is_parameter
        }
    entries = {}
    for key, entry in stored.entries.items():
        kind, _, name = key.partition("/")
        entries[f"{kind}/{names[name]}" if name in names else key] = entry
    return stored._replace(entries=added | entries)


def _in_module_order(names: list[str]) -> list[str]:
    """Sort dotted names as nested modules list them: a module's own first, and then each child's in turn."""
    seen: dict[tuple[str, ...], int] = {}

    def place(name: str) -> list[int]:
        *path, _ = name.split(".")
        return [seen.setdefault(tuple(path[: depth + 1]), len(seen)) for depth in range(len(path))]

    return sorted(names, key=place)
