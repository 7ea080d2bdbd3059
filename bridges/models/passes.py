"""One pass through a model, from the caller's arrays to the caller's outputs."""

from collections.abc import Mapping, Sequence
from typing import Any

from bridges.arrays import trees
from bridges.arrays.dtypes import is_differentiable
from bridges.arrays.framework import Array
from bridges.arrays.registry import arrays_of
from bridges.autodiff import ops
from bridges.autodiff.derivatives import Derivative, Vjp
from bridges.autodiff.values import Place, Slot, Value, as_value, slot_of
from bridges.autodiff.weights import Weight
from bridges.errors import BridgesError
from bridges.models.run import Run


class Pass:
    """`Model.perform` makes one.

    Attributes:
        home: The framework and device of the first array argument.
        sources: The slot of each input leaf.
        outputs: The output leaves, with arrays as `Value`s.
        params: What the pass ran on, where that was not the model's own parameters.
    """

    home: Place | None = None
    params: Mapping[Weight, Array] = {}

    def __init__(self, inputs: Any, track: bool | Sequence[bool]) -> None:
        leaves, self.input_structure = trees.flatten(inputs)
        self.sources: list[Slot | Weight | None] = [None] * len(leaves)
        for index, leaf in enumerate(leaves):
            value = leaves[index] = as_value(leaf)
            if type(value) is Value:
                self.home = self.home or Place(value.arrays, value.device)
                if track is True or (track and track[index]):
                    value.track()
                    self.sources[index] = value.slot
                if (mask := getattr(leaf, "_keras_mask", None)) is not None:
                    value.mask = as_value(mask)
            elif self.home is None and (arrays := arrays_of(leaf)) and not arrays.is_holder:
                self.home = Place(arrays, arrays.home("cpu"))
        self.inputs = self.input_structure.unflatten(leaves)

    def finish(self, run: Run, y: Any) -> None:
        self.outputs, self.structure = trees.flatten(y)
        self.tape = [] if run.tape is None else run.tape
        self.penalty = ops.add(run.tape, run.penalties) if run.penalties else None

    def derivative(self, sources: Sequence[Slot | Weight | None]) -> Derivative:
        """Of the output leaves and then the penalty."""
        results = [*map(_result_slot, self.outputs), slot_of(self.penalty)]
        return Derivative(self.tape, sources, results, self.params)

    def vjp(self) -> Vjp:
        used = {source: None for record in self.tape for source in record.sources}
        weights = [source for source in used if isinstance(source, Weight)]
        return Vjp(self.derivative(self.sources + weights), self.input_structure, self.structure, weights)

    def deliver(self) -> Any:
        """The outputs as the caller's own."""
        leaves: list[Any] = []
        try:
            for leaf in self.outputs:
                is_array = type(leaf) is Value
                leaves.append(leaf.deliver(*(self.home or (leaf.arrays, leaf.device))) if is_array else leaf)
        except BridgesError as error:
            error.locate(trees.path(self.structure, len(leaves), "y"))
            raise
        return self.structure.unflatten(leaves)


def _result_slot(leaf: Any) -> Slot | None:
    if type(leaf) is not Value:
        return None
    return leaf.slot or (Slot(leaf) if is_differentiable(leaf.dtype) else None)
