"""What a shim hands to its framework, and what it gets back."""

from typing import Any, NamedTuple

from bridges.arrays import trees
from bridges.autodiff.tape import Pullback
from bridges.autodiff.weights import Weight
from bridges.models.guest import Mode


class Call(NamedTuple):
    """One call of the guest. `structure.unflatten(leaves)` is its `Inputs`.

    The sources of its pullback are the leaves at `tracked`, and then `weights`.
    """

    leaves: list[Any]
    structure: trees.Structure
    tracked: list[int]
    weights: list[Weight]
    parameters: list[Weight]  # frozen ones too
    mode: Mode
    device: str
    writes: bool  # whether the guest may write to its inputs
    replayable: bool
    keyed: bool
    values: dict[Weight, Any] = {}  # noqa: RUF012
    batch: int | None = None
    mapped: frozenset[Weight] = frozenset()
    is_trial: bool = False


class Result(NamedTuple):
    """The flattened `Outputs`. The pullback takes one gradient for each leaf."""

    leaves: list[Any]
    structure: trees.Structure
    pullback: Pullback | None = None
    fresh: bool = False  # whether it is certain that nothing else holds the memory of any leaf
