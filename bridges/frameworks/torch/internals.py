"""torch's non-public entry points, each with the public route behind it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

_use_count = getattr(torch._C, "_storage_Use_Count", None)


def is_exclusive(x: torch.Tensor) -> bool:
    """Whether `x` alone holds its memory. The public route is to assume not, and copy."""
    if x.is_sparse:
        return False
    storage = x.untyped_storage()
    # Two uses are `x` and `storage`. Memory that another library owns is not resizable, and an
    # expanded tensor shares its memory with itself.
    if _use_count is None or _use_count(storage._cdata) != 2:
        return False
    return bool(storage.resizable() and storage.nbytes() >= x.nbytes)


_run_backward = getattr(torch.autograd.graph, "_engine_run_backward", None)


def gradients(
    edges: Sequence[Any], cotangents: Sequence[Any], sources: Sequence[Any], retain: bool, create: bool
) -> Any:
    """`torch.autograd.grad` spends three times as long as the engine on checks that the tape has made."""
    if _run_backward is None:
        return torch.autograd.grad(edges, sources, cotangents, retain, create, allow_unused=True)
    return _run_backward(tuple(edges), tuple(cotangents), retain, create, tuple(sources), True, False)


def _public_raw_stream(index: int) -> int:
    return int(torch.cuda.current_stream(index).cuda_stream)


raw_stream: Callable[[int], int] = getattr(torch._C, "_cuda_getCurrentRawStream", _public_raw_stream)


# What a host must know about the autograd call that it is in. None of it has a public form.

is_transformed: Callable[[], bool] = torch._C._are_functorch_transforms_active
_will_run: Callable[[Any], bool] = torch._C._will_engine_execute_node
keeps_graph: Callable[[], bool] = torch._C._autograd._get_current_graph_task_keep_graph


def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def needed_inputs(ctx: Any, inputs: Sequence[Any]) -> tuple[bool, ...]:
    """Which of a function's tensor inputs this backward call needs a gradient for."""
    nodes, needed, has_parameter = iter(ctx.next_functions), [], False
    for tensor in inputs:
        node = None if tensor is None else next(nodes)[0]
        is_parameter = type(tensor) is torch.nn.Parameter
        try:
            # An exception from torch is slow, and whoever asks for one parameter mostly asks for all.
            needed.append(node is not None and ((has_parameter and is_parameter) or _will_run(node)))
        except RuntimeError:  # it cannot tell for a leaf that `autograd.grad` was asked for
            needed.append(True)
            has_parameter = has_parameter or is_parameter
    return tuple(needed)


# The kernel under `torch.optim.adam.adam(fused=True)`, which is the public route and takes three times as long.
fused_adam = {False: getattr(torch, "_fused_adam_", None), True: getattr(torch, "_fused_adamw_", None)}


def has_state_dict_hooks(module: torch.nn.Module) -> bool:
    """Tell whether a hook takes part in the module's `state_dict` or `load_state_dict`. If unknown, say yes."""
    tables = (
        "_state_dict_hooks",
        "_state_dict_pre_hooks",
        "_load_state_dict_pre_hooks",
        "_load_state_dict_post_hooks",
    )
    return any([getattr(module, table, True) for table in tables])  # noqa: C419


def is_profiling() -> Callable[[], bool]:
    """Return a quick test for a running profiler. The public route is to open the ranges regardless."""
    return getattr(torch.autograd, "_profiler_enabled", lambda: True)


def sparse_entries(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the indices and values of a COO tensor. The public route copies them unless it is coalesced."""
    if x.is_coalesced() or not (hasattr(x, "_indices") and hasattr(x, "_values")):
        x = x.coalesce()
        return x.indices(), x.values()
    return x._indices(), x._values()
