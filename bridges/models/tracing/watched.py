"""A guest whose weights are found, and whose changes are noticed, by walking its attributes."""

from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any

from bridges.arrays.framework import Array
from bridges.autodiff.weights import Weight, bound
from bridges.models.guest import Guest, Inputs, Mode, Outputs
from bridges.models.tracing.settings import Settings


class WatchedGuest(Guest):
    """Weights are named by their attribute path, which does not depend on any auto-numbering.

    Attributes:
        ignored: The attributes in which the library keeps its own books.
        weight_settings: The attributes of a weight's holder that a trace depends on.
        has_weights_as_attributes: Whether each call has to look for new weights among the attributes.
        runs_on_a_replica: Whether a closure that refers to the model sees other weights than the call does.
        may_gain_weights: Whether it has parts that a later call may still build.
    """

    ignored: Collection[str] = ()
    weight_settings: Collection[str] = ()
    has_weights_as_attributes = True
    runs_on_a_replica = may_gain_weights = False

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.settings = Settings(model, self.is_part, self.ignored, self.named_parts)
        self._revision = -1
        self.known_weights: dict[str, Weight] = {}

    def is_part(self, node: Any) -> bool:
        """Whether `node` is one of the library's objects that hold weights or settings."""
        return False

    def named_parts(self, node: Any) -> Mapping[str, Any]:
        """Better names for some of the things inside `node`."""
        return {}

    def weight_for(self, node: Any) -> Weight | None:
        return None

    def find_weights(self) -> dict[str, Weight]:
        found = ((path, self.weight_for(node)) for path, node in self.settings.found.items())
        return {path: weight for path, weight in found if weight is not None}

    def weights(self) -> Mapping[str, Weight]:
        if self.has_weights_as_attributes:
            self.settings.refresh()
        revision = self.settings.revision
        if self._revision != revision:
            names: dict[Weight, str] = {}
            for name, weight in self.find_weights().items():
                names.setdefault(weight, name)
            weights = {name: weight for weight, name in names.items()}
            if list(weights.items()) != list(self.known_weights.items()):  # Plans are cached on this dict.
                self.known_weights = weights
            self._revision = revision
        return self.known_weights

    def forget_weights(self) -> None:
        """Make the next call of `weights` look for them again."""
        self._revision = -1

    def global_settings(self) -> Hashable:
        """Return the settings of the whole library that a trace takes for granted."""
        return None

    def roots(self) -> list[object]:
        """Return the objects from which a call can reach all of the model's settings."""
        return [self.model]

    def call_with(
        self, values: Mapping[Weight, Array], inputs: Inputs, mode: Mode
    ) -> tuple[Outputs, list[Array]]:
        """A call with no effect: the weights have `values`, and what they have afterwards is returned."""
        with bound(values):
            return self(inputs, mode), [weight.read() for weight in values]

    def call_and_keep(
        self, values: Mapping[Weight, Array], inputs: Inputs, mode: Mode, is_traced: bool
    ) -> tuple[Outputs, list[Array]]:
        """Do the same as `call_with`, and keep what the model writes to itself even if it runs on a replica."""
        return self.call_with(values, inputs, mode)

    def parts(self, is_wanted: Callable[[Any], bool]) -> list[Any]:
        return [node for node in self.settings.found.values() if is_wanted(node)]
