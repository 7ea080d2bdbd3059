"""What an optimizer remembers from one step to the next, and its entries in a checkpoint."""

import functools
from collections.abc import Mapping

import numpy as np

from bridges.arrays.framework import Array
from bridges.autodiff.values import as_value
from bridges.autodiff.weights import Weight
from bridges.errors import UnsupportedOperationError
from bridges.models.shim import Shim
from bridges.training.entries import Change, Entry, check_fit, under
from bridges.training.groups import Groups
from bridges.training.natives import NativeOptimizer, adopt_optimizer, parameters_of
from bridges.training.rules import AdamRule
from bridges.training.updater import State, average_dtype, updater_class


class History:
    """The state of each parameter, its moving average, and the stages' own optimizers.

    Attributes:
        revision: Goes up when a load replaces states, so that nothing goes on using the old ones.
    """

    def __init__(self, groups: Groups, shims: list[Shim]) -> None:
        self.groups, self.revision = groups, 0
        self.states: dict[Weight, State] = {}
        self.averages: dict[Weight, Array] = {}
        self.natives: dict[Shim, NativeOptimizer] = {
            shim: adopt_optimizer(shim.optimizer) for shim in shims if shim.optimizer is not None
        }

    def state_of(self, weight: Weight, name: str) -> State:
        """Return the weight's state, which is created, or moved to where the weight now is."""
        place = (weight.arrays, weight.device, weight.dtype)
        old = self.states.get(weight)
        if old is not None and old.place == place:
            return old
        updater, rule = updater_class(weight.arrays), self.groups.settings_of(name).rule
        if place[2].kind == "c" and isinstance(rule, AdamRule) and not updater.has_complex_adam:
            raise UnsupportedOperationError(
                "Adam takes complex parameters only in torch. Use SGD for this model"
            )
        state = State(place, {slot: updater.new_slot(weight) for slot in rule.slots})
        if old is not None:
            state.step = old.step
            for slot, held in old.slots.items():
                state.slots[slot].write(as_value(held.read()).to(*place))
        self.states[weight] = state
        return state

    def move_average(self, weight: Weight) -> None:
        """Bring the weight's average, if it has one, to where the weight now is."""
        if weight in self.averages:
            place = weight.arrays, weight.device, average_dtype(weight.dtype)
            self.averages[weight] = as_value(self.averages[weight]).to(*place)

    def entries(self, weights: Mapping[str, Weight], shims: Mapping[str, Shim]) -> dict[str, Entry]:
        entries = {}
        for name, weight in weights.items():
            if state := self.states.get(weight):
                entries[f"step/{name}"] = Entry.of_array(np.array(state.step))
                entries |= {f"{slot}/{name}": Entry.of_weight(held) for slot, held in state.slots.items()}
            if weight in self.averages:
                entries[f"average/{name}"] = Entry.of_array(self.averages[weight])
        for prefix, shim in shims.items():
            if (native := self.natives.get(shim)) and shim.guest.is_built():
                own = native.state(parameters_of(shim))
                entries |= {f"native/{prefix}/{name}": Entry.of_array(array) for name, array in own.items()}
        return entries

    def plan_load(
        self, entries: Mapping[str, Entry], weights: Mapping[str, Weight], shims: Mapping[str, Shim]
    ) -> list[Change]:
        """Check the entries for these weights and stages, and return the changes that load them."""
        changes: list[Change] = [  # A stage's own optimizer may still refuse, so those go first.
            self.natives[shim].plan_load(parameters_of(shim), under(entries, f"native/{prefix}/"))
            for prefix, shim in shims.items()
            if shim in self.natives
        ]
        for name, weight in weights.items():
            if average := entries.get(f"average/{name}"):
                check_fit(average, f"average of {name!r}", weight, average_dtype(weight.dtype))
            for slot in self.groups.settings_of(name).rule.slots if f"step/{name}" in entries else ():
                check_fit(entries.get(f"{slot}/{name}"), f"{slot} of {name!r}", weight, weight.dtype)
            changes.append(functools.partial(self._load, entries, name, weight))
        return changes

    def _load(self, entries: Mapping[str, Entry], name: str, weight: Weight) -> None:
        self.averages.pop(weight, None)
        if average := entries.get(f"average/{name}"):
            self.averages[weight] = average.fit(weight, average_dtype(weight.dtype))
        if step := entries.get(f"step/{name}"):
            state = self.state_of(weight, name)
            state.step = int(step.read())
            for slot, held in state.slots.items():
                held.write(entries[f"{slot}/{name}"].fit(weight, weight.dtype))
        else:
            self.states.pop(weight, None)
        self.revision += 1
