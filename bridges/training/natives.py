"""A framework's own optimizer, as the optimizer of one stage."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, cast

from bridges.arrays.framework import Array
from bridges.arrays.memory import HostArray
from bridges.arrays.registry import frameworks_of
from bridges.autodiff.weights import Weight
from bridges.errors import ArgumentError, CheckpointError


class Stored(Protocol):
    """An array in a checkpoint, which is read only when it is needed."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def read(self) -> Callable[[], HostArray]: ...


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

    def plan_load(self, weights: Mapping[str, Weight], state: Mapping[str, Stored]) -> Callable[[], None]:
        """Check what `state` once gave, and return the function that takes it over."""
        raise NotImplementedError


class OptimizersPiece(Protocol):
    """What a framework's `optimizers` module offers. It may also name a subclass of `Updater` as `UPDATER`."""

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


def check_shapes(found: Mapping[str, Stored], expected: Mapping[str, Sequence[int]]) -> None:
    for name in sorted(found.keys() | expected.keys()):
        if name not in found or name not in expected or found[name].shape != tuple(expected[name]):
            raise CheckpointError(f"the entry {name!r} does not fit this stage's own optimizer")
