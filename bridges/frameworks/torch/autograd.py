"""A step inside torch's autograd."""

from typing import Any

import torch
from torch import nn

from bridges.autodiff.tape import Flags
from bridges.autodiff.weights import stale_pass
from bridges.errors import BackwardError, UnsupportedOperationError
from bridges.frameworks.torch import internals
from bridges.frameworks.torch.arrays import ARRAYS
from bridges.hosts.delivery import hand_over
from bridges.hosts.steps import Step
from bridges.hosts.transforms import Gradient


def _evaluate(step: Step, tensors: tuple[Any, ...], wanted: Flags) -> tuple[tuple[Any, ...], Any]:
    evaluated = step.evaluate(tensors, wanted)
    likes = (
        tensors
        if isinstance(step, Gradient)
        else [ARRAYS.device(tensors[0]) if step.arguments.positions else None] * len(evaluated.results)
    )
    return tuple(hand_over(evaluated, ARRAYS, likes)), evaluated.derivative


def _versions(tensors: tuple[Any, ...]) -> list[int]:
    return [tensor._version for tensor in tensors if type(tensor) is nn.Parameter]


class _Recorded(torch.autograd.Function):
    """Keeps the guest's own record of the pass, so that backward computes nothing twice."""

    @staticmethod
    def forward(ctx: Any, step: Step, wanted: Flags, *tensors: Any) -> tuple[Any, ...]:
        results, ctx.derivative = _evaluate(step, tensors, wanted)
        ctx.step, ctx.tensors = step, tensors
        ctx.versions = _versions(tensors)
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        if ctx.derivative is None:
            raise BackwardError(
                "backward has already run through this graph. Pass retain_graph=True the first time"
            )
        if _versions(ctx.tensors) != ctx.versions:
            raise stale_pass()
        retain = internals.keeps_graph()
        step = Gradient(ctx.step, internals.needed_inputs(ctx, ctx.tensors), ctx.derivative, retain)
        tensors = (*ctx.tensors, *cotangents)
        if not retain:
            ctx.derivative = ctx.tensors = None
        return None, None, *call_step(step, tensors)


class _Pure(torch.autograd.Function):
    """For `torch.func`, which may slice and repeat a pass: backward runs it again, with the same key."""

    @staticmethod
    def forward(step: Step, *tensors: Any) -> tuple[Any, ...]:
        return _evaluate(step, tensors, (False,) * len(tensors))[0]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.step = inputs[0]
        ctx.save_for_backward(*inputs[1:])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        return None, *_Pure.apply(
            Gradient(ctx.step, ctx.needs_input_grad[1:]), *ctx.saved_tensors, *cotangents
        )

    @staticmethod
    def vmap(info: Any, axes: tuple[Any, ...], step: Step, *tensors: Any) -> tuple[Any, ...]:
        rows = [
            _Pure.apply(
                step, *(t if axis is None else t.select(axis, index) for t, axis in zip(tensors, axes[1:]))
            )
            for index in range(info.batch_size)
        ]
        stacked = tuple(None if column[0] is None else torch.stack(column) for column in zip(*rows))
        return stacked, tuple(None if tensor is None else 0 for tensor in stacked)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> None:
        raise UnsupportedOperationError(
            "a hosted model has no forward-mode derivative. Use jacrev, vjp or grad"
        )


def call_step(step: Step, tensors: tuple[Any, ...]) -> tuple[Any, ...]:
    if internals.is_transformed():
        return _Pure.apply(step, *tensors)  # type: ignore[no-any-return]
    records = torch.is_grad_enabled()
    wanted = tuple([records and tensor is not None and tensor.requires_grad for tensor in tensors])
    if not any(wanted):
        return _evaluate(step, tensors, wanted)[0]
    return _Recorded.apply(step, wanted, *tensors)  # type: ignore[no-any-return]
