"""Modules that stand for the layers of another framework's model.

They hold that model's parameters and modes. The layers themselves run inside their own framework, so
whatever would change how they are called is refused.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn, Self

import torch
from torch import nn

from bridges.errors import UnsupportedOperationError
from bridges.frameworks.torch import internals
from bridges.frameworks.torch.parameters import LinkedTensors, assign

_CHANGE_THE_GUEST = (
    "Change the model in its own framework before as_torch, or put torch modules beside it with bridges.chain. "
    "Pruning, parametrizations and FSDP work only on torch's own modules; DistributedDataParallel works on all"
)


class GuestLayer(nn.Module):
    """A layer, a stage or a container inside a hosted model.

    Attributes:
        path: Its name in the hosted module.
        aliases: The layers below it, by the names that they have in their own framework.
        stage: The stage that it belongs to, if that cannot set the modes of single layers.
    """

    path: str
    aliases: Mapping[str, nn.Module] = {}
    stage: "GuestLayer | None" = None
    _host: Callable[[], "GuestLayer | None"] = type(None)

    def __init__(self, path: str = "") -> None:
        super().__init__()
        vars(self)["path"] = path

    def _refuse(self, what: str, remedy: str = _CHANGE_THE_GUEST) -> NoReturn:
        where = f"{self.path!r} in" if self.path else "this part of"
        raise UnsupportedOperationError(f"{where} a hosted model cannot {what}. {remedy}")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._refuse("be called by itself", "Call the whole module, or as_torch of that layer or stage")

    def train(self, mode: bool = True) -> Self:
        if self.stage is not None and mode != self.stage.training:
            self.refuse_own_mode()
        return super().train(mode)

    def refuse_own_mode(self) -> NoReturn:
        self._refuse(
            "have a mode of its own, since its model takes one for all layers",
            "Set the mode of the whole stage, or split the model into stages with bridges.chain",
        )

    def __getattr__(self, name: str) -> Any:
        found = self.aliases[name] if name in self.aliases else super().__getattr__(name)
        if isinstance(found, torch.Tensor) and not torch.compiler.is_compiling():
            LinkedTensors([found]).synchronize(before_writing=not torch.is_grad_enabled(), is_routine=True)
        return found

    # Whatever lists or writes the tensors first makes sure that they are the guest's.

    def _prepare(self, before_writing: bool) -> None:
        if (host := self._host()) is not None:
            host._prepare(before_writing)

    def named_modules(self, memo: Any = None, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        if (memo is None or not self.path) and not torch.compiler.is_dynamo_compiling():
            self._prepare(before_writing=not torch.is_grad_enabled())  # An update by hand turns autograd off.
        return super().named_modules(memo, *args, **kwargs)  # type: ignore[no-any-return]

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        if self.path and "destination" not in kwargs:
            self._prepare(before_writing=False)
        return super().state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        self._prepare(before_writing=True)
        found = super().load_state_dict(*args, **kwargs)
        self._prepare(before_writing=False)
        return found

    def __setattr__(self, name: str, value: Any) -> None:
        tables = vars(self)
        if name in tables.get(internals.WEIGHTS[1], ()) and isinstance(value, torch.Tensor):
            assign(getattr(self, name), value)
        elif name == "training" or (
            name[0] == "_" and name != "__class__" and not isinstance(value, nn.Module | nn.Parameter)
        ):
            super().__setattr__(name, value)
        elif isinstance(value, nn.Module):
            self.add_module(name, value)
        elif getattr(self, name, self) is not value:
            self._refuse(f"take a new {name!r}")

    def __delattr__(self, name: str) -> None:
        if name[0] != "_":
            self._refuse(f"lose {name!r}")
        super().__delattr__(name)

    def add_module(self, name: str, module: nn.Module | None) -> None:
        present = getattr(self, name, self)
        if present is module:
            return
        host = self._host()
        if host is None or module is None or name not in vars(self)["_torch_stages"]:
            self._refuse(f"take a new child {name!r}")
        host._replace_stage(f"{self.path}.{name}".lstrip("."), module)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        self._refuse(f"take a new parameter {name!r}")

    def register_buffer(self, name: str, tensor: torch.Tensor | None, persistent: bool = True) -> None:
        self._refuse(f"take a new buffer {name!r}")

    def _refuse_hook(self, *args: Any, **kwargs: Any) -> NoReturn:
        self._refuse(
            "take a hook, since torch never calls it",
            "Put the hook on the whole module, or split the model there and use as_torch on each part",
        )

    register_forward_hook = register_forward_pre_hook = register_backward_hook = _refuse_hook
    register_full_backward_hook = register_full_backward_pre_hook = _refuse_hook

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *args: Any
    ) -> None:
        """Keep the tensors, which are the guest's. With `assign=True` they move to the given memory."""
        if not local_metadata.get(internals.ASSIGNS):
            return super()._load_from_state_dict(state_dict, prefix, local_metadata, *args)
        for name, tensor in self._own_tensors():
            given = state_dict.get(prefix + name)
            if isinstance(given, torch.Tensor) and given.shape == tensor.shape:
                assign(tensor, given.detach().to(tensor.device))
        copying = local_metadata | {internals.ASSIGNS: False}
        return super()._load_from_state_dict(state_dict, prefix, copying, *args)

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        self._refuse(
            "be moved or cast by itself", "Call to() on the whole module, or use bridges.with_device"
        )

    def _own_tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        for table in internals.WEIGHTS:
            yield from vars(self)[table].items()

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._refuse("be copied or pickled by itself", "Copy the whole module, or this part's state_dict()")

    def _replicate_for_data_parallel(self) -> NoReturn:
        self._refuse("be replicated by DataParallel", "Use DistributedDataParallel")


class _MissingAttributeError(UnsupportedOperationError, AttributeError):
    """A refusal that `hasattr` takes for a no."""


class GuestBatchNorm(GuestLayer, internals.batch_norm_type()):  # type: ignore[misc]
    """A layer with running statistics. It has torch's class, so that tools such as `update_bn` do not skip it."""

    track_running_stats = False  # This keeps torch from looking for its own statistics in a checkpoint.
    extra_repr = nn.Module.extra_repr

    def __getattr__(self, name: str) -> Any:
        if name == "num_features":  # `convert_sync_batchnorm` asks for this first.
            raise _MissingAttributeError(
                f"{self.path!r} in a hosted model has no num_features, and cannot become a SyncBatchNorm. "
                "Convert only the torch stages"
            )
        return super().__getattr__(name)

    def reset_running_stats(self) -> NoReturn:
        self._refuse(
            "have its statistics reset, as update_bn does",
            "Run the module in training mode under torch.no_grad() until they have settled",
        )

    reset_parameters = reset_running_stats
