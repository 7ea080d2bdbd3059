"""TensorFlow's own kinds of model: functions, `tf.Module`s and SavedModels."""

import contextlib
import sys
import threading
import types
from collections.abc import Callable, Iterable
from typing import Any, Self

import tensorflow as tf

from bridges.arrays.registry import framework_named
from bridges.autodiff.weights import Weight
from bridges.errors import NotAModelError, UnsupportedOperationError
from bridges.frameworks.keras.layers import BOOK_KEEPING
from bridges.frameworks.tensorflow import internals
from bridges.frameworks.tensorflow.arrays import NUMPY_DTYPES
from bridges.frameworks.tensorflow.weights import TensorFlowWeight
from bridges.models.guest import Inputs, Mode, Outputs
from bridges.models.tracing.watched import WatchedGuest
from bridges.models.tracing.watcher import Watcher


def variable_weight(node: Any) -> Weight | None:
    if isinstance(node, tf.Variable) and node.dtype in NUMPY_DTYPES:
        return TensorFlowWeight.of(node)
    return None


def listed_weights(variables: Iterable[Any]) -> dict[str, Weight]:
    """Return handles for the variables that a model lists itself, for those that no attribute path names."""
    found = ((f"listed_variables.{index}", variable_weight(v)) for index, v in enumerate(variables))
    return {name: weight for name, weight in found if weight is not None}


def loaded_keras() -> Any:
    """Return Keras's weights piece, if the program uses Keras on TensorFlow: a module may hold Keras layers."""
    keras = sys.modules.get("keras")
    return (
        framework_named("keras").load("weights")
        if keras and keras.backend.backend() == "tensorflow"
        else None
    )


class ModuleGuest(WatchedGuest):
    ignored = BOOK_KEEPING
    has_mixed_precision = False
    takes_values = False
    builds_by_calling = True

    def __init__(self, model: Any) -> None:
        model = _as_method(model)
        super().__init__(model)
        self.function = _callable_of(model)
        self.was_built = not isinstance(self.owner, tf.Module)

    def is_part(self, node: Any) -> bool:
        return isinstance(node, internals.trackable_type()) or bool(
            loaded_keras() and loaded_keras().is_part(node)
        )

    def weight_for(self, node: Any) -> Weight | None:
        return variable_weight(node)

    def find_weights(self) -> dict[str, Weight]:
        found = (
            loaded_keras().find_weights(self.settings.found) if loaded_keras() else {}
        ) | super().find_weights()
        # A saved function knows its variables, but not the object that they belong to.
        variables = (v for function in _saved_functions(self.model) for v in function.variables)
        found |= {str(i): weight for i, v in enumerate(variables) if (weight := variable_weight(v))}
        if isinstance(self.owner, tf.Module):
            with contextlib.suppress(ValueError):  # It cannot list a dict whose keys have no order.
                found |= listed_weights(self.owner.variables)
        return found

    def is_built(self) -> bool:
        return self.was_built or bool(self.weights())

    def build(self, inputs: Inputs) -> None:
        """Only a call shows whether a module makes variables. If it makes none, that call leaves no trace."""
        Watcher(self, "tensorflow", (), threading.RLock()).rehearse(lambda: self(inputs, Mode(False)))
        self.was_built = True

    def entry_point(self) -> Callable[..., Any]:
        is_object = isinstance(self.function, internals.trackable_type())
        return self.function.__call__ if is_object else self.function  # type: ignore[no-any-return]

    def __call__(self, inputs: Inputs, mode: Mode) -> Outputs:
        kwargs = self.with_defaults(inputs, training=mode.training) if self._has_mode(mode) else inputs.kwargs
        return Outputs(self.function(*inputs.args, **kwargs))

    def _has_mode(self, mode: Mode) -> bool:
        """Whether it can be given `training`. A saved function has only the modes that it was traced in."""
        function = self.entry_point()
        if traces := getattr(function, "concrete_functions", None):
            return any(
                leaf is mode.training
                for t in traces
                for leaf in tf.nest.flatten(t.structured_input_signature)
            )
        is_fixed = isinstance(function, tf.types.experimental.ConcreteFunction)
        return not is_fixed and getattr(function, "input_signature", None) is None

    def clone(self, memo: dict[int, Any]) -> Self:
        if hasattr(self.owner, "graph_debug_info") or _saved_functions(self.model):
            raise UnsupportedOperationError("a SavedModel cannot be copied. Load it a second time")
        return super().clone(memo)


def _callable_of(model: Any) -> Any:
    if callable(model):
        return model
    function = getattr(model, "serve", None) or getattr(model, "signatures", {}).get("serving_default")
    if function is None:
        raise NotAModelError(f"this {type(model).__name__} cannot be called. Wrap one of its methods")
    return function


def _saved_functions(model: Any) -> list[Any]:
    if isinstance(model, tf.types.experimental.ConcreteFunction):
        return [model]
    return list(getattr(model, "concrete_functions", ()))


def _as_method(model: Any) -> Any:
    """Return a method under `tf.function` as the plain method, whose object has the weights."""
    if not isinstance(model, tf.types.experimental.PolymorphicFunction):
        return model
    function, owner = internals.decorated_method(model)
    return model if owner is None else types.MethodType(function, owner)
