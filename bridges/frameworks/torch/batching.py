"""One call of a torch guest for a whole batch of a host's `vmap`."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from bridges.arrays import trees
from bridges.autodiff.weights import Weight
from bridges.models.calls import Call, CannotBatch
from bridges.models.guest import Inputs, Outputs

_LARGE = 2**16
Tensors = dict[Weight, torch.Tensor]
# It calls the guest on inputs and on tensors for its weights, and gives the outputs and the new state.
Runner = Callable[[Inputs, Tensors], tuple[Outputs, Tensors]]


class _WeightsFirst(TorchFunctionMode):
    """Multiplies from the left by each example's own weights, so that their gradients come out row-major.

    Otherwise they come out transposed, and straightening them takes longer than computing them.
    """

    def __init__(self, mapped: list[torch.Tensor]) -> None:
        super().__init__()
        self.matrices = {id(tensor) for tensor in mapped if tensor.ndim == 2}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.nn.functional.linear or len(args) != 3 or id(args[1]) not in self.matrices:
            return func(*args, **(kwargs or {}))
        x, weight, bias = args
        columns = weight @ x.reshape(math.prod(x.shape[:-1]), x.shape[-1]).T
        y = columns.T.contiguous().view(*x.shape[:-1], len(weight))
        return y if bias is None else y + bias.to(y.dtype)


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
    has_large_gradients = any(x.requires_grad and x.numel() >= _LARGE for x in mapped.values())
    seen: list[Any] = []

    def one_example(inputs: list[torch.Tensor], values: list[torch.Tensor], _: torch.Tensor) -> Any:
        example = list(leaves)
        for position, x in zip(positions, inputs):
            example[position] = x
        with _WeightsFirst(values) if has_large_gradients else contextlib.nullcontext():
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
