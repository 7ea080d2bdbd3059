"""Exports a stage with `torch.onnx.export`."""

import builtins
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import onnxscript  # noqa: F401 (torch imports it only once the export has begun)
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from bridges.arrays.registry import frameworks_of
from bridges.clashes import release
from bridges.export.attributes import SavedAttributes
from bridges.export.exporter import OPSET, Argument, FlatFunction, Traced, silencing
from bridges.frameworks.torch.guests import ModuleGuest
from bridges.models.calls import Call
from bridges.models.guest import Guest
from bridges.models.shim import Shim
from bridges.models.tracing.watched import WatchedGuest


def call_guest(shim: Shim, call: Call) -> list[Any]:
    thread, attributes = threading.get_ident(), SavedAttributes()

    def prepare(module: nn.Module, args: object = ()) -> None:
        if threading.get_ident() == thread:
            for holder in (module, *vars(module).values()):
                attributes.save(holder)
            for framework in frameworks_of(type(module)):  # Another library may build on torch's modules.
                if framework.name != "torch" and framework.has("export"):
                    framework.load("export").make_traceable(module)

    # Only a hook finds the modules that a plain function or a Keras model calls.
    with torch.no_grad(), attributes, register_module_forward_pre_hook(prepare):
        for module in _known_modules(shim.guest):
            prepare(module)
        result = shim.execute(call._replace(is_direct=True, is_pinned=True))
    assert result is not None  # The recorded passes have built the guest.
    return result.leaves


def _known_modules(guest: Guest) -> Iterable[nn.Module]:
    """These are prepared in advance, since a Keras layer checks its inputs before the hook runs."""
    if isinstance(guest, ModuleGuest):
        return guest.tree.modules
    parts = guest.settings.found.values() if isinstance(guest, WatchedGuest) else ()
    return [part for part in (guest.owner, *parts) if isinstance(part, nn.Module)]


def to_onnx(function: FlatFunction, arguments: Sequence[Argument]) -> Traced:
    open_axes = [
        {axis: torch.export.Dim.DYNAMIC for axis, size in enumerate(argument.shape) if isinstance(size, str)}
        for argument in arguments
    ]
    with torch.no_grad(), silencing("torch.onnx"):
        program = torch.onnx.export(
            _Stage(function).eval(),
            ([argument.example for argument in arguments],),
            input_names=[argument.name for argument in arguments],
            dynamic_shapes=(open_axes,),
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    assert program.exported_program is not None
    return Traced(program.model, list(_sizes_out_of_range(program.exported_program, arguments)))


def _sizes_out_of_range(
    program: torch.export.ExportedProgram, arguments: Sequence[Argument]
) -> Iterator[tuple[str, int]]:
    """torch follows one branch of `if len(x) > 8`, and only notes the range of sizes in which that holds."""
    nodes = {node.name: node for node in program.graph.nodes}
    for name, argument in zip(program.graph_signature.user_inputs, arguments):
        for axis, size in zip(argument.shape, nodes[name].meta["val"].shape):
            bounds = program.range_constraints.get(getattr(getattr(size, "node", None), "expr", None))
            if isinstance(axis, str) and bounds is not None:
                yield from (
                    (axis, int(n)) for n in (bounds.lower - 1, bounds.upper + 1) if n.is_Integer and n > 1
                )


class _Stage(nn.Module):
    """The guest is no child of this module, so torch never swaps its parameters, and reads them as constants."""

    def __init__(self, function: FlatFunction) -> None:
        super().__init__()
        self.function = function

    def forward(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        with _AvoidingCrashes(), _keeping_len_open():
            # A guest may write to its inputs, which a graph may not.
            return [torch.as_tensor(y) for y in self.function([x.clone() for x in tensors])]


class _AvoidingCrashes(TorchFunctionMode):
    """Replaces the functions on which torch's exporter crashes."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return _REPLACED.get(func, func)(*args, **(kwargs or {}))


def _batch_norm_as_arithmetic(
    x: torch.Tensor, mean: Any, variance: Any, *, weight: Any, bias: Any, **options: Any
) -> torch.Tensor:
    if options["training"]:
        return nn.functional.batch_norm(x, mean, variance, weight, bias, **options)
    shape = (-1, *[1] * (x.ndim - 2))
    scale = torch.rsqrt(variance + options["eps"]) * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - mean * scale
    y: torch.Tensor = x * scale.reshape(shape) + shift.reshape(shape)
    return y.to(x.dtype)


# The exporter fails on a constant that is detached and then not used. No gradient is wanted anyway.
_REPLACED: dict[Callable[..., Any], Callable[..., Any]] = {torch.Tensor.detach: lambda x: x}
if release(torch.__version__) < (2, 9):  # torch 2.6 miscounts the outputs of ONNX's own batch norm.
    _REPLACED[nn.functional.batch_norm] = _batch_norm_as_arithmetic


@contextmanager
def _keeping_len_open() -> Iterator[None]:
    """`len(x)` must return an `int`, which fixes the batch size. `torch.export` swaps `min` and `max` likewise."""
    plain = builtins.len

    def length(x: Any) -> int:
        return x.shape[0] if isinstance(x, torch.Tensor) and x.ndim else plain(x)

    builtins.len = length
    try:
        yield
    finally:
        builtins.len = plain
