"""A framework's own optimizer, as the optimizer of one stage."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import compress
from operator import attrgetter
from typing import Protocol, cast

from bridges.arrays.framework import Array
from bridges.arrays.registry import frameworks_of
from bridges.autodiff.weights import Weight
from bridges.errors import ArgumentError, CheckpointError
from bridges.models.shim import Shim
from bridges.training.entries import Entry


class NativeOptimizer:
    """Drives one framework's optimizer.

    Attributes:
        knows_its_parameters: Whether one step serves all the stages that share the optimizer.
    """

    knows_its_parameters = False

    def step(self, weights: Mapping[str, Weight]) -> None:
        """Apply the gradients of the stage's parameters. Some of them may have none."""
        raise NotImplementedError

    def state(self, weights: Mapping[str, Weight]) -> dict[str, Array]:
        raise NotImplementedError

    def plan_load(self, weights: Mapping[str, Weight], state: Mapping[str, Entry]) -> Callable[[], None]:
        """Check what `state` once gave, and return the function that takes it over."""
        raise NotImplementedError


class OptimizersPiece(Protocol):
    """What a framework's `optimizers` module offers.

    It may also name a subclass of `Updater` as `UPDATER`, and have a quick `constraint_reader`.
    """

    def adopt(self, optimizer: object) -> NativeOptimizer | None:
        """Return the driver for `optimizer`, or None if it is none of this framework's."""


def adopt_optimizer(optimizer: object) -> NativeOptimizer:
    for framework in frameworks_of(type(optimizer)):
        if framework.has("optimizers"):
            piece = cast(OptimizersPiece, framework.load("optimizers"))
            if native := piece.adopt(optimizer):
                return native
    raise ArgumentError(
        f"optimizer= takes an optimizer of torch, Keras, optax, Paddle or Thinc, not a {type(optimizer).__name__}"
    )


def parameters_of(shim: Shim) -> dict[str, Weight]:
    return {name: weight for name, weight in shim.own_weights().items() if weight.is_parameter}


def constraint_finder(weights: list[Weight]) -> Callable[[], Iterable[Weight]]:
    """Return a function that picks the weights with a constraint, which a user may set at any time."""
    switched = [weight for weight in weights if hasattr(weight.switch, "constraint")]
    switches, read = [weight.switch for weight in switched], attrgetter("constraint")
    for framework in frameworks_of(type(switches[0])) if switches else ():
        if framework.has("optimizers") and hasattr(
            piece := framework.load("optimizers"), "constraint_reader"
        ):
            read = piece.constraint_reader(switches)
    return lambda: compress(switched, map(read, switches))


def check_shapes(found: Mapping[str, Entry], expected: Mapping[str, Sequence[int]]) -> None:
    for name in sorted(found.keys() | expected.keys()):
        if name not in found or name not in expected or found[name].shape != tuple(expected[name]):
            raise CheckpointError(f"the entry {name!r} does not fit this stage's own optimizer")
