"""One call of a hosted model. Stages of the backend's framework run directly, and the rest behind a callback."""

import functools
from typing import Any

import keras

from bridges.arrays.framework import Array
from bridges.autodiff.weights import Weight
from bridges.frameworks.keras import internals, masks
from bridges.frameworks.keras.files import describer_of
from bridges.frameworks.keras.mirrors import HostedVariables, Mirror
from bridges.hosts.backends import Backend
from bridges.hosts.direct import call_directly, has_callback, split
from bridges.hosts.exporting import refuse_other_exporters
from bridges.hosts.saved import PassStore
from bridges.models.model import Args, Kwargs, Model
from bridges.models.passes import Pass
from bridges.models.shim import Shim


class Caller:
    """Calls a model on the variables of one layer.

    Attributes:
        has_callback: Whether any part of the model runs behind a callback.
        variables: None until the model has been built.
        describer: The object whose config describes the model. Keras would track it on the layer.
    """

    variables: HostedVariables | None = None

    def __init__(self, model: Model, backend: Backend, output_shapes: Any) -> None:
        self.model, self.backend, self.output_shapes, self.store = model, backend, output_shapes, PassStore()
        self.shims = [stage for _, stage in model.walk() if isinstance(stage, Shim)]
        self.describer = describer_of(model, output_shapes)
        native = backend.traced.concrete
        self.direct = split(model, lambda shim: shim.arrays is native, has_values=native.mutable)
        self.has_callback = self.direct is None or has_callback(self.direct)
        if self.has_callback and output_shapes is not None:
            self.direct = None  # The declared shapes are those of the whole model.

    def __call__(
        self, args: Args, kwargs: Kwargs, training: bool, precision: str | None, generator: Any
    ) -> tuple[Any, Array | None]:
        """Return the outputs and the penalty, and assign the new state. Arrays with masks are `Masked`."""
        assert self.variables is not None
        self.backend.refresh()
        scope, of = internals.stateless_scope(), self.variables.of
        given = {} if scope is None else {weight: _in_scope(scope, weight, of[weight]) for weight in of}
        values, call_back = dict(given), functools.partial(self._call_back, self.variables, generator)
        # Keras counts the regularisers of its own variables itself.
        settings: dict[str, Any] = {
            "precision": precision,
            "regularized": set(self.variables.own),
            "values": values,
        }
        if self.direct is None:
            y, penalty = call_back(self.model, Pass(training, None).but(**settings), args, kwargs)
        else:
            traced = self.backend.traced
            y, penalty = call_directly(
                self.direct, traced, call_back, args, kwargs, training=training, pins_mode=True, **settings
            )
        for weight, value in values.items():
            if not weight.is_parameter and value is not given.get(weight):
                of[weight].assign(keras.ops.stop_gradient(value))
        return y, penalty

    def _call_back(
        self, variables: HostedVariables, generator: Any, part: Model, run: Pass, args: Args, kwargs: Kwargs
    ) -> tuple[Any, Array | None]:
        backend, values, mask = self.backend, run.values, None
        is_training = run.training or any(shim.training for shim in self.shims)
        weights = {name: w for name, w in part.weights().items() if w in variables.of and not w.is_seed}
        params = {name: w for name, w in weights.items() if w.is_parameter}
        state = {
            name: w for name, w in weights.items() if not w.is_parameter and (is_training or w in values)
        }
        if self.output_shapes is not None:  # A declaration says nothing about masks.
            (args, kwargs), mask = masks.without_masks((args, kwargs))
        step, inputs = backend.make_step(
            *(part, args, kwargs, list(params), list(state), run.training),
            has_masks=self.output_shapes is None,
            regularized=frozenset(run.regularized),
            settings={
                name: getattr(run, name) for name in ("frozen", "padded", "path", "device", "precision")
            },
        )
        is_traced = backend.are_traced(inputs)
        arrays = [
            values[weight] if weight in values else self._own(weight, variables.of[weight], is_traced)
            for weight in (*params.values(), *state.values())
        ]
        if is_traced or backend.are_traced(arrays):
            refuse_other_exporters()
        key = generator.next() if is_training else None
        results = backend.call_step(step, [*inputs, *arrays, key], self.store, self.output_shapes)
        y, penalty, after = step.rebuild(results)
        if is_training:
            values.update(zip(state.values(), after.values()))
        return y if mask is None else masks.with_mask_passed_on(y, mask), penalty

    def _own(self, weight: Weight, variable: Any, is_traced: bool) -> Array | None:
        """Return the array of a weight outside a stateless scope. None leaves it to the guest."""
        if not self.backend.has_variables:
            return _current(variable) if is_traced or not weight.is_parameter else None
        if weight.is_parameter:
            return internals.own_value(variable) if variable.trainable else None
        return keras.ops.copy(_current(variable))


def _current(variable: Any) -> Array:
    return variable.current() if type(variable) is Mirror else internals.own_value(variable)


def _in_scope(scope: Any, weight: Weight, variable: Any) -> Array:
    """Return a variable's value in a scope, past any autocast. State must be no variable, or it is written to."""
    value = scope.get_current_value(variable)
    value = _current(variable) if value is None else value
    return keras.ops.copy(value) if not weight.is_parameter and hasattr(value, "assign") else value
