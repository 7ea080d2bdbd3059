"""What a shim hands to its framework, and what it gets back."""

from typing import Any, NamedTuple

from bridges.arrays import trees
from bridges.models.guest import Mode
from bridges.models.tape import Pullback
from bridges.models.weights import Weight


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


class Result(NamedTuple):
    """The flattened `Outputs`. The pullback takes one gradient for each leaf."""

    leaves: list[Any]
    structure: trees.Structure
    pullback: Pullback | None = None
    fresh: bool = False  # whether it is certain that nothing else holds the memory of any leaf
