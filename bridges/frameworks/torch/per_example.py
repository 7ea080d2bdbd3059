"""Linear layers whose weight is the same for all examples, but gets a gradient from each of them.

torch treats that weight as a stack of different ones. It then copies the stack for the inputs' gradient, and
gives the weight's own gradient transposed, which together take several times as long as the arithmetic.
"""

import math
from typing import Any

import torch
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

_MIN_ENTRIES = 2**19  # Below this, the detour costs more than it saves.


def is_worth_it(stack: torch.Tensor) -> bool:
    """Tell whether a mapped weight is one large matrix that has only been expanded."""
    is_expanded = stack.ndim == 3 and stack.stride(0) == 0 and stack.numel() >= _MIN_ENTRIES
    return is_expanded and stack.requires_grad and stack.is_floating_point()


class SharedLinear(TorchFunctionMode):
    """Under `vmap`, sends the products with some weights through `_Product`."""

    def __init__(self, weights: list[torch.Tensor]) -> None:
        super().__init__()
        self.weights = set(map(id, weights))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_ours = func is linear and len(args) == 3 and id(args[1]) in self.weights
        if not is_ours or torch.is_autocast_enabled(args[0].device.type):
            return func(*args, **(kwargs or {}))
        x, weight, bias = args
        y = _Product.apply(x, weight)  # type: ignore[no-untyped-call]
        return y if bias is None else y + bias


class _Product(torch.autograd.Function):
    """Multiplies rows of shape (examples, rows, inputs) by a stack of equal weights."""

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, int], x: torch.Tensor, stack: torch.Tensor) -> Any:
        x = x.expand(info.batch_size, *x.shape) if axes[0] is None else x.movedim(axes[0], 0)
        rows = x.reshape(len(x), math.prod(x.shape[1:-1]), x.shape[-1])
        y = _Product.apply(rows, stack)  # type: ignore[no-untyped-call]
        return y.view(*x.shape[:-1], y.shape[-1]), 0

    @staticmethod
    def forward(rows: torch.Tensor, stack: torch.Tensor) -> torch.Tensor:
        return linear(rows, stack[0]).detach()  # torch refuses writes to a function's output that is a view.

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[torch.Tensor, torch.Tensor], output: torch.Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, torch.Tensor]:
        rows, stack = ctx.saved_tensors
        # A second derivative must reach each example's own weight.
        weight = stack if torch.is_grad_enabled() else stack[0]
        by_stack = dy.mT * rows if rows.shape[1] == 1 else dy.mT @ rows
        return dy @ weight if ctx.needs_input_grad[0] else None, by_stack
