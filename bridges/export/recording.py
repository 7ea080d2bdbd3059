"""Records how arrays flow through one real inference pass."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bridges.arrays import trees
from bridges.arrays.dtypes import DType
from bridges.arrays.memory import HostArray
from bridges.arrays.registry import arrays_of, framework_named
from bridges.autodiff.values import Masked, Value, as_value, to_host
from bridges.errors import ExportError
from bridges.hosts.steps import with_masks_attached
from bridges.models.calls import Call
from bridges.models.guest import Inputs
from bridges.models.model import Args, Kwargs, Model
from bridges.models.plans import Signature
from bridges.models.shim import Shim


class GuestCall(NamedTuple):
    """A call of a wrapped model.

    Attributes:
        call: What the shim ran, with None in place of its arrays.
        input_positions: Where the step's inputs stand among the leaves of `call`.
        input_dtypes: The dtypes in which the guest got them.
        output_positions: Where the step's outputs stand among the leaves of the guest's `Outputs`.
    """

    shim: Shim
    call: Call
    input_positions: list[int]
    input_dtypes: list[DType]
    output_positions: list[int]


class Operation(NamedTuple):
    """Arithmetic that a combinator did."""

    name: str
    attributes: dict[str, Any]


class Step(NamedTuple):
    """One thing that a pass did. Its inputs and outputs are indices into `Recording.arrays`."""

    label: str
    action: GuestCall | Operation
    inputs: list[int]
    outputs: list[int]


class Recording:
    """One inference pass of a model.

    Attributes:
        arrays: A copy of each array that went in, or that a step made.
        inputs: The indices of the arrays among the arguments, in the order of their leaves.
        outputs: The same for the result.
        result: The leaves of the result, with its arrays as `Value`s.
    """

    def __init__(
        self, model: Model, args: Args, kwargs: Kwargs, path: str = "", has_masks: bool = False
    ) -> None:
        """Run the model.

        Args:
            path: What goes before the names of the model's stages in errors.
            has_masks: Whether masks are part of the arguments and of the result, as `Masked` pairs.
        """
        self.path = path
        self.arrays: list[HostArray] = []
        self.steps: list[Step] = []
        self._indices: dict[Value, int] = {}
        given = trees.map_leaves(as_value, Inputs(args, kwargs))
        leaves = trees.flatten(given)[0]
        self.inputs, self.input_positions = self._add(leaves), array_positions(leaves)
        if has_masks:
            given = with_masks_attached(given)
        # The pass runs on a copy of the state, so that the model stays as it is.
        done = model.plan(Signature(training=False, state=()))((), (), None, *given[:2], observer=self)
        paired = [Masked(y, y.mask) if has_masks and type(y) is Value and y.mask else y for y in done.outputs]
        self.result, self.structure = trees.flatten(done.structure.unflatten(paired))
        self.outputs = self._find(f"the output of {path}{model.name}", self.result)
        self._indices.clear()

    def guest(self, label: str, shim: Shim, values: list[Any], call: Call, outputs: list[Any]) -> None:
        label = self.path + label
        if not framework_named(shim.arrays.name).has("export"):
            raise _not_exportable(label, f"a {type(shim).__name__.removesuffix('Shim')} model")
        _check_repeatable(label, shim, call)
        inputs = self._find(f"the input of stage {label}", values)
        positions = array_positions(values)
        dtypes = [shim.arrays.dtype(call.leaves[position]) for position in positions]
        constants = [None if type(value) is Value else value for value in values]
        action = GuestCall(shim, call._replace(leaves=constants), positions, dtypes, array_positions(outputs))
        self.steps.append(Step(label, action, inputs, self._add(outputs)))

    def stage(self, label: str, model: Model, args: Args, kwargs: Kwargs, y: Any) -> None:
        if not isinstance(model, Shim):
            raise _not_exportable(self.path + label, "Python code")

    def operation(
        self, name: str, inputs: Sequence[Value], outputs: Sequence[Value], **attributes: Any
    ) -> None:
        found = self._find(f"the input of {self.path}{name}", inputs)
        self.steps.append(Step(self.path + name, Operation(name, attributes), found, self._add(outputs)))

    def _add(self, leaves: Sequence[Any]) -> list[int]:
        first = len(self.arrays)
        for leaf in leaves:
            if type(leaf) is Value:
                self._indices[leaf] = len(self.arrays)
                self.arrays.append(np.array(to_host(leaf)))  # The next stage may write to the array itself.
        return list(range(first, len(self.arrays)))

    def _find(self, place: str, leaves: Sequence[Any]) -> list[int]:
        if any(arrays_of(leaf) is not None for leaf in leaves):
            raise ExportError(f"{place} has a sparse, ragged or text array. Export a model of dense arrays")
        values = [leaf for leaf in leaves if type(leaf) is Value]
        if not all(value in self._indices for value in values):
            raise ExportError(
                f"{place} comes from a combinator that ONNX cannot express, such as with_padded. "
                "Export the stage inside it, on a padded batch and its mask"
            )
        return [self._indices[value] for value in values]


def array_positions(leaves: Sequence[Any]) -> list[int]:
    return [position for position, leaf in enumerate(leaves) if type(leaf) is Value]


def _check_repeatable(label: str, shim: Shim, call: Call) -> None:
    if call.mode.training:
        raise ExportError(
            f"stage {label} is pinned to training mode. Wrap it without training=True to export it"
        )
    for name, weight in shim.own_weights().items():
        before, after = weight.read(), call.values.get(weight)
        if after is not None and after is not before:
            old, new = (to_host(Value(array, weight.arrays)) for array in (before, after))
            if old.tobytes() != new.tobytes():
                raise ExportError(
                    f"stage {label} changes its state {name!r} at inference, which a file cannot do. "
                    "Pass that state in as an argument, and return the new one"
                )


def _not_exportable(label: str, kind: str) -> ExportError:
    return ExportError(
        f"stage {label} is {kind}, which cannot be exported. Write it in torch, Keras, TensorFlow or JAX, "
        "or export the stages before and after it separately"
    )
