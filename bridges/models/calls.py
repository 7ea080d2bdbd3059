"""What a shim hands to its framework, and what it gets back."""

from collections.abc import Callable
from typing import Any, NamedTuple

from bridges.arrays import trees
from bridges.arrays.framework import Array
from bridges.autodiff.tape import Pullback
from bridges.autodiff.values import Value, as_value
from bridges.autodiff.weights import Weight
from bridges.models.guest import Mode


class Call(NamedTuple):
    """One call of the guest. `structure.unflatten(leaves)` is its `Inputs`.

    The sources of its pullback are the leaves at `tracked`, and then `weights`.

    Attributes:
        parameters: All of the guest's parameters, frozen ones too.
        writes: Whether the guest may write to its inputs.
        replayable: Whether the pullback must store nothing, and may be differentiated again.
        keyed: Whether the caller relies on the call being repeatable.
        values: The arrays to run on in place of some weights' own. They may be the caller's memory, so
            nothing may write to them. The shim replaces the entries of state by the new state.
        batch: The size of an extra leading axis of all input arrays, which all outputs must have too.
        mapped: The weights whose `values` have that axis.
        is_trial: Whether only the shapes of the outputs matter, and the model must stay as it is.
        is_direct: Whether the arrays belong to a host of this framework, whose own autograd follows the call.
        is_pinned: Whether the mode was pinned, by `frozen` or by the option `training`.
        is_borrowed: Whether the inputs may be on memory that the caller goes on writing to.
        builds: Whether this is the first call of a guest that creates its weights by running.
        add_new_weights: If the guest may create parameters, this adds those to `weights` and `parameters` once
            it has run, and says whether there were any.
        needs_values: Whether even a trial must compute its outputs.
    """

    leaves: list[Any]
    structure: trees.Structure
    tracked: list[int]
    weights: list[Weight]
    parameters: list[Weight]
    mode: Mode
    device: str
    writes: bool
    replayable: bool
    keyed: bool
    values: dict[Weight, Array] = {}  # noqa: RUF012 (An empty one is never written to.)
    batch: int | None = None
    mapped: frozenset[Weight] = frozenset()
    is_trial: bool = False
    is_direct: bool = False
    is_pinned: bool = False
    is_borrowed: bool = False
    builds: bool = False
    add_new_weights: Callable[[], bool] | None = None
    needs_values: bool = False

    def with_own_inputs(self) -> "Call":
        """Return the call for a guest that may keep an input, and whose framework takes it never to change."""
        if not self.is_borrowed:
            return self
        why = "the stage may keep it, and the caller may refill it"
        pairs = zip(self.leaves, map(as_value, self.leaves))
        leaves = [v.to(v.arrays, v.device, why=why) if type(v) is Value else leaf for leaf, v in pairs]
        return self._replace(leaves=leaves, is_borrowed=False)


class Result(NamedTuple):
    """The flattened `Outputs`. The pullback takes one gradient for each leaf.

    Attributes:
        fresh: Whether it is certain that nothing else holds the memory of any leaf.
    """

    leaves: list[Any]
    structure: trees.Structure
    pullback: Pullback | None = None
    fresh: bool = False


class CannotBatch(Exception):
    """A stage cannot take a whole batch in one call, so its plan loops over the examples."""
