"""torch's non-public entry points. Those that are there for speed have the public route behind them."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from operator import attrgetter
from typing import Any

import torch
import torch.utils.dlpack
from torch.autograd.graph import GradientEdge, get_gradient_edge

from bridges.frameworks.nonpublic import find, require, required_function

# The public function looks for `__dlpack__` first, which takes longer than the import itself.
from_capsule: Callable[[Any], torch.Tensor] = getattr(
    torch._C, "_from_dlpack", torch.utils.dlpack.from_dlpack
)
# The public route makes a context manager, which takes three times as long.
set_grad_enabled: Callable[[bool], object] = getattr(torch._C, "_set_grad_enabled", torch.set_grad_enabled)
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


def _owning_edge(y: torch.Tensor) -> GradientEdge:
    """Go through a view, whose node owns that of a custom function. An edge to that one alone would dangle."""
    if isinstance(y.grad_fn, torch.autograd.function.BackwardCFunction):
        with torch.enable_grad():
            y = y.view_as(y) if y.layout == torch.strided else y.clone()
    return get_gradient_edge(y)


# In older releases an edge does not keep its graph alive.
gradient_edge = get_gradient_edge if "ownership_token" in GradientEdge._fields else _owning_edge
# torch's wrapper of this hands a Python object to gloo's threads, which abort if they drop it during exit.
_run_backward = getattr(getattr(torch.autograd.Variable, "_execution_engine", None), "run_backward", None)
_STORAGE, _STORAGE_ADDRESS = torch.Tensor.untyped_storage, attrgetter("_cdata")


def backward(
    edges: list[Any], cotangents: list[torch.Tensor], leaves: Sequence[torch.Tensor], retain: bool
) -> bool:
    """Run `torch.autograd.backward`, and return whether a gradient may now share a cotangent's memory."""
    if cotangents[0].is_cuda and torch.autograd.is_multithreading_enabled():
        # torch has one thread for each GPU, and an outer backward pass may be blocking it.
        with torch.autograd.set_multithreading_enabled(False):
            return backward(edges, cotangents, leaves, retain)
    if _run_backward is None:
        torch.autograd.backward(edges, cotangents, retain, inputs=leaves or None)
        return True
    storages = list(map(_STORAGE, cotangents))
    addresses = list(map(_STORAGE_ADDRESS, storages))
    uses = 0 if _use_count is None else sum(map(_use_count, addresses))
    # The public function spends three times as long as the engine on checks that the tape has made.
    _run_backward(tuple(edges), tuple(cotangents), retain, False, tuple(leaves), True, True)
    return _use_count is None or bool(sum(map(_use_count, addresses)) > uses)


def _public_copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor], non_blocking: bool) -> None:
    for target, source in zip(targets, sources):
        target.copy_(source, non_blocking)


copy_all: Callable[[list[Any], list[Any], bool], object] = getattr(torch, "_foreach_copy_", _public_copy_all)


def _public_raw_stream(index: int) -> int:
    return int(torch.cuda.current_stream(index).cuda_stream)


raw_stream: Callable[[int], int] = getattr(torch._C, "_cuda_getCurrentRawStream", _public_raw_stream)


# The tables in which a module keeps its parts. `torch.nn.DataParallel` replicates a module through them too.

CHILDREN, WEIGHTS, PRE_HOOKS = "_modules", ("_parameters", "_buffers"), "_forward_pre_hooks"
HOOKS = (PRE_HOOKS, "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
FLAT_WEIGHTS = (
    "_flat_weights",
    "_flat_weight_refs",
)  # A recurrent layer makes these again when they are stale.
COMPILED = "_orig_mod"
VERSION = attrgetter("_version")
global_hooks = [getattr(torch.nn.modules.module, f"_global{name}", True) for name in HOOKS[:2]]
# `torch.nn.Parameter(x, requires_grad)` is the public route. It takes twice as long, and makes no subclass.
as_subclass: Callable[[type, torch.Tensor, bool], torch.Tensor] = torch.Tensor._make_subclass
_GRADIENT_HOOKS = attrgetter("_backward_hooks")


def is_persistent(module: torch.nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def share_gradient_hooks(parameters: Iterable[torch.Tensor], stand_ins: Iterable[torch.Tensor]) -> None:
    for hooks, stand_in in zip(map(_GRADIENT_HOOKS, parameters), stand_ins):
        for hook in hooks.values() if hooks and stand_in.requires_grad else ():
            stand_in.register_hook(hook)


def output_bytes(node: Any) -> int:
    """Return the size of what an operation of the graph gave, or 0 if torch does not say."""
    outputs = getattr(node, "_input_metadata", ()) if not hasattr(node, "variable") else ()
    return sum(math.prod(y.shape) * y.dtype.itemsize for y in outputs if not y.is_nested_tensor)


def fake_tensors() -> AbstractContextManager[object]:
    """Return a scope in which tensors have shapes but no values."""
    mode = require("torch._subclasses.fake_tensor:FakeTensorMode", "finding shapes without running the model")
    return mode(allow_non_fake_inputs=True)  # type: ignore[no-any-return]


# What a host must know about the autograd call that it is in. None of it has a public form.


is_transformed: Callable[[], bool] = required_function(
    "torch._C:_are_functorch_transforms_active", "as_torch"
)
keeps_graph: Callable[[], bool] = required_function(
    "torch._C:_autograd._get_current_graph_task_keep_graph", "as_torch"
)
_graph_task = required_function("torch._C:_current_graph_task_id", "as_torch")
_will_run = required_function("torch._C:_will_engine_execute_node", "as_torch")


def is_in_backward() -> bool:
    return bool(_graph_task() != -1)


def is_in_forward_mode() -> bool:
    return bool(require("torch.autograd:forward_ad", "as_torch")._current_level >= 0)


def is_recording_a_graph() -> bool:
    """Tell whether a tracer is at work that would miss whatever happens outside torch."""
    if torch.jit.is_tracing() or torch.compiler.is_compiling():  # type: ignore[attr-defined,no-untyped-call]
        return True
    keys = require("torch._C:_TorchDispatchModeKey", "as_torch")
    mode = require("torch._C:_get_dispatch_mode", "as_torch")
    return mode(keys.FAKE) is not None or mode(keys.PROXY) is not None


def outside_transforms() -> AbstractContextManager[object]:
    return require("torch._C:_DisableFuncTorch", "as_torch")()  # type: ignore[no-any-return]


_NAMES_ITS_BREAKS = torch.__version__ >= "2.8"


def call_outside_the_graph(reason: str, function: Callable[..., Any], *args: Any) -> Any:
    """Keep `torch.compile` out of a call. With `fullgraph=True`, newer releases show the reason."""
    if _NAMES_ITS_BREAKS:
        torch._dynamo.graph_break(msg=reason)
    return torch.compiler.disable(function)(*args)


def batch_norm_type() -> type:
    """Return the class by which torch's tools recognise batch normalisation."""
    return find("torch.nn.modules.batchnorm:_BatchNorm") or torch.nn.Module


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Return `function.apply` for use outside `torch.func`, without the wrapper that visits each argument."""
    apply = vars(find("torch._C:_FunctionBase") or object).get("apply")
    return function.apply if apply is None else apply.__get__(None, function)


def allow_foreach(cls: type) -> None:
    """Let optimizers choose their fast kernels for a subclass of parameters. Without this they only take longer."""
    known = find("torch.optim.optimizer:_foreach_supported_types")
    if isinstance(known, list):
        known.append(cls)


UNSAVED, LOAD_HOOKS = "_non_persistent_buffers_set", "_load_state_dict_post_hooks"
ASSIGNS = "assign_to_params_buffers"  # With this key, `load_state_dict(assign=True)` tells each module.


def needed_inputs(ctx: Any, inputs: Sequence[Any]) -> tuple[bool, ...]:
    """Which of a function's tensor inputs this backward call needs a gradient for."""
    nodes, needed, has_parameter = iter(ctx.next_functions), [], False
    for tensor in inputs:
        node = None if tensor is None else next(nodes)[0]
        is_parameter = torch.nn.Parameter in type(tensor).__mro__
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
