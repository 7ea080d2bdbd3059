"""What a forward pass leaves behind: `Vjp` for hosts, and `Backward` on top of it for users."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from bridges.arrays import trees
from bridges.arrays.framework import Array
from bridges.autodiff.cotangents import OMITTED, seed_for, seeds_for
from bridges.autodiff.stages import Watcher
from bridges.autodiff.tape import Tape, backpropagate
from bridges.autodiff.values import Slot, Value, slot_of, to_host
from bridges.autodiff.weights import Weight, bound
from bridges.errors import BackwardError


@dataclass
class Derivative:
    """The derivative of a list of results by a list of sources. It stores no gradient."""

    tape: Tape
    sources: Sequence[Slot | Weight | None]
    results: Sequence[Slot | None]
    params: Mapping[Weight, Array]  # what the pass ran on, where that was not the model's own

    def pull(
        self, cotangents: Sequence[Any], wanted: Sequence[bool], retain: bool = True
    ) -> list[Value | None]:
        """The gradient of each wanted source, given that of each result. None is zero."""
        return self.pull_seeds(self._seeds(cotangents), wanted, retain)

    def differentiate(
        self, cotangents: Sequence[Any], wanted: Sequence[bool]
    ) -> tuple[list[Value | None], "Derivative"]:
        """The same gradients, and their derivative by the sources followed by the cotangents."""
        seeds = self._seeds(cotangents)
        for _, seed in seeds:
            seed.track()
        slots = iter([seed.slot for _, seed in seeds])
        given = [
            next(slots) if slot and array is not None else None
            for slot, array in zip(self.results, cotangents)
        ]
        extended = list(self.tape)
        gradients = self.pull_seeds(seeds, wanted, True, extended)
        results = list(map(slot_of, gradients))
        return gradients, Derivative(extended, [*self.sources, *given], results, self.params)

    def padded(self, sources: int = 0, results: int = 0) -> "Derivative":
        """With so many more sources and results at the end, which have no gradient."""
        if not sources and not results:
            return self
        return Derivative(
            self.tape, [*self.sources, *[None] * sources], [*self.results, *[None] * results], self.params
        )

    def pull_seeds(
        self,
        seeds: Sequence[tuple[Slot, Value]],
        wanted: Sequence[bool],
        retain: bool,
        onto: Tape | None = None,
        watcher: Watcher | None = None,
    ) -> list[Value | None]:
        keys: set[Hashable] = {source for source, flag in zip(self.sources, wanted) if flag and source}
        if self.params:
            with bound(self.params):
                totals = backpropagate(self.tape, seeds, keys, retain, onto, watcher)
        else:
            totals = backpropagate(self.tape, seeds, keys, retain, onto, watcher)
        return [totals.get(source) if flag else None for source, flag in zip(self.sources, wanted)]

    def _seeds(self, cotangents: Sequence[Any]) -> list[tuple[Slot, Value]]:
        return [
            (slot, seed_for(slot, array, "a gradient"))
            for slot, array in zip(self.results, cotangents)
            if slot and array is not None
        ]


@dataclass
class Vjp:
    """Maps output gradients to input and parameter gradients, as often as it is called.

    `derivative` is the same map over flat lists, and can be differentiated in turn. Its sources are the
    input leaves and then `weights`; its results are the output leaves and then the penalty.
    """

    derivative: Derivative
    inputs: trees.Structure
    outputs: trees.Structure
    weights: list[Weight]
    names: Mapping[str, Weight] = field(default_factory=dict)
    watcher: Watcher | None = None

    def __call__(
        self, dy: Any = OMITTED, dpenalty: Any = None, inputs: bool = True, retain: bool = True
    ) -> tuple[Any, dict[str, Array]]:
        """`dx`, and the gradients of the parameters that have one, by name. The last call can drop `retain`."""
        dx, gradients = self.pull(self.seeds(dy, dpenalty), inputs, retain)
        by_weight = dict(zip(self.weights, gradients))
        return dx, {
            name: weight.densify(weight.own(gradient))
            for name, weight in self.names.items()
            if (gradient := by_weight.get(weight))
        }

    def seeds(self, dy: Any, dpenalty: Any) -> list[tuple[Slot, Value]]:
        *slots, penalty = self.derivative.results
        seeds = seeds_for(dy, slots, self.outputs)
        if penalty is not None and dpenalty is not None:
            seeds.append((penalty, seed_for(penalty, dpenalty, "dpenalty")))
        return seeds

    def pull(
        self, seeds: list[tuple[Slot, Value]], inputs: bool, retain: bool
    ) -> tuple[Any, list[Value | None]]:
        count = self.inputs.num_leaves
        wanted = [inputs] * count + [True] * len(self.weights)
        gradients = self.derivative.pull_seeds(seeds, wanted, retain, watcher=self.watcher)
        if not inputs:
            return None, gradients[count:]
        leaves = [_input_gradient(*pair) for pair in zip(self.derivative.sources[:count], gradients)]
        return self.inputs.unflatten(leaves), gradients[count:]


def _input_gradient(slot: Any, gradient: Value | None) -> Array | None:
    if gradient is not None:
        return gradient.give(slot.arrays, slot.device, slot.dtype)
    return None if slot is None or slot.barred else slot.zeros()


class Backward:
    """Finishes one forward pass. Dropping it frees what the pass holds."""

    def __init__(self, vjp: Vjp, penalty: Value | None) -> None:
        self.vjp: Vjp | None = vjp
        self._penalty = penalty

    @property
    def penalty(self) -> float:
        """The sum of the regularisers and `add_loss` terms, whose gradient this call adds."""
        return 0.0 if self._penalty is None else float(to_host(self._penalty))

    def __call__(self, dy: Any = OMITTED, *, inputs: bool = True) -> Any:
        """Add this pass's parameter gradients to the model's, and return those of the inputs.

        Args:
            dy: The gradient of the outputs, in their structure. None or a missing key is zero. It may
                be left out for a scalar output.
            inputs: False skips the gradients of the inputs, and returns None.
        """
        vjp = self.vjp
        if vjp is None:
            raise BackwardError(
                "this backward has already run. Call forward again, or add up the gradients and pass the sum"
            )
        seeds = vjp.seeds(dy, 1.0)
        self.vjp = None
        dx, gradients = vjp.pull(seeds, inputs, retain=False)
        for weight, gradient in zip(vjp.weights, gradients):
            if gradient is not None:
                weight.accumulate(gradient)
        return dx
