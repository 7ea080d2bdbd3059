"""`wrap`: finds the shim for a model."""

from typing import Any

from bridges.arrays.registry import arrays_of, framework_named, frameworks_of
from bridges.errors import ArgumentError, NotAModelError
from bridges.models.guest import owner_of
from bridges.models.model import Model
from bridges.models.shim import Shim


def wrap(model: Any, *, framework: str | None = None, **options: Any) -> Model:
    """Put a framework's model, or a plain function, behind the `Model` contract.

    The model is not copied: it sees the trained weights, and changes to it are seen here.

    Args:
        framework: The framework that a plain function is written in.
        params: For JAX: the tree that a function takes first, or a Linen module's variables.
        state: For JAX: a tree that goes in as `state=`, and comes back as the second output.
        training: False pins eval mode, with gradients. True pins training mode.
        no_grad: The names or positions of arguments, or keys inside them, that get no gradient.
        copy: False is a promise not to write to inputs, outputs or gradients, and saves their copies.
        compile: For TensorFlow and JAX. By default a call is compiled wherever that changes only its speed.
            True traces it as `tf.function` or `jax.jit` would, whatever it reads or writes. False never does.
        mixed_precision: "bfloat16", or "float16" with loss scaling. Outputs are then float32.
        optimizer: An optimizer of the model's own framework, which then steps this stage.
        name: The stage's name in summaries, profiles and errors.
    """
    if isinstance(model, Model):
        if options or framework:
            raise ArgumentError("this model is already wrapped. Give the options to its own wrap call")
        return model
    if isinstance(model, type):
        raise NotAModelError(f"{model.__name__} is a class. Wrap an instance of it: {model.__name__}(...)")
    owner = owner_of(model)
    found = [] if arrays_of(model) else list(frameworks_of(type(owner)))
    for candidate in found:
        if candidate.has("shim") and candidate.load("shim").is_model(owner):
            return candidate.load("shim").wrap(model, **options)  # type: ignore[no-any-return]
    if not callable(model):
        raise NotAModelError(
            f"a {type(model).__name__} is not a model. Pass a torch, Keras, TensorFlow, Flax, Equinox, "
            "Paddle or Thinc model, or a function with framework="
        )
    if framework is None and isinstance(getattr(model, "guest", None), Model):
        raise NotAModelError(
            "a hosted function holds no weights of its own. Write yours back with fn.assign, and pass fn.guest"
        )
    if framework is None:
        raise NotAModelError(
            f"cannot tell which framework {getattr(model, '__name__', type(model).__name__)} is written in. "
            'Say so with bridges.wrap(fn, framework="torch"), or use bridges.custom for a NumPy function'
        )
    named = framework_named(framework)
    if not named.has("shim"):
        raise ArgumentError(
            f"{framework} has no gradients of its own. Use bridges.custom for such a function"
        )
    return named.load("shim").wrap(model, **options)  # type: ignore[no-any-return]


def wrap_to_update(model: Any) -> Model:
    """For whatever writes to a model that it does not return."""
    wrapped = wrap(model)
    if wrapped is not model and isinstance(wrapped, Shim) and wrapped.guest.is_immutable:
        raise ArgumentError(
            f"{wrapped.name} is immutable, so its weights live in its wrapper. Pass what bridges.wrap returned"
        )
    return wrapped
