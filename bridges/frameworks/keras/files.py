"""A hosted model in Keras's configs and files."""

import base64
import functools
import pickle
import weakref
from collections.abc import Hashable, Mapping
from typing import Any, Self

import keras
import numpy as np

from bridges.errors import CheckpointError
from bridges.frameworks.keras import internals
from bridges.frameworks.keras.mirrors import HostedVariables
from bridges.hosts.hosting import in_another_thread, require_built
from bridges.models.model import Model
from bridges.models.shim import Shim
from bridges.models.wrap import wrap
from bridges.training import extras

_FORMAT, _EXTRAS = "format", "extras"
_pickled: weakref.WeakValueDictionary[Hashable, "Pickled"] = weakref.WeakValueDictionary()


class _FromThisProcess(str):
    """A pickle that has not been through a file, which would have left a plain string."""

    __slots__ = ()


@keras.saving.register_keras_serializable("bridges")
class Pickled:
    """What Keras cannot describe. Layers of one model hold one of these, so that they load with one model."""

    def __init__(self, content: Any) -> None:
        self.content = content

    def get_config(self) -> dict[str, str]:
        import cloudpickle  # It is slow to import.

        # A Keras stage is pickled as a Keras file, which would end the scopes of the file around it.
        content = in_another_thread(cloudpickle.dumps, self.content)
        return {"pickle": _FromThisProcess(base64.b64encode(content).decode())}

    @classmethod
    def from_config(cls, config: Mapping[str, str]) -> Self:
        if type(config["pickle"]) is not _FromThisProcess and not internals.allows_unsafe_loading():
            raise CheckpointError(
                "this file holds a model of another framework as a pickle, which can run any code when it is "
                "loaded. If you trust the file, pass safe_mode=False"
            )
        return cls(in_another_thread(pickle.loads, base64.b64decode(config["pickle"])))


def keras_stages(model: Model) -> dict[Shim, Any]:
    """Return the layer behind each Keras stage."""
    shims = (stage for _, stage in model.walk() if isinstance(stage, Shim))
    return {shim: shim.guest.owner for shim in shims if isinstance(shim.guest.owner, keras.Layer)}


def describer_of(model: Model, output_shapes: Any) -> Any:
    """Return the object whose config describes the model: a Keras layer, if that is all there is to it."""
    key: Hashable = id(model)
    if isinstance(model, Shim) and model.optimizer is None:
        is_whole_layer = isinstance(model.guest.model, keras.Layer)
        if is_whole_layer and output_shapes is None:
            return model.guest.model
        if model.guest.model is model.guest.owner and not model.guest.is_immutable:
            key = id(model.guest.model), repr(options_of(model))
    return _pickled.setdefault((key, id(output_shapes)), Pickled((model, output_shapes)))


def options_of(shim: Shim) -> dict[str, Any]:
    return {
        "training": shim.training,
        "no_grad": sorted(shim.no_grad, key=str),
        "copy": False if shim.trusting else None,
        "compile": shim.compile,
        "mixed_precision": shim.precision,
        "name": shim.name,
    }


def describe(model: Model, describer: Any) -> dict[str, Any]:
    options = options_of(model) if isinstance(model, Shim) and type(describer) is not Pickled else {}
    # Keras marks an object as shared only when it meets it again, too late for a config that it has copied.
    described = keras.saving.serialize_keras_object(describer) | {"shared_object_id": id(describer)}
    return {"described": described, "options": options}


def rebuild(description: Mapping[str, Any]) -> tuple[Model, Any]:
    """Return the model and its declared output shapes."""
    described = keras.saving.deserialize_keras_object(description["described"])
    if type(described) is Pickled:
        return described.content  # type: ignore[no-any-return]
    return wrap(described, **description["options"]), None


class WeightFile:
    """Writes and reads one layer's part of a weight file. A Keras stage is stored as the layer that it is.

    Version 0.2 wrote no `_FORMAT`. It numbered all weights, or on torch kept them in a layer named "module".

    Attributes:
        layers: The Keras layers in the model.
        stages: Those of them that the present file holds.
        module: What reads the layer of that name, if the present file has one.
    """

    def __init__(self, model: Model) -> None:
        self.model = model
        self.layers = list({id(layer): layer for layer in keras_stages(model).values()}.values())
        self.stages, self.module = self.layers, None

    def save(self, variables: HostedVariables | None, store: Any) -> None:
        self.stages, self.module = self.layers, None
        store[_FORMAT] = 2
        for key, variable in self._by_key(variables).items():
            store[key] = variable
        if data := extras.pack(self.model, keras_stages(self.model)):
            store[_EXTRAS] = np.frombuffer(data, np.uint8)

    def load(self, variables: HostedVariables | None, store: Any) -> None:
        keys = set(store.keys())
        if keys != {_FORMAT}:
            require_built(self.model)
        self.stages, self.module = self.layers if _FORMAT in keys else [], None
        if _FORMAT in keys or variables is None:
            _load(self.model, self._by_key(variables), store)
            data = np.asarray(store[_EXTRAS]).tobytes() if _EXTRAS in keys else b""
            return extras.unpack(self.model, data, keras_stages(self.model))
        named = {name: variables.of[w] for name, w in variables.named.items() if not w.is_seed}
        if keys or keras.backend.backend() != "torch":
            ordered = sorted(named.values(), key=lambda variable: not variable.trainable)
            return _load(self.model, {str(index): v for index, v in enumerate(ordered)}, store)
        saved = {name: variable for name, variable in named.items() if variables.named[name].is_saved}
        reader = self.module = keras.Layer(name="module")
        reader.load_own_variables = functools.partial(_load, self.model, saved)
        return None

    def _by_key(self, variables: HostedVariables | None) -> dict[str, Any]:
        if variables is None:
            return {}
        elsewhere = {weight for shim in keras_stages(self.model) for weight in shim.own_weights().values()}
        return {
            f"weight {name.replace('/', '|')}": variables.of[weight]
            for name, weight in variables.named.items()
            if weight.is_saved and not weight.is_seed and weight not in elsewhere
        }


def _load(model: Model, expected: Mapping[str, Any], store: Any) -> None:
    """Assign all of the variables, or none if the stored ones do not fit."""
    found = {key: tuple(store[key].shape) for key in set(store.keys()) - {_FORMAT, _EXTRAS}}
    wanted = {key: tuple(variable.shape) for key, variable in expected.items()}
    if found != wanted:
        key = next(key for key in (*wanted, *found) if found.get(key) != wanted.get(key))
        raise CheckpointError(
            f"the file does not fit {model.name}: for {key!r}, it has the shape {found.get(key)} "
            f"and the model has {wanted.get(key)}. Build the same model as the one that was saved"
        )
    for key, variable in expected.items():
        variable.assign(store[key])
