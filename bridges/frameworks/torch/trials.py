"""Finds the shapes of a torch guest's outputs, and leaves no trace on it."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from bridges.frameworks.torch import internals
from bridges.models.calls import Result
from bridges.models.isolation.reachable import undoing_writes


class _KnownShapes(TorchFunctionMode):
    """Gives shapes for CTC, which fake tensors refuse since its work space depends on the lengths."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is nn.functional.ctc_loss:
            return args[0].sum((0, -1)) if kwargs["reduction"] == "none" else args[0].sum()
        return func(*args, **kwargs)


def try_out(
    work: Callable[[], Result | None], model: Any, spared: Iterable[Any], is_abstract: bool
) -> Result | None:
    """Call `work` on fake tensors if that is possible, and else on the real ones, and undo its writes.

    Args:
        spared: Modules that `work` does not write to. Other threads may be writing to them.
    """
    modules = model.modules() if isinstance(model, nn.Module) else ()
    # TorchScript's classes have a descriptor there, which fails without an instance.
    forwards = [inspect.getattr_static(cls, "forward") for cls in set(map(type, modules))]
    roots, spared = [model, *forwards], list(spared)
    if is_abstract:
        try:
            with undoing_writes(roots, _is_module, spared), internals.fake_tensors(), _KnownShapes():
                result = work()
            return result and result._replace(leaves=list(map(_real, result.leaves)))
        except Exception:  # Code fails on fake tensors in every way. A real fault comes again below.
            pass
    with undoing_writes(roots, _is_module, spared):
        return work()


def _is_module(node: object) -> bool:
    return isinstance(node, nn.Module)


def _real(leaf: Any) -> Any:
    if not isinstance(leaf, torch.Tensor):
        return leaf
    zeros = torch.zeros(leaf.shape, dtype=leaf.dtype, device=leaf.device)
    return zeros if leaf.layout is torch.strided else zeros.to_sparse()
