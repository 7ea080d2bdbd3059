"""torch's own backward pass, behind `Pullback`."""

import functools
from collections.abc import Callable, Iterator, Sequence
from itertools import compress, repeat
from operator import attrgetter
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge

from bridges.autodiff.tape import Gradients, Pullback
from bridges.autodiff.weights import stale_pass
from bridges.errors import UnsupportedOperationError
from bridges.frameworks.torch import internals
from bridges.frameworks.torch.arrays import ARRAYS
from bridges.frameworks.torch.internals import VERSION

_GRAD, _REQUIRES_GRAD = attrgetter("grad"), attrgetter("requires_grad")
_ADDRESS, _KIND = torch.Tensor.data_ptr, attrgetter("shape", "dtype", "device")


class Writable(torch.autograd.Function):
    """Gives an alias of a leaf that may be written in place, which a leaf may not, without a copy."""

    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor) -> torch.Tensor:
        return leaf.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient


writable: Callable[[torch.Tensor], torch.Tensor] = Writable.apply


class TorchPullback(Pullback):
    """Runs a real backward pass into leaves, so that hooks, DDP and reentrant checkpoints work.

    It holds edges of the graph and not the outputs, which can then go to the caller uncopied.

    Attributes:
        leaves: One for each source. The first `input_count` are inputs.
        watched: The tensors that must not change before backward.
        is_stock: Whether the graph is known to hold only torch's own operations.
        reaches_further: Whether the graph may lead to leaves that must get no gradient.
    """

    arrays = ARRAYS
    keeps = False  # `is_fresh` can tell.
    gave_new = True

    def __init__(
        self,
        outputs: list[Any],
        leaves: list[Any],
        input_count: int,
        watched: list[torch.Tensor],
        is_stock: bool,
        reaches_further: bool,
    ) -> None:
        self.edges: list[GradientEdge | None] = []
        for y in outputs:
            self.edges.append(
                internals.gradient_edge(y) if isinstance(y, torch.Tensor) and y.requires_grad else None
            )
        self.leaves, self.input_count, self.watched = leaves, input_count, watched
        self.is_stock, self.reaches_further = is_stock, reaches_further
        self.versions = [*map(VERSION, watched), *map(_ADDRESS, watched)]

    def reaches(self, output: int) -> bool:
        return self.edges[output] is not None

    def check(self) -> None:
        if [*map(VERSION, self.watched), *map(_ADDRESS, self.watched)] != self.versions:
            raise stale_pass()

    def __call__(self, cotangents: Gradients, wanted: Sequence[bool], retain: bool) -> Gradients:
        return self.store(cotangents, wanted, retain, len(self.leaves))

    def store(
        self, cotangents: Gradients, wanted: Sequence[bool], retain: bool, count: int | None = None
    ) -> Gradients:
        """Return the gradients of the first `count` leaves, and leave those of the rest in their `.grad`."""
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False):
                return self.store(cotangents, wanted, retain, count)
        self.check()
        edges, arrays = [], []
        for edge, array in zip(self.edges, cotangents):
            if edge is not None and array is not None:
                edges.append(edge)
                arrays.append(array)
        # A parameter may have been frozen since the forward pass.
        chosen = list(filter(_REQUIRES_GRAD, compress(self.leaves, wanted))) if edges else []
        if not chosen:
            return [None] * len(wanted)
        is_partial = self.reaches_further or len(chosen) < len(self.leaves)
        # Naming the leaves saves work, but hides those that a function's own backward pass leads to.
        names_leaves = is_partial and (self.is_stock or not self._has_own_backward())
        taken = self.leaves[: self.input_count if count is None else count]
        aside = taken + self._other_leaves(chosen) if is_partial and not names_leaves else taken
        before = list(map(_GRAD, aside))
        list(map(setattr, aside, repeat("grad"), repeat(None)))
        hooks = [
            self.leaves[index].register_post_accumulate_grad_hook(functools.partial(_move_gradient, target))
            for index, target in self.targets.items()
            if wanted[index]
            and isinstance(target, torch.Tensor)
            and _KIND(target) == _KIND(self.leaves[index])
        ]
        try:
            if internals.backward(edges, arrays, chosen if names_leaves else (), retain):
                _stop_sharing(self.leaves, arrays)
            gradients = list(map(_GRAD, taken))
        finally:
            list(map(setattr, aside, repeat("grad"), before))
            for hook in hooks:
                hook.remove()
        for index, gradient in enumerate(gradients[: self.input_count]):
            if gradient is not None and gradient.is_sparse:  # Only a parameter's gradient stays in torch.
                gradients[index] = gradient.to_dense()
        return gradients + [None] * (len(wanted) - len(taken))

    def differentiate(self, cotangents: Gradients, wanted: Sequence[bool]) -> tuple[Gradients, Pullback]:
        self.check()
        if not self.is_stock and any("Checkpoint" in node.name() for node in self._nodes()):
            raise UnsupportedOperationError(
                "a reentrant checkpoint has no second derivative. Pass use_reentrant=False to it"
            )
        given = [None if array is None else array.detach().requires_grad_() for array in cotangents]
        pairs = [(edge, array) for edge, array in zip(self.edges, given) if edge and array is not None]
        flags = [flag and leaf.requires_grad for leaf, flag in zip(self.leaves, wanted)]
        gradients: Gradients = [None] * len(wanted)
        if pairs and any(flags):
            edges, arrays = zip(*pairs)
            chosen = list(compress(self.leaves, flags))
            # An outer backward pass may be blocking torch's one thread for a GPU.
            with torch.inference_mode(False), torch.autograd.set_multithreading_enabled(False):
                found = iter(torch.autograd.grad(edges, chosen, arrays, create_graph=True, allow_unused=True))
            gradients = [next(found) if flag else None for flag in flags]
        leaves = self.leaves + [torch.empty(0) if array is None else array for array in given]
        second = TorchPullback(gradients, leaves, len(leaves), self.watched, self.is_stock, True)
        return [None if g is None else g.detach().to_dense() for g in gradients], second

    is_fresh = staticmethod(internals.is_exclusive)  # type: ignore[assignment]

    def nbytes(self) -> int:
        return sum(map(internals.output_bytes, self._nodes()))

    def _has_own_backward(self) -> bool:
        return any(
            node.name() != "WritableBackward" and isinstance(node, BackwardCFunction)
            for node in self._nodes()
        )

    def _other_leaves(self, chosen: list[torch.Tensor]) -> list[torch.Tensor]:
        """Return the leaves that a full backward pass would give a gradient, though none is wanted."""
        found = [node.variable for node in self._nodes() if hasattr(node, "variable")]
        return list({*found, *self.watched}.difference(chosen))

    def _nodes(self) -> Iterator[Any]:
        pending: list[Any] = [edge.node for edge in self.edges if edge]
        seen = set()
        while pending:
            node = pending.pop()
            if node is not None and node not in seen:
                seen.add(node)
                yield node
                for parent, _ in node.next_functions:
                    pending.append(parent)


def _move_gradient(target: torch.Tensor, leaf: torch.Tensor) -> None:
    """Move a gradient as soon as it is there, so that the next one can use its memory."""
    if leaf.grad is not None and leaf.grad is not target and not leaf.grad.is_sparse:
        leaf.grad = target.copy_(leaf.grad)


def _stop_sharing(leaves: list[torch.Tensor], cotangents: list[torch.Tensor]) -> None:
    """torch takes a view of an output's gradient as a leaf's own, though the caller may write to it."""
    shared = {array.untyped_storage().data_ptr() for array in cotangents}
    for leaf in leaves:
        if (gradient := leaf.grad) is not None and (
            gradient.is_sparse or gradient.untyped_storage().data_ptr() in shared
        ):
            leaf.grad = gradient.clone()
