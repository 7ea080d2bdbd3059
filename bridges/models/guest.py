"""What a shim needs to know about one library's models.

A shim drives one autograd engine. A guest describes one kind of model, so Keras runs on three
engines with one guest, and JAX's engine runs four kinds of model.
"""

import copy
import functools
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from bridges.arrays import trees
from bridges.arrays.framework import Array
from bridges.autodiff.weights import Weight

_NO_WEIGHTS: Mapping[str, Weight] = {}


class LayerModes(NamedTuple):
    """The mode that a host has set for one stage.

    Attributes:
        overrides: The layers whose mode differs from their parent's, by their paths, each before its children.
    """

    training: bool
    overrides: tuple[tuple[str, bool], ...] = ()


def mode_at(path: str, overrides: Sequence[tuple[str, bool]]) -> bool | None:
    """Return the mode that the nearest override gives the layer at `path`, if there is one."""
    found = (flag for above, flag in reversed(overrides) if not above or f"{path}.".startswith(f"{above}."))
    return next(found, None)


class Mode(NamedTuple):
    """How one call runs. Traces are cached by it.

    Attributes:
        penalized: Whether the caller wants the penalty.
        regularizers: The regularisers that this call must count, since no earlier stage has.
        padded: Whether masks mark padding that `with_padded` has added.
    """

    training: bool
    precision: str | None = None
    penalized: bool = False
    regularizers: tuple[Hashable, ...] = ()
    padded: bool = False
    overrides: tuple[tuple[str, bool], ...] = ()  # See `LayerModes`.


class Inputs(NamedTuple):
    """A guest's arguments. `masks` has an entry for each leaf of `(args, kwargs)`, or is empty."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    masks: tuple[Array | None, ...] = ()


class Outputs(NamedTuple):
    """A guest's results. `masks` has an entry for each leaf of `y`, and is None if the guest knows no masks."""

    y: Any
    penalty: Array | None = None
    masks: tuple[Array | None, ...] | None = None

    def flatten(self) -> tuple[list[Any], trees.Structure]:
        """Do what `trees.flatten` does, and several times as fast for one array."""
        if self.masks is None and self.penalty is None and type(self.y) in trees.leaf_types:
            return [self.y, None, None], _ONE_OUTPUT
        return trees.flatten(self)


_ONE_OUTPUT = trees.flatten(Outputs(None))[1]


def owner_of(model: Any) -> Any:
    """Return the object that has a model's weights: a method counts as the model that it belongs to."""
    return getattr(model, "__self__", model)


class Guest:
    """A plain function. Subclasses add weights, modes and penalties.

    Attributes:
        owner: The object that has the weights. It differs from `model` if that is a method.
        time_major: Whether it takes sequences as (time, batch, ...).
        is_immutable: Whether the weights live in the guest, so that the user's object never changes.
        casts_itself: Whether the guest brings about mixed precision itself, in place of the shim.
        builds_by_calling: Whether only a real call creates its weights, so that the user's first call should.
        was_built: Whether it has been built here, so that what it still lacks needs no further building.
        may_gain_weights: Whether a call may create parameters, even after `build`.
        wants_text_as_array: Whether it cannot take a list of strings as a positional argument.
        may_draw: False only if the guest is certain not to draw from any global generator.
    """

    time_major = runs_eagerly = is_immutable = casts_itself = may_gain_weights = wants_text_as_array = False
    builds_by_calling = was_built = False
    has_mixed_precision = may_draw = True

    def __init__(self, model: Any) -> None:
        self.model, self.owner = model, owner_of(model)

    @property
    def name(self) -> str:
        return str(getattr(self.model, "__name__", type(self.model).__name__))

    def current_model(self) -> Any:
        """Return the model with its present weights."""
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

    def is_in_training(self) -> bool:
        """Tell which mode the user's model is in. One that keeps no mode counts as training."""
        return True

    def layer_names(self) -> Mapping[str, str | None] | None:
        """Return the layers by their paths, each with its own name if it has one.

        None says that the guest cannot follow `Mode.overrides`.
        """
        return None

    def set_trainable(self, weight: Weight, trainable: bool) -> None:
        """Freeze or unfreeze a parameter in the model itself, if its framework has a way to."""

    def take_parameters(self, copies: Mapping[str, Array]) -> None:
        """Hold these torch parameters in place of equal ones, if the model has made torch parameters itself.

        They were unpickled or copied beside the model, and a copied optimizer may refer to them.
        """

    def regularizers(self) -> Sequence[Hashable]:
        return ()

    def writes_inputs(self) -> bool:
        """Return False only if the guest is certain never to write to an input."""
        return True

    def takes_masks(self, mode: Mode) -> bool:
        return False

    def ignores_padding(self) -> bool:
        """Whether a mask on its input is enough for padding to change no result."""
        return False

    def padding_arguments(self) -> Sequence[str]:
        """Return the arguments through which the guest may be told about padding."""
        return self.arguments

    def entry_point(self) -> Callable[..., Any]:
        """Return the function whose signature names the arguments."""
        return self.model  # type: ignore[no-any-return]

    @functools.cached_property
    def arguments(self) -> tuple[str, ...]:
        try:
            return tuple(inspect.signature(self.entry_point()).parameters)
        except (TypeError, ValueError):  # The function is written in C.
            return ()

    def with_defaults(self, inputs: Inputs, **offered: Any) -> dict[str, Any]:
        """Return the caller's keywords, and those of `offered` that the model names and the caller left out."""
        free = self.arguments[len(inputs.args) :]
        return {name: value for name, value in offered.items() if name in free} | inputs.kwargs

    def clone(self, memo: dict[int, Any]) -> Self:
        return type(self)(copy.deepcopy(self.model, memo))
