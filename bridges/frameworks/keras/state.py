"""Saves what Keras layers hold beyond their weights. It serves `tf_keras` too, so it imports neither library."""

import functools
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bridges.arrays.convert import to_numpy
from bridges.arrays.registry import arrays_of
from bridges.errors import CheckpointError
from bridges.frameworks.keras import internals
from bridges.training.entries import Entry
from bridges.training.keepers import HostKeeper, Keeper, hosted_model, state_pieces

_PROTOCOL = ("save_own_variables", "load_own_variables", "save_assets", "load_assets")


class LayerKeeper(Keeper):
    """Has a layer work out again what it derives from its weights, as `Normalization` does."""

    def __init__(self, layer: Any) -> None:
        self.layer = layer

    def restore(self, state: Any, misfits: Mapping[str, Entry]) -> None:
        if self.layer.built:
            self.layer.finalize_state()


class AdaptedKeeper(LayerKeeper):
    """Keeps what `adapt` has found. The layer replaces attributes for that, and writes to nothing."""

    precedes_weights = True

    def snapshot(self) -> Callable[[], object]:
        return functools.partial(vars(self.layer).update, dict(vars(self.layer)))


class VocabularyKeeper(AdaptedKeeper):
    """Keras's own assets leave out a vocabulary that was an argument, and split tokens at line breaks."""

    def collect(self) -> object:
        size = int(self.layer.vocabulary_size())
        tokens = np.array(self.layer.get_vocabulary()).tolist()
        idf = getattr(self.layer, "idf_weights_const", None)
        is_empty = not self.layer.get_vocabulary(include_special_tokens=False)
        return {"tokens": [] if is_empty else tokens, "idf": None if idf is None else np.array(idf)[:size]}

    def restore(self, state: Any, misfits: Mapping[str, Entry]) -> None:
        if state is not None and state["tokens"]:
            self.layer.set_vocabulary(state["tokens"], idf_weights=state["idf"])
        elif state is not None and self.layer.get_vocabulary(include_special_tokens=False):
            raise CheckpointError(f"{self.layer.name} has a vocabulary, but it had none when it was saved")


class BoundariesKeeper(AdaptedKeeper):
    """Keras keeps the boundaries of a `Discretization` in its config alone."""

    def collect(self) -> object:
        boundaries = self.layer.bin_boundaries
        summary: Any = getattr(self.layer, "summary", None)
        return {
            "boundaries": None if boundaries is None else [float(each) for each in boundaries],
            "summary": summary.numpy() if hasattr(summary, "assign") else None,
        }

    def restore(self, state: Any, misfits: Mapping[str, Entry]) -> None:
        if state is not None:
            self.layer.bin_boundaries = state["boundaries"]
        if state is not None and state["summary"] is not None:  # It is a weight of `tf_keras` that grows.
            self.layer.summary.assign(state["summary"])


class OwnProtocolKeeper(LayerKeeper):
    """Calls the methods through which a user's layer saves itself. A variable is stored as its position."""

    def collect(self) -> object:
        store: dict[str, object] = {}
        self.layer.save_own_variables(store)
        positions = {id(variable): index for index, variable in enumerate(self.layer.weights)}
        variables = {key: positions[id(value)] for key, value in store.items() if id(value) in positions}
        values = {key: _as_stored(value) for key, value in store.items() if key not in variables}
        with tempfile.TemporaryDirectory() as folder:
            if hasattr(self.layer, "save_assets"):
                self.layer.save_assets(folder)
            files = sorted(filter(Path.is_file, Path(folder).rglob("*")))
            assets = {file.relative_to(folder).as_posix(): np.fromfile(file, np.uint8) for file in files}
        return {"variables": variables, "values": values, "assets": assets}

    def restore(self, state: Any, misfits: Mapping[str, Entry]) -> None:
        state, weights = state or self.collect(), self.layer.weights
        store = {key: _as_stored(weights[index]) for key, index in state["variables"].items()}
        self.layer.load_own_variables(store | state["values"])
        with tempfile.TemporaryDirectory() as folder:
            for name, content in state["assets"].items():
                file = Path(folder, name).resolve()
                if not file.is_relative_to(Path(folder).resolve()):
                    raise CheckpointError(f"the asset {name!r} lies outside its folder")
                file.parent.mkdir(parents=True, exist_ok=True)
                content.tofile(file)
            if hasattr(self.layer, "load_assets"):
                self.layer.load_assets(folder)


class FunctionsKeeper(LayerKeeper):
    """Drops a model's traced functions, in which old vocabularies and statistics are constants."""

    def restore(self, state: Any, misfits: Mapping[str, Entry]) -> None:
        self.layer.train_function = self.layer.test_function = self.layer.predict_function = None


def _as_stored(value: object) -> object:
    """Return a value as Keras's own files would give it back, which is as a NumPy array."""
    if isinstance(value, str | bytes):
        return value
    return to_numpy(value, copy=True) if arrays_of(value) else np.array(value)


def _overrides(layer: object, names: tuple[str, ...], library: str) -> bool:
    """Tell whether a class from outside the library defines one of these methods."""
    classes = (cls for cls in type(layer).__mro__ if cls.__module__.partition(".")[0] != library)
    return any(name in vars(cls) for cls in classes for name in names)


def _keeper_for(layer: Any, library: Any) -> Keeper | None:
    kinds = library.layers
    if _overrides(layer, _PROTOCOL, library.__name__) or type(layer).__name__ == "TorchModuleWrapper":
        return OwnProtocolKeeper(layer)
    if isinstance(layer, kinds.StringLookup | kinds.IntegerLookup):
        return VocabularyKeeper(layer)
    if isinstance(layer, kinds.Discretization):
        return BoundariesKeeper(layer)
    if isinstance(layer, kinds.Normalization) or _overrides(layer, ("finalize_state",), library.__name__):
        return LayerKeeper(layer)
    return None


def layer_parts(layer: Any, library: Any) -> dict[str, object]:
    """Return the parts of a layer of `keras` or `tf_keras`, with the layers inside it by their position."""
    if guest := hosted_model(layer):
        return {"host": HostKeeper(layer.refresh), "model": guest}
    inner = [each for each in _direct_layers(layer) if not isinstance(each, library.layers.InputLayer)]
    parts = {
        f"{index}/{name}".rstrip("/"): part
        for index, each in enumerate(inner)
        for name, part in layer_parts(each, library).items()
    }
    if keeper := _keeper_for(layer, library):
        parts[""] = keeper
    elif type(layer).__module__.partition(".")[0] != library.__name__:
        parts |= {name: value for name, value in vars(layer).items() if _is_foreign(name, value, library)}
    if parts and isinstance(layer, library.Model):
        parts["functions"] = FunctionsKeeper(layer)
    return parts


def _is_foreign(name: str, value: object, library: Any) -> bool:
    """Tell whether an attribute of a user's layer is an object of the backend that has state, such as a table."""
    if name.startswith("_") or isinstance(value, list | tuple | dict | library.layers.Layer):
        return False
    is_own = any(cls.__module__.partition(".")[0] == library.__name__ for cls in type(value).__mro__)
    return not is_own and any(piece.find_parts(value) for piece in state_pieces(value))


def _direct_layers(layer: Any) -> list[Any]:
    if hasattr(layer, "get_layer"):
        return list(layer.layers)
    return internals.inner_layers(layer, recursive=False)


def find_parts(owner: object) -> dict[str, object] | None:
    keras = sys.modules["keras"]
    return layer_parts(owner, keras) if isinstance(owner, keras.Layer) else None
