"""What a forward pass leaves behind."""

import threading
from collections.abc import Hashable, Mapping, Sequence
from itertools import compress
from operator import attrgetter
from typing import Any

from bridges.arrays import trees
from bridges.arrays.framework import Array
from bridges.autodiff.backpropagation import Backpropagation
from bridges.autodiff.cotangents import OMITTED, seed_for, seeds_for
from bridges.autodiff.stages import Watcher
from bridges.autodiff.tape import Tape
from bridges.autodiff.values import Slot, Value, slot_of, to_host
from bridges.autodiff.weights import Weight, by_class
from bridges.errors import BackwardError

_accumulating = threading.RLock()  # Passes that finish on two threads must both count.
_SOURCES_AND_WEIGHT_COUNT = attrgetter("sources", "weight_count")


class Derivative:
    """The derivative of one forward pass. Calling it finishes the pass, and dropping it frees what it holds."""

    # Hosts see a derivative as a map over flat lists. Its sources are slots and weights, and its results
    # are slots. For a user's pass, the sources are the input leaves, and the results are the output
    # leaves followed by the penalty.

    inputs: trees.Structure
    outputs: trees.Structure
    names: Mapping[str, Weight] = {}
    watcher: Watcher | None = None
    penalty_value: Value | None = None
    sparse_outputs: Sequence[int] = ()  # The output leaves for which a gradient must be refused.
    has_run = False

    def __init__(
        self, tape: Tape, sources: Sequence[Hashable | None], results: Sequence[Slot | None]
    ) -> None:
        self.tape, self.sources, self.results = tape, sources, results

    @property
    def penalty(self) -> float:
        """The sum of the regularisers and `add_loss` terms, whose gradient `backward` adds."""
        return 0.0 if self.penalty_value is None else float(to_host(self.penalty_value))

    def __call__(self, dy: Any = OMITTED, *, inputs: bool = True) -> Any:
        """Add this pass's parameter gradients to the model's, and return those of the inputs.

        Args:
            dy: The gradient of the outputs, in their structure. None or a missing key is zero. It may
                be left out for a scalar output.
            inputs: False skips the gradients of the inputs, and returns None.
        """
        if self.has_run:
            raise BackwardError(
                "this backward has already run. Call forward again, or add up the gradients and pass the sum"
            )
        dx, walk = self._walk(dy, 1.0, inputs, retain=False, stores=True)
        earlier = []
        with _accumulating:
            for weight, gradient in walk.by_weight.items():
                if weight.gradient is not None:
                    earlier.append(weight)
                elif weight.arrays.mutable:
                    weight.gradient = weight.own(gradient, walk.is_fresh)
                else:
                    weight.gradient = gradient
            for weights in by_class(earlier) if earlier else ():
                weights[0].add_gradients(weights, list(map(walk.by_weight.__getitem__, weights)))
        return dx

    def vjp(
        self, dy: Any = OMITTED, dpenalty: Any = None, inputs: bool = True, retain: bool = True
    ) -> tuple[Any, dict[str, Array]]:
        """Return `dx`, and by name the gradients of the parameters that have one. Nothing is stored.

        It can be called again. Pass `retain=False` to the last call, to free memory early.
        """
        dx, walk = self._walk(dy, dpenalty, inputs, retain, stores=False)
        return dx, {
            name: weight.own(weight.densify(walk.by_weight[weight]), walk.is_fresh)
            if weight.arrays.mutable
            else walk.by_weight[weight]
            for name, weight in self.names.items()
            if weight in walk.by_weight
        }

    def _walk(
        self, dy: Any, dpenalty: Any, inputs: bool, retain: bool, stores: bool
    ) -> tuple[Any, Backpropagation]:
        if self.has_run:
            raise BackwardError("this vjp was called with retain=False, so it has freed its pass")
        *slots, penalty = self.results
        seeds = seeds_for(dy, slots, self.outputs, refused=self.sparse_outputs)
        if penalty is not None and dpenalty is not None:
            seeds.append((penalty, seed_for(penalty, dpenalty, "dpenalty")))
        self.has_run = not retain
        wanted = list(self.sources) if inputs else []
        for sources, count in map(_SOURCES_AND_WEIGHT_COUNT, self.tape):
            wanted += sources[len(sources) - count :]
        try:
            walk = Backpropagation(self.tape, seeds, wanted, retain, stores, None, self.watcher)
        finally:
            if not retain:
                self.tape = []
        if not inputs:
            return None, walk
        leaves = []
        slot: Any
        for slot in self.sources:
            if gradient := walk.totals.get(slot):
                leaves.append(gradient.give(slot.arrays, slot.device, slot.dtype, False))
            else:
                leaves.append(None if slot is None or slot.barred else slot.zeros())
        return self.inputs.unflatten(leaves), walk

    # The flat form

    def pull(
        self, cotangents: Sequence[Any], wanted: Sequence[bool], retain: bool = True
    ) -> tuple[list[Any], bool]:
        """Return the gradient of each wanted source, given that of each result. None is zero.

        The gradient of a weight may be a bare array, and the others are `Value`s. The second result says
        whether nothing else holds the memory of the bare ones.
        """
        keys = list(compress(self.sources, wanted))
        walk = Backpropagation(self.tape, self._seeds(cotangents), keys, retain)
        for weight in walk.by_weight.keys() & walk.totals.keys():
            walk.by_weight[weight] = walk.totals[weight].array + walk.by_weight[weight]
        return list(map((walk.totals | walk.by_weight).get, self.sources)), walk.is_fresh

    def aim_at(self, targets: Mapping[int, Array]) -> None:
        """Let the last `pull` write the gradients of some sources, by index, straight into these arrays."""
        by_source = dict(zip(map(self.sources.__getitem__, targets), targets.values()))
        by_source.pop(None, None)
        for record in self.tape:
            places = compress(enumerate(record.sources), map(by_source.__contains__, record.sources))
            record.pullback.targets = {place: by_source.pop(source) for place, source in places}

    def differentiate(
        self, cotangents: Sequence[Any], wanted: Sequence[bool], at_zero: bool = False
    ) -> tuple[list[Value | None], "Derivative"]:
        """Return the same gradients, and their derivative by the sources followed by the cotangents."""
        seeds = self._seeds(cotangents)
        for _, seed in seeds:
            seed.track()
        slots = iter([seed.slot for _, seed in seeds])
        given = [
            next(slots) if slot and array is not None else None
            for slot, array in zip(self.results, cotangents)
        ]
        tape = list(self.tape)
        for record in tape:
            record.pullback.is_shared = True
        keys = compress(self.sources, wanted)
        totals = Backpropagation(self.tape, seeds, keys, True, onto=tape, at_zero=at_zero).totals
        gradients = [totals.get(source) if flag else None for source, flag in zip(self.sources, wanted)]
        return gradients, Derivative(tape, [*self.sources, *given], list(map(slot_of, gradients)))

    def padded(self, sources: int = 0, results: int = 0) -> "Derivative":
        """Return the derivative with so many more sources and results at the end, which have no gradient."""
        return Derivative(self.tape, [*self.sources, *[None] * sources], [*self.results, *[None] * results])

    def nbytes(self) -> int:
        """Estimate the memory that the pass holds."""
        slots = [slot for record in self.tape for slot in (*record.sources, *record.outputs)]
        edges = sum(slot.size * slot.dtype.itemsize for slot in slots if isinstance(slot, Slot))
        return edges + sum(record.pullback.nbytes() for record in self.tape)

    def _seeds(self, cotangents: Sequence[Any]) -> list[tuple[Slot, Value]]:
        return [
            (slot, seed_for(slot, array, "a gradient"))
            for slot, array in zip(self.results, cotangents)
            if slot and array is not None
        ]
