"""One call of a torch guest for a whole batch of a host's `vmap`."""

import contextlib
from collections.abc import Callable
from itertools import compress
from typing import Any

import torch

from bridges.arrays import trees
from bridges.autodiff.weights import Weight
from bridges.frameworks.torch.per_example import SharedLinear, is_worth_it
from bridges.models.calls import Call, CannotBatch
from bridges.models.guest import Inputs, Outputs

Tensors = dict[Weight, torch.Tensor]
# It calls the guest on inputs and on tensors for its weights, and gives the outputs and the new state.
Runner = Callable[[Inputs, Tensors], tuple[Outputs, Tensors]]


def run_batched(
    runner: Runner, call: Call, leaves: list[Any], tensors: Tensors
) -> tuple[list[Any], trees.Structure, Tensors]:
    """Return the output leaves, their structure and the new state, each array with the batch axis."""
    assert call.batch is not None
    positions = [index for index, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    mapped = {weight: tensor for weight, tensor in tensors.items() if weight in call.mapped}
    if call.mode.training:  # Each example updates statistics of its own.
        state = [weight for weight in tensors if not weight.is_parameter and weight not in mapped]
        mapped |= {
            weight: tensors[weight].expand(call.batch, *tensors[weight].shape).clone() for weight in state
        }
    is_shared = list(map(is_worth_it, mapped.values()))
    seen: list[Any] = []

    def one_example(inputs: list[torch.Tensor], values: list[torch.Tensor], _: torch.Tensor) -> Any:
        example = list(leaves)
        for position, x in zip(positions, inputs):
            example[position] = x
        with SharedLinear(list(compress(values, is_shared))) if any(is_shared) else contextlib.nullcontext():
            outputs, state = runner(call.structure.unflatten(example), tensors | dict(zip(mapped, values)))
        flat, structure = trees.flatten(outputs)
        seen.extend((flat, structure, list(state)))
        return [y for y in flat if isinstance(y, torch.Tensor)], list(state.values())

    arguments = (
        [leaves[position] for position in positions],
        list(mapped.values()),
        torch.empty(call.batch, 0),
    )
    try:
        arrays, after = torch.func.vmap(one_example)(*arguments)
    except (RuntimeError, ValueError) as error:  # A fault of the model's own comes again in the loop.
        raise CannotBatch from error
    flat, structure, state = seen
    found = iter(arrays)
    return (
        [next(found) if isinstance(y, torch.Tensor) else y for y in flat],
        structure,
        dict(zip(state, after)),
    )
