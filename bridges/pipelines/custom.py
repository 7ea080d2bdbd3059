"""`custom`: a stage from a function that returns its own backward."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from bridges.arrays import trees
from bridges.arrays.registry import arrays_named
from bridges.autodiff.cotangents import seeds_for
from bridges.autodiff.tape import ALWAYS, Gradients, Pullback, Record
from bridges.autodiff.values import Slot, Value, as_value, slot_of
from bridges.errors import ArgumentError, NotAModelError, UnsupportedOperationError
from bridges.models.arguments import pack, spread
from bridges.models.model import Args, Kwargs, Model, Stage
from bridges.models.passes import Pass


class _CustomPullback(Pullback):
    writes = True

    def __init__(
        self,
        backward: Callable[[Any], Any],
        inputs: tuple[list[Slot | None], trees.Structure],
        outputs: tuple[list[Slot | None], trees.Structure],
    ) -> None:
        self.backward, self.inputs, self.outputs = backward, inputs, outputs
        self.has_run = False

    def __call__(self, cotangents: Gradients, wanted: Sequence[bool], retain: bool) -> Gradients:
        if self.has_run:
            raise UnsupportedOperationError(
                "the backward of a custom stage runs only once. Call forward again"
            )
        self.has_run = True
        slots, structure = self.outputs
        dy = [slot.zeros() if slot and array is None else array for slot, array in zip(slots, cotangents)]
        dx = self.backward(structure.unflatten(dy))
        try:
            given = dict(seeds_for(dx, *self.inputs, root="dx"))
        except ArgumentError as error:
            error.locate("the backward of a custom stage must return the gradient of its inputs")
            raise
        return [given.get(slot) if slot else None for slot in self.inputs[0]]


class Custom(Stage):
    def __init__(
        self, function: Callable[..., Any], framework: str | None, uses: Sequence[Any], name: str
    ) -> None:
        self.function, self.name = function, name
        self.arrays = None if framework is None else arrays_named(framework)
        self.uses = {str(index): model for index, model in enumerate(uses)}

    def stages(self) -> Mapping[str, Model]:
        return self.uses

    def describe(self) -> tuple[str, str]:
        return self.arrays.name if self.arrays else "of the caller", ""

    def __deepcopy__(self, memo: dict[int, Any]) -> "Custom":
        self.__getstate__()
        return self

    def __getstate__(self) -> dict[str, Any]:
        if self.uses:
            raise UnsupportedOperationError(
                f"{self.name} calls its models directly, so a copy or a pickle would share them"
            )
        return super().__getstate__()

    def compute(self, run: Pass, label: str, args: Args, kwargs: Kwargs) -> Any:
        if self.uses and (run.is_hosted or (run.frozen and run.tape is not None)):
            raise UnsupportedOperationError(
                f"stage {label} trains models of its own, which a host or `frozen` cannot reach. "
                "Chain them with a custom stage before and after instead"
            )
        values, inputs = trees.flatten(pack(args, kwargs))
        args, kwargs = spread(inputs.unflatten([self._admit(run, leaf) for leaf in values]), args, kwargs)
        result = self.function(*args, **kwargs)
        if not (isinstance(result, tuple) and len(result) == 2 and callable(result[1])):
            raise ArgumentError(f"{self.name} must return (y, backward), not a {type(result).__name__}")
        leaves, outputs = trees.flatten(result[0])
        leaves = [
            as_value(leaf) for leaf in leaves
        ]  # They count as borrowed, since the function may reuse its buffers.
        sources = list(map(slot_of, values))
        if run.tape is not None and (self.uses or any(sources)):
            expected = [Slot(leaf) if type(leaf) is Value and leaf.slot else None for leaf in values]
            for leaf in leaves:
                if type(leaf) is Value:
                    leaf.track()
            slots = list(map(slot_of, leaves))
            pullback = _CustomPullback(result[1], (expected, inputs), (slots, outputs))
            run.tape.append(Record([*sources, ALWAYS] if self.uses else sources, slots, pullback, label))
        return outputs.unflatten(leaves)

    def _admit(self, run: Pass, leaf: Any) -> Any:
        if type(leaf) is not Value:
            return leaf
        arrays = self.arrays or run.caller or leaf.arrays
        return leaf.lend(
            arrays, arrays.home(run.device or leaf.device), None, arrays.mutable, run.tape is not None
        )


def custom(
    function: Callable[..., Any],
    *,
    framework: str | None = None,
    uses: Sequence[Model] = (),
    name: str | None = None,
) -> Model:
    """A stage from a function that returns `(y, backward)`, as `Model.forward` does.

    `backward(dy)` returns the gradient of the function's arguments, and runs at most once.

    Args:
        framework: Where the function wants its arrays. By default they come in the framework of the
            pipeline's caller, and so do the gradients.
        uses: The wrapped models that it calls, so that they are trained, moved and saved with it.
    """
    if not callable(function):
        raise NotAModelError(f"custom needs a function, not a {type(function).__name__}")
    if not all(isinstance(model, Model) for model in uses):
        raise NotAModelError("uses= takes the models that bridges.wrap returned")
    return Custom(function, framework, uses, name or getattr(function, "__name__", "custom"))
