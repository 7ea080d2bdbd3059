"""What a shim needs to know about one library's models.

A shim drives one autograd engine. A guest describes one kind of model, so Keras runs on three
engines with one guest, and JAX's engine runs four kinds of model.
"""

import copy
import functools
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from bridges.arrays.framework import Array
from bridges.autodiff.weights import Weight

_NO_WEIGHTS: Mapping[str, Weight] = {}


class Mode(NamedTuple):
    """How to run. It is part of what a trace is cached by."""

    training: bool
    precision: str | None = None
    penalized: bool = False
    regularizers: tuple[Hashable, ...] = ()  # those that this call has to count
    padded: bool = False


class Inputs(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    masks: tuple[Array | None, ...] = ()  # one for each leaf of (args, kwargs), or none at all


class Outputs(NamedTuple):
    y: Any
    penalty: Array | None = None
    masks: tuple[Array | None, ...] | None = None  # one for each leaf of y; None if it knows no masks


def owner_of(model: Any) -> Any:
    """Return the object that has a model's weights: a method counts as the model that it belongs to."""
    return getattr(model, "__self__", model)


class Guest:
    """A plain function. Subclasses add weights, modes and penalties."""

    time_major = False
    runs_eagerly = False
    is_immutable = False  # the weights are then the guest's own, and the user's object never changes
    has_mixed_precision = True
    may_gain_weights = False  # Whether a call may create parameters, even after `build`.
    may_draw = True  # False only if it is certain not to draw from any global generator.
    casts_itself = False  # for mixed precision, in place of the engine

    def __init__(self, model: Any) -> None:
        self.model, self.owner = model, owner_of(model)

    @property
    def name(self) -> str:
        return str(getattr(self.model, "__name__", type(self.model).__name__))

    def current_model(self) -> Any:
        """The model with its present weights."""
        return self.model

    def weights(self) -> Mapping[str, Weight]:
        """Return the current weights by name, in the same dict while they stay the same. Every call asks."""
        return _NO_WEIGHTS

    def is_built(self) -> bool:
        return True

    def will_have_narrow_weights(self) -> bool:
        """Whether building will give it parameters, none of them float64."""
        return not self.is_built()

    def build(self, inputs: Inputs) -> None:
        """Create the weights that depend on the inputs."""

    def __call__(self, inputs: Inputs, mode: Mode) -> Outputs:
        return Outputs(self.model(*inputs.args, **inputs.kwargs))

    def regularizers(self) -> Sequence[Hashable]:
        return ()

    def writes_inputs(self) -> bool:
        """False only if it is certain never to write to an input."""
        return True

    def takes_masks(self, mode: Mode) -> bool:
        return False

    def ignores_padding(self) -> bool:
        """Whether a mask on its input is enough for padding to change no result."""
        return False

    def padding_arguments(self) -> Sequence[str]:
        """The arguments through which it may be told about padding."""
        return self.arguments

    def entry_point(self) -> Callable[..., Any]:
        """The function whose signature names the arguments."""
        return self.model  # type: ignore[no-any-return]

    @functools.cached_property
    def arguments(self) -> tuple[str, ...]:
        try:
            return tuple(inspect.signature(self.entry_point()).parameters)
        except (TypeError, ValueError):  # written in C
            return ()

    def with_defaults(self, inputs: Inputs, **offered: Any) -> dict[str, Any]:
        """The keywords, and those of `offered` that the model names and the caller left out."""
        free = self.arguments[len(inputs.args) :]
        return {name: value for name, value in offered.items() if name in free} | inputs.kwargs

    def clone(self, memo: dict[int, Any]) -> Self:
        return type(self)(copy.deepcopy(self.model, memo))
