"""Keras 3's layers and models, on any backend."""

import copy
import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from types import ModuleType
from typing import Any, Self

import keras

from bridges.arrays import trees
from bridges.arrays.framework import Array, Arrays
from bridges.autodiff.weights import Weight
from bridges.errors import NotAModelError
from bridges.frameworks.keras import internals, weights
from bridges.frameworks.keras.layers import LayerGuest
from bridges.frameworks.keras.modes import layer_modes
from bridges.frameworks.keras.scopes import CallScope, mixed_precision
from bridges.interrupts import temporarily
from bridges.models.guest import Guest, Inputs, Mode, Outputs, owner_of
from bridges.training.keepers import hosted_model


class KerasGuest(LayerGuest):
    """Every call runs in a scope of its own thread, which holds its losses and any other weight values."""

    library = keras
    casts_itself = True
    weight_settings = ("_regularizer",)
    set_mask, get_mask = staticmethod(internals.set_mask), staticmethod(internals.get_mask)

    def is_part(self, node: Any) -> bool:
        return weights.is_part(node)

    def named_parts(self, node: Any) -> Mapping[str, Any]:
        held = internals.torch_children(node).items()
        return {
            **super().named_parts(node),
            **{n.lstrip("_"): part for n, part in held if self.is_layer(part)},
        }

    def find_weights(self) -> dict[str, Weight]:
        self.layers = self.parts(self.is_layer)
        found = weights.find_weights(self.settings.found)
        handles = {id(weight.switch): weight for weight in found.values()}
        self._variables = [v for v in self.owner.weights if id(v) in handles]
        self._handles = [handles[id(v)] for v in self._variables]
        self._regularizer_of = internals.field_reader(self._variables, "regularizer")
        self._is_trainable = internals.field_reader(self._variables, "trainable")
        self.takes_values = not _passes_the_scope_by(self.layers, self.settings.found.values())
        self.may_gain_weights = not all(layer.built for layer in self.layers)
        return found

    def global_settings(self) -> Hashable:
        return weights.global_settings()

    def regularizers(self) -> Sequence[Hashable]:
        regularizers = list(map(self._regularizer_of, self._variables))
        if not any(regularizers) or not self.owner.trainable:
            return ()
        flags = zip(regularizers, map(self._is_trainable, self._variables))
        return list(itertools.compress(self._handles, map(all, flags)))

    def build(self, inputs: Inputs) -> None:
        """Create the weights. This is no call of the user's, so it must not advance any state."""
        with ExitStack() as stack:
            self._choose_device(stack, inputs)
            if self.model is self.owner:
                internals.build_as_for_a_call(self.owner, inputs.args, inputs.kwargs)
                self.weights()
            if self.may_gain_weights or self.model is not self.owner:
                # Some layers wait for a real call. A stateless scope would forbid some of their variables.
                for variable in self.owner.non_trainable_variables:
                    stack.callback(variable.assign, keras.ops.copy(variable))
                stack.callback(internals.clear_losses, self.owner)  # They would keep this graph alive.
                unbuilt = [layer for layer in self.layers if not layer.built]
                self.run_layers(inputs, Mode(False))
                for layer in unbuilt:
                    if isinstance(layer, keras.layers.RNN) and layer.stateful:
                        layer.reset_state()
        self.was_built = True

    def __call__(self, inputs: Inputs, mode: Mode) -> Outputs:
        return self.call_with({}, inputs, mode)[0]

    def call_with(
        self, values: Mapping[Weight, Array], inputs: Inputs, mode: Mode
    ) -> tuple[Outputs, list[Array]]:
        """Run on `values`, and return what they are afterwards. Other variables are updated in place."""
        scope = self.scope(values)
        with temporarily(lambda: self._enter(scope, inputs, mode)):
            outputs = self.run_layers(inputs, mode)
            if mode.penalized and (terms := self._penalty_terms(scope, mode.regularizers)):
                dtype = keras.backend.result_type(self.owner.variable_dtype, "float32")
                outputs = outputs._replace(
                    penalty=sum(keras.ops.sum(keras.ops.cast(t, dtype)) for t in terms)
                )
        return outputs, list(scope.values.values())

    def _enter(self, scope: CallScope, inputs: Inputs, mode: Mode) -> Callable[[], object]:
        """Set this thread up for a call, and return the function that undoes it."""
        with ExitStack() as stack:
            stack.callback(internals.forget_losses, self.layers, scope.losses)
            self._choose_device(stack, inputs)
            if mode.precision:
                stack.enter_context(mixed_precision(self.layers, mode.precision))
            stack.enter_context(internals.outer_call(inputs.kwargs.get("training", mode.training)))
            if mode.overrides:
                stack.enter_context(layer_modes(self._overridden(mode)))
            stack.enter_context(scope)
            return stack.pop_all().close

    def _overridden(self, mode: Mode) -> list[tuple[Any, bool]]:
        """Return the layers that get a mode. One that is set on a list of layers goes to those in the list."""
        layers, overrides = self._layers_by_path(), dict(mode.overrides)
        pairs = []
        for path, layer in layers.items():
            above = path
            while above and above not in overrides and (above := above.rpartition(".")[0]) not in layers:
                pass
            if above in overrides and (above == path or above not in layers):
                pairs.append((layer, overrides[above]))
        return pairs

    def _layers_by_path(self) -> dict[str, Any]:
        layers = {path: part for path, part in self.settings.found.items() if self.is_layer(part)}
        # A Sequential model runs its layers through a Functional one of its own.
        inner = {f"{path}.functional".lstrip(".") for path, part in layers.items() if self.graph_layers(part)}
        return {
            path: layer
            for path, layer in layers.items()
            if path not in inner and not isinstance(layer, keras.layers.InputLayer)
        }

    def layer_names(self) -> Mapping[str, str | None] | None:
        self.weights()
        return {path: layer.name for path, layer in self._layers_by_path().items() if path}

    def set_trainable(self, weight: Weight, trainable: bool) -> None:
        weight.switch.trainable = trainable
        for layer in self.layers if trainable else ():  # A frozen layer hides its variables from `fit`.
            if not layer.trainable and any(variable is weight.switch for variable in layer.weights):
                internals.unfreeze_alone(layer)

    def take_parameters(self, copies: Mapping[str, Array]) -> None:
        if keras.backend.backend() == "torch":
            for name, weight in self.weights().items():
                if name in copies and type(copies[name]) is type(weight.holder):
                    internals.set_own_value(weight.switch, copies[name])
            internals.list_torch_parameters_again(self.layers)
            self.forget_weights()

    def scope(self, values: Mapping[Weight, Array]) -> CallScope:
        """Return a scope in which this thread's reads of these weights give `values`."""
        return CallScope({id(weight.switch): value for weight, value in values.items()})

    def _choose_device(self, stack: ExitStack, inputs: Inputs) -> None:
        """On torch, Keras would move every input to its default device."""
        if keras.backend.backend() == "torch":
            held = (weight.holder for weight in self.known_weights.values() if not weight.is_seed)
            for tensor in itertools.chain(held, filter(keras.ops.is_tensor, trees.flatten(inputs)[0])):
                stack.enter_context(keras.device(str(tensor.device)))
                return

    def _penalty_terms(self, scope: CallScope, counted: Sequence[Hashable]) -> list[Array]:
        """Return what the call gave to `add_loss`, and the values of the regularisers in `counted`."""
        wanted = set(counted)
        if type(self.owner).losses is not keras.Layer.losses:  # The model chooses its losses itself.
            losses, regularizers = list(self.owner.losses), self.regularizers()
            split = max(len(losses) - len(regularizers), 0)  # The regularisers come last.
            return losses[:split] + [loss for key, loss in zip(regularizers, losses[split:]) if key in wanted]
        pairs = zip(self._handles, self._variables)
        return [*scope.losses, *(v.regularizer(v) for weight, v in pairs if weight in wanted)]

    def clone(self, memo: dict[int, Any]) -> Self:
        """Copy the attributes, without what `compile` added. Keras's own way fails for most subclasses."""
        self.weights()
        layers = [layer for layer in self.layers if id(layer) not in memo]
        memo |= {id(node): node for node in self.settings.found.values() if isinstance(node, ModuleType)}
        hosts = [layer for layer in layers if hosted_model(layer)]
        # A host's copy of its model makes copies of the layers in there.
        hosted = {id(inner) for host in hosts for inner in internals.inner_layers(host, recursive=True)}
        layers = [layer for layer in layers if id(layer) not in hosted and not hosted_model(layer)]
        for layer in layers:
            memo[id(layer)] = layer.__new__(type(layer))
            memo |= {id(metric): metric for metric in internals.own_metrics(layer)}
        for host in (host for host in hosts if id(host) not in hosted):
            memo[id(host)] = host.around_a_copy(memo)
        for layer in layers:
            twin = memo[id(layer)]
            own_methods = {name for name, value in vars(twin).items() if callable(value)}
            with internals.untracked():  # The copied lists hold everything already.
                for name, value in vars(layer).items():
                    if name in internals.UNCOMPILED:
                        vars(twin)[name] = internals.UNCOMPILED[name]
                    elif name not in own_methods:
                        vars(twin)[name] = copy.deepcopy(value, memo)
            internals.recount_tracked(twin)
        return type(self)(copy.deepcopy(self.model, memo))


def guest_for(model: Any, arrays: Arrays) -> Guest | None:
    if not isinstance(owner_of(model), keras.Layer):
        return None
    if arrays.name != keras.backend.backend():
        raise NotAModelError(
            f"Keras runs on {keras.backend.backend()} here, not on {arrays.name}. Use bridges.wrap"
        )
    return KerasGuest(model)


def _passes_the_scope_by(layers: Sequence[Any], parts: Iterable[Any]) -> bool:
    """Whether a torch module or a TensorFlow graph in the model reads the backend's variables directly."""
    if any(isinstance(layer, keras.layers.TorchModuleWrapper | keras.layers.TFSMLayer) for layer in layers):
        return True
    classes = {base for layer in layers for base in type(layer).__mro__}
    members = itertools.chain(parts, *(vars(base).values() for base in classes))
    return any(hasattr(kind, "function_type") for kind in set(map(type, members)))
