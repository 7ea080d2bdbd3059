"""Steps together with the shapes of their results, which is what the primitive binds.

Shapes are found as late as possible. An eager call shows them by itself, so only a trace has to infer them.
"""

import copy
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self

import jax

from bridges.arrays.dtypes import is_differentiable
from bridges.arrays.registry import arrays_of
from bridges.autodiff.tape import Flags
from bridges.autodiff.values import Value
from bridges.frameworks.jax.arrays import ARRAYS
from bridges.hosts.saved import TICKET, PassStore, SavedForward, SavedGradient, SavedTangent
from bridges.hosts.shapes import Spec
from bridges.hosts.steps import Forward, Step
from bridges.hosts.transforms import Batched

Specs = list[Spec | None]


def specs_of(arrays: Sequence[Any]) -> Specs:
    types = [
        None if x is None or type(x) is tuple else getattr(x, "aval", None) or jax.typeof(x) for x in arrays
    ]
    return [aval and Spec(aval.shape, aval.dtype) for aval in types]


class Operation:
    """A step as JAX sees it.

    Attributes:
        root: The call of the model from which the step derives. Its arrays come first.
        linear: For a linear map, the arrays in which it is linear. Otherwise it is empty.
        saves: Whether its last result is the ticket of a saved pass.
        known_specs: Those of the results, once they are known. None stands for a result that is left out.
    """

    step: Step
    root: "Root"
    linear: Flags = ()
    saves = False
    known_specs: Specs | None = None

    @property
    def specs(self) -> Specs:
        if self.known_specs is None:
            self.known_specs = self.find_specs()
        return self.known_specs

    def find_specs(self) -> Specs:
        raise NotImplementedError

    def learn(self, specs: Specs) -> None:
        """Take the specs that an eager call has shown."""
        self.known_specs = specs

    def keeping(self, kept: Flags) -> "Operation":
        """Return the operation with only some of its results."""
        narrowed = copy.copy(self)
        narrowed.known_specs = _only(self.specs, kept)
        return narrowed

    def without_saving(self) -> "Operation":
        """Return the operation with a ticket for no pass, if it gives one."""
        return self

    def without_inert(self, tangents: list[Any]) -> list[Any]:
        """Drop the tangents of the arrays on which no result depends."""
        return tangents


def _only(specs: Specs, kept: Sequence[bool]) -> Specs:
    return [spec if flag else None for spec, flag in zip(specs, kept)]


class Root(Operation):
    """One call of a model.

    Args:
        infer: Returns the specs of its results without running it on its arguments.

    Attributes:
        copies_params: Whether a saved pass gets copies of the parameters too.
    """

    step: Forward
    copies_params = False

    def __init__(self, step: Forward, store: PassStore, infer: Callable[[], Sequence[Spec | None]]) -> None:
        self.step, self.store, self._infer = step, store, infer
        first = len(step.arguments.positions)
        self.params = slice(first, first + len(step.params))

    @property
    def root(self) -> Self:  # type: ignore[override]
        return self

    def find_specs(self) -> Specs:
        return [spec and Spec(spec.shape, ARRAYS.narrowed(spec.dtype)) for spec in self._infer()]

    def locate(self, arrays: Sequence[Any]) -> Hashable:
        """Say where the parameters are. A saved pass has copies of the rest, but only borrows these from XLA."""
        params = [x.array if type(x) is Value else x for x in arrays[self.params] if x is not None]
        # A pass keeps JAX's own arrays alive.
        if self.copies_params or not params or isinstance(params[0], jax.Array):
            return None
        piece = arrays_of(params[0])
        assert piece is not None
        return tuple(piece.addresses(params))


class Saving(Operation):
    """Gives the results of `parent`, and a ticket for their derivative by the `wanted` arrays."""

    step: SavedForward
    saves = True

    def __init__(self, parent: Operation, wanted: Flags, is_needed: bool = True) -> None:
        self.parent, self.root = parent, parent.root
        self.step = SavedForward(parent.step, wanted, self.root.store, self.root.locate)
        self.step.is_needed = is_needed

    def find_specs(self) -> Specs:
        return [*self.parent.specs, TICKET]

    def learn(self, specs: Specs) -> None:
        self.known_specs = specs
        self.parent.learn(specs[:-1])

    def keeping(self, kept: Flags) -> Operation:
        parent = self.parent.keeping(kept[:-1])
        return Saving(parent, self.step.wanted, self.step.is_needed) if kept[-1] else parent

    def without_saving(self) -> Operation:
        return Saving(self.parent, self.step.wanted, is_needed=False)


class Mapped(Operation):
    """`parent` under `vmap`."""

    def __init__(self, parent: Operation, size: int, mapped: Flags) -> None:
        self.parent, self.size, self.mapped = parent, size, mapped
        self.root, self.linear, self.saves = parent.root, parent.linear, parent.saves
        self.step = Batched(parent.step, size, mapped)
        if parent.known_specs is not None:
            self.known_specs = self.find_specs()

    def find_specs(self) -> Specs:
        return [spec and Spec((self.size, *spec.shape), spec.dtype) for spec in self.parent.specs]

    def learn(self, specs: Specs) -> None:
        self.known_specs = specs
        self.parent.learn([spec and Spec(spec.shape[1:], spec.dtype) for spec in specs])

    def keeping(self, kept: Flags) -> Operation:
        return Mapped(self.parent.keeping(kept), self.size, self.mapped)

    def without_saving(self) -> Operation:
        return Mapped(self.parent.without_saving(), self.size, self.mapped)

    def without_inert(self, tangents: list[Any]) -> list[Any]:
        return self.parent.without_inert(tangents)


class Linear(Operation):
    """The derivative of a saved pass, from tangents to tangents or, backwards, from gradients to gradients.

    It takes the arrays of the pass, then those in which it is linear, then the results and the ticket.

    Attributes:
        span: Where the arrays in which it is linear start and end.
    """

    def __init__(
        self, saving: Saving, sources: Specs, is_backwards: bool = False, kept: Flags | None = None
    ) -> None:
        self.saving, self.sources, self.is_backwards, self.root = saving, sources, is_backwards, saving.root
        results = saving.parent.specs
        if is_backwards:
            assert kept is not None
            self.step, self.known_specs = SavedGradient(saving.step, kept), _only(sources, kept)
        else:
            kept = kept or tuple(spec is not None and is_differentiable(spec.dtype) for spec in results)
            self.step, self.known_specs = SavedTangent(saving.step), _only(results, kept)
        count = len(results if is_backwards else sources)
        self.span = len(sources), len(sources) + count
        self.linear = (False,) * len(sources) + (True,) * count + (False,) * (len(results) + 1)

    def opposite(self, kept: Flags) -> "Linear":
        return Linear(self.saving, self.sources, not self.is_backwards, kept)

    def keeping(self, kept: Flags) -> Operation:
        return Linear(self.saving, self.sources, self.is_backwards, kept)

    def without_inert(self, tangents: list[Any]) -> list[Any]:
        end = self.span[1]
        return tangents[:end] + [None] * (len(tangents) - end)
