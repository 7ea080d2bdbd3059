"""Keras 3's non-public entry points. Each is looked up on use, so only its own feature fails without it."""

import contextlib
import operator
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from bridges.frameworks.nonpublic import find, require

GET_MASK = "keras.src.backend.common.masking:get_keras_mask"
SET_MASK = "keras.src.backend.common.masking:set_keras_mask"
THREAD_STATE = "keras.src.backend.common:global_state"
CALL_CONTEXT = "keras.src.layers.layer:CallContext"
CALL_SPEC = "keras.src.layers.layer:CallSpec"
UNTRACKED = "keras.src.utils.tracking:DotNotTrackScope"
STATELESS_SCOPE = "keras.src.backend.common.stateless_scope:get_stateless_scope"
SAFE_MODE = "keras.src.saving.serialization_lib:in_safe_mode"
OUTPUT_SPEC = "keras.src.backend:compute_output_spec"

# What `compile` and `fit` leave on a model, with the values that it had before.
UNCOMPILED = {"compiled": False} | dict.fromkeys(
    """
    train_function test_function predict_function optimizer loss history
    _compile_loss _compile_metrics _compile_config
    _trainable_variable_shardings _non_trainable_variable_shardings
    _optimizer_variable_shardings _metrics_variable_shardings
    """.split()  # noqa: SIM905
)


def get_mask(x: Any) -> Any:
    """Return the mask of `x`. Keras keeps it in a table if `x` takes no attributes."""
    read = find(GET_MASK)
    return read(x) if read else getattr(x, "_keras_mask", None)


def set_mask(x: Any, mask: Any) -> None:
    require(SET_MASK, "passing a mask to a Keras model")(x, mask)


@contextlib.contextmanager
def outer_call(training: bool | None) -> Iterator[None]:
    """Make the layers that this thread calls behave as if an outer layer had been given `training`.

    Keras 3.8 drops that keyword if `call` does not name it. An outermost layer would also clear the
    losses that another thread's call has left on the model. Later releases work without this.
    """
    state, make_context = find(THREAD_STATE), find(CALL_CONTEXT)
    if state is None or make_context is None:
        yield
        return
    context, previous = make_context(entry_layer=None), state.get_global_attribute("current_call_ctx")
    context.training = training
    try:
        state.set_global_attribute("current_call_ctx", context)
        yield
    finally:
        state.set_global_attribute("current_call_ctx", previous)


def build_as_for_a_call(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Take the first step of a call, which creates weights and computes nothing, if that is possible."""
    make_spec = find(CALL_SPEC)
    if make_spec and {"_call_signature", "_assert_input_compatibility", "_maybe_build"} <= set(dir(layer)):
        context = [layer._call_context_args] if hasattr(layer, "_call_context_args") else []
        spec = make_spec(layer._call_signature, *context, args, dict(kwargs))
        layer._assert_input_compatibility(spec.first_arg)
        layer._maybe_build(spec)


def global_generator() -> Any:
    """Return the seed generator that this thread's unseeded random operations use, if there is one yet."""
    state = find(THREAD_STATE)
    return state and state.get_global_attribute("global_seed_generator")


def forget_losses(layers: Iterable[Any], losses: Collection[Any]) -> None:
    """Drop the ids by which layers know the losses that they gave to a stateless scope."""
    for layer in layers if losses else ():
        getattr(layer, "_loss_ids", set()).difference_update(map(id, losses))


def clear_losses(layer: Any) -> None:
    """Drop what a plain call gave to `add_loss`. The layer's next plain call would do so too."""
    getattr(layer, "_clear_losses", lambda: None)()


def own_value(variable: Any) -> Any:
    """Return a variable's backend value, whatever scope is open, or None if it has none yet."""
    return getattr(variable, "_value", None)


def field_reader(variables: Collection[Any], name: str) -> Callable[[Any], Any]:
    """Return a reader of the property `name` that needs no Python call, if these variables allow one."""
    return operator.attrgetter(f"_{name}" if all(hasattr(v, f"_{name}") for v in variables) else name)


def own_parameters(layer: Any) -> list[Any]:
    """Return the variables that were made trainable. `trainable` cannot tell frozen ones from statistics."""
    return list(getattr(layer, "_trainable_variables", ()))


def torch_children(layer: Any) -> dict[str, Any]:
    """Return the attributes that torch keeps in a table of its own, on that backend."""
    return dict(vars(layer).get("_modules", {}))


def own_metrics(layer: Any) -> list[Any]:
    return list(layer._metrics)


def untracked() -> contextlib.AbstractContextManager[object]:
    """Return a scope in which filling a layer's containers registers nothing with the layer."""
    scope: contextlib.AbstractContextManager[object] = require(UNTRACKED, "copying a Keras model")()
    return scope


def recount_tracked(layer: Any) -> None:
    """Make a copied layer's tracker know the copies that it holds, in place of the originals."""
    tracker = layer._tracker
    tracker.stored_ids = {kind: set(map(id, store)) for kind, (_, store) in tracker.config.items()}


def inner_layers(layer: Any, recursive: bool) -> list[Any]:
    """Return the layers inside a layer of `keras` or `tf_keras`. Only a model lists them in public."""
    return list(layer._flatten_layers(include_self=False, recursive=recursive))


def stepped_variables(optimizer: Any) -> list[Any]:
    """Return the model's variables for which an optimizer was built."""
    return list(optimizer._trainable_variables)


def unfreeze_alone(layer: Any) -> None:
    """Set a layer's own flag. The public setter would also unfreeze everything inside it."""
    layer._trainable = True


def stateless_scope() -> Any:
    """Return the `StatelessScope` that this thread is in, or None."""
    return require(STATELESS_SCOPE, "as_keras")()


def set_own_value(variable: Any, value: Any) -> None:
    """Replace a variable's backend value, whatever scope is open."""
    variable._value = value


def list_torch_parameters_again(layers: Iterable[Any]) -> None:
    for layer in layers:
        layer._track_variables()


def watch_removal(cls: type, on_removal: Callable[[Any], None]) -> None:
    """Call `on_removal` before a variable of this class loses its value, as it does while JAX's `fit` runs."""

    def set_value(variable: Any, value: Any) -> None:
        if value is None and vars(variable).get("_held") is not None:
            on_removal(variable)
        variable._held = value

    cls._value = property(operator.attrgetter("_held"), set_value)  # type: ignore[attr-defined]


def take_arguments_as_written(layer: Any) -> None:
    """Stop Keras from converting or refusing the arguments of the layer's calls."""
    layer._allow_non_tensor_positional_args, layer._convert_input_args = True, False


def list_torch_parameters(layer: Any) -> None:
    """Make a layer on the torch backend show torch the variables that it has now."""
    getattr(layer, "_track_variables", lambda: None)()


def allows_unsafe_loading() -> bool:
    """Tell whether the user has turned `safe_mode` off."""
    return require(SAFE_MODE, "loading a hosted model from a Keras file")() is False


def traced_output_spec(function: Callable[..., Any], args: list[Any]) -> Any:
    """Return the symbolic outputs of a function, which the backend traces on symbolic arguments."""
    trace = require(OUTPUT_SPEC, "as_keras in a functional model")
    return trace(function, *args)
