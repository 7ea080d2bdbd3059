"""Runs a torch module in a call's mode and on its weights, off the user's own object."""

from collections.abc import Collection, Iterable
from itertools import repeat
from operator import attrgetter
from typing import Any

import torch
from torch import nn

from bridges.autodiff.weights import Weight
from bridges.errors import UnsupportedOperationError
from bridges.frameworks.torch import internals
from bridges.frameworks.torch.guests import LIBRARY, ModuleGuest
from bridges.frameworks.torch.weights import TorchWeight, versions
from bridges.models.calls import Call, CannotBatch
from bridges.models.guest import Inputs, Outputs
from bridges.models.isolation.replicas import Replica, take_back

_MAX_IDLE_REPLICAS = 8
_DATA: Any = torch.Tensor.data
_HOLDER, _IS_PARAMETER = attrgetter("holder"), attrgetter("is_parameter")


class _Lent(nn.Parameter):
    """A parameter on the caller's memory. No version counter sees a write through `.data`, so that copies it."""

    @property
    def data(self) -> torch.Tensor:
        if not vars(self).get("is_copied"):
            self.data = self.detach().clone()
        return _DATA.__get__(self)  # type: ignore[no-any-return]

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        vars(self)["is_copied"] = True
        _DATA.__set__(self, value)


class Isolation:
    """Makes the tensors that a guest's calls run on, and remembers whether the guest writes to them."""

    def __init__(self) -> None:
        # By mode. The first call runs on copies to find out.
        self.writes_parameters: dict[bool, bool] = {}

    def tensors_for(self, call: Call, own: Iterable[Weight]) -> dict[Weight, torch.Tensor]:
        """Return new leaves for the given parameters and for `own`, and copies of the given state."""
        given = [weight for weight in call.values if weight.is_parameter]
        state = [weight for weight in call.values if not weight.is_parameter]
        arrays = list(map(call.values.__getitem__, given))
        if not call.is_direct:
            if call.is_trial or self.writes_parameters.get(call.mode.training, True):
                arrays = list(map(torch.Tensor.clone, arrays))
            wanted = set(call.weights).__contains__
            arrays = list(map(internals.as_subclass, repeat(_Lent), arrays, map(wanted, given)))
            own = [weight for weight in own if weight not in call.values]
            aliases = map(torch.Tensor.clone if call.is_trial else torch.Tensor.detach, map(_HOLDER, own))
            arrays += map(internals.as_subclass, repeat(nn.Parameter), aliases, map(wanted, own))
            given += own
            internals.share_gradient_hooks(map(_HOLDER, given), arrays)
        return dict(
            zip(given + state, arrays + list(map(torch.Tensor.clone, map(call.values.__getitem__, state))))
        )

    def after_call(self, call: Call, tensors: dict[Weight, torch.Tensor], before: list[int]) -> None:
        """Deal with what the guest wrote to its parameters. `before` has the versions of the `tensors`."""
        training = call.mode.training
        after = versions(tensors.values())
        was_on_copies = self.writes_parameters.get(training, True)
        if any(map(_IS_PARAMETER, call.values)):
            self.writes_parameters.setdefault(training, False)
        for (weight, tensor), old, new in zip(tensors.items(), before, after) if after != before else ():
            if old == new or not isinstance(weight, TorchWeight):
                continue
            if weight not in call.values:
                weight.bind(tensor.detach())
            elif not vars(tensor).get("is_copied"):
                self.writes_parameters[training] = True
                if not was_on_copies:
                    raise UnsupportedOperationError(
                        "the model wrote to the parameters that it was given, which it had not done before, "
                        "so the caller's arrays have changed. Restore them; from now on it gets copies"
                    )


def call_replica(
    guest: ModuleGuest,
    call: Call,
    inputs: Inputs,
    flags: tuple[bool, ...],
    tensors: dict[Weight, torch.Tensor],
    waking: Collection[int],
) -> tuple[Outputs, dict[Weight, torch.Tensor]]:
    """Call a replica on `tensors`, and return its outputs and what the given state has become.

    Args:
        waking: The recurrent layers that must be in training mode, with no dropout.
    """
    places, tree = guest.places, guest.tree
    kind, idle = (flags, *tensors), tree.idle_replicas
    replica: Replica | None = idle.pop(kind, None)
    if replica is None:
        replacements = [(*place, tensor) for weight, tensor in tensors.items() for place in places[weight]]
        replica = Replica(tree, flags, replacements)
    else:
        replica.refill([tensor for weight, tensor in tensors.items() for _ in places[weight]])
    for index in waking:
        vars(replica.modules[index]).update(training=True, dropout=0.0)
    outputs = guest.call_on(replica.modules[0], inputs)
    state = {weight: tensor for weight, tensor in tensors.items() if not weight.is_parameter}
    if not any(tree.links) and replica.is_unchanged() and not replica.is_held_elsewhere():
        if not guest.is_stock:
            take_back(tree, replica.modules, zip(tensors.values(), map(_own_tensor, tensors)))
        replica.refill(repeat(None))
        if len(idle) < _MAX_IDLE_REPLICAS:
            idle[kind] = replica
        return outputs, state
    writes = [] if call.is_trial else list(replica.writes())
    given = {place: weight for weight in call.values for place in places[weight]} if writes else {}
    for index, table, name, value in writes:
        if (weight := given.get((index, table, name))) is not None:
            if weight in state and isinstance(value, torch.Tensor):
                state[weight] = value
        elif name not in LIBRARY.derived(guest.tree.modules[index]) and not (
            index in waking and name == "dropout"
        ):
            replica.write_back(index, table, name, _lasting(value, call))
    take_back(tree, replica.modules, zip(tensors.values(), map(_own_tensor, tensors)))
    return outputs, state


def _own_tensor(weight: Any) -> Any:
    return weight.holder if isinstance(weight, TorchWeight) else getattr(weight.module, weight.name)


def _lasting(value: Any, call: Call) -> Any:
    """Return a value that the model can keep after the call."""
    if type(value) in (list, tuple):
        return (
            type(value)(_lasting(item, call) for item in value) if any(map(torch.is_tensor, value)) else value
        )
    if not isinstance(value, torch.Tensor) or isinstance(value, _Lent) or call.is_direct:
        return value
    if call.batch is not None:
        raise CannotBatch
    # A host may free the memory that it has lent.
    return (
        value.clone()
        if call.values and value.layout is torch.strided and not value.untyped_storage().resizable()
        else value
    )
