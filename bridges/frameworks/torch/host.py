"""The entry to `as_torch`, and the host for a guest that is one torch module."""

from collections.abc import Callable, Iterator, Mapping
from operator import attrgetter
from typing import Any, Self

import torch
from torch import Tensor, nn

from bridges.frameworks.torch import internals
from bridges.frameworks.torch.layers import GuestLayer
from bridges.frameworks.torch.modules import TorchHost
from bridges.frameworks.torch.mounting import Mounted, module_of
from bridges.hosts.exporting import EXPORT
from bridges.models.model import Model
from bridges.models.shim import Shim

__all__ = ["ModuleHost", "TorchHost", "host_for"]


def _of_the_module(name: str) -> property:
    """Return an attribute that is the hosted module's. Only `Module.__init__` sets it, to no effect."""
    return property(attrgetter(f"_module.{name}"), lambda host, value: None)


class ModuleHost(TorchHost):
    """The host of one torch module. It has that module's children, weights, attributes and mode."""

    _module: nn.Module
    _last_deleted: tuple[str, object]

    def _lay_out(self, copied: Mapping[str, Tensor]) -> Mounted:
        stages = (module_of(stage) for _, stage in self.guest.walk())
        module = next(module for module in stages if module is not None)
        mounted = Mounted(GuestLayer(), Model(), None, {})
        mounted.modules[""] = module
        shared = (internals.CHILDREN, internals.UNSAVED, internals.LOAD_HOOKS, *internals.WEIGHTS)
        vars(self).update({name: getattr(module, name) for name in shared}, _module=module)
        return mounted

    # These are read at each use, since a module may replace its tables, as `Sequential` does when it shrinks.
    training, _modules, _parameters, _buffers = map(
        _of_the_module, ("training", internals.CHILDREN, *internals.WEIGHTS)
    )

    def train(self, mode: bool = True) -> Self:
        self._module.train(mode)
        return self

    def _is_plain(self) -> bool:
        """Tell whether calling the module on tensors is all that the guest does."""
        shim = self.guest
        return (
            isinstance(shim, Shim)
            and shim.guest.model is self._module
            and (shim.training, shim.precision) == (None, None)
            and not shim.no_grad
        )

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() and EXPORT.stand_in is None and self._is_plain():
            return self._module(*args, **kwargs)
        return super().forward(*args, **kwargs)

    def __prepare_scriptable__(self) -> nn.Module:
        return self._module if self._is_plain() else super().__prepare_scriptable__()

    def __getattr__(self, name: str) -> Any:
        if "_module" not in vars(self) or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._module, name)

    def __getitem__(self, key: Any) -> Any:
        return self._module[key]  # type: ignore[index]

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "__class__" and value.__name__.startswith("Parametrized"):
            setattr(self._module, *self._last_deleted)  # torch has taken the weight out by now.
            self._refuse("be parametrized", "Parametrize the torch module itself, which this one follows")
        is_own = name in ("forward", "_compiled_call_impl", "__class__") or (
            name in vars(self) and name != "training"
        )
        if "_module" not in vars(self) or is_own:
            object.__setattr__(self, name, value)
        else:
            setattr(self._module, name, value)

    def __delattr__(self, name: str) -> None:
        if name in vars(self):
            object.__delattr__(self, name)
        else:
            vars(self)["_last_deleted"] = name, getattr(self._module, name)
            delattr(self._module, name)

    def named_modules(
        self, memo: Any = None, prefix: str = "", *args: Any, **kwargs: Any
    ) -> Iterator[tuple[str, nn.Module]]:
        if type(self) is not ModuleHost:  # FSDP has given this module a class, and must find it again.
            yield prefix, self
        yield from self._module.named_modules(memo, prefix, *args, **kwargs)

    def apply(self, fn: Callable[[nn.Module], None]) -> Self:
        self._module.apply(fn)
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._module._apply(fn, recurse)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._module.state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any) -> None:
        self._module._load_from_state_dict(*args)

    def add_module(self, name: str, module: nn.Module | None) -> None:
        self._module.add_module(name, module)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        self._module.register_parameter(name, param)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        self._module.register_buffer(name, tensor, persistent)

    def register_state_dict_pre_hook(self, hook: Any) -> Any:
        return self._module.register_state_dict_pre_hook(hook)

    def register_state_dict_post_hook(self, hook: Any) -> Any:
        return self._module.register_state_dict_post_hook(hook)

    def register_load_state_dict_pre_hook(self, hook: Any) -> Any:
        return self._module.register_load_state_dict_pre_hook(hook)


def host_for(model: Model) -> TorchHost:
    module = next(
        (found for prefix, stage in model.walk() if not prefix and (found := module_of(stage)) is not None),
        None,
    )
    if module is None:
        return TorchHost(model)
    host = ModuleHost(model)
    return module if isinstance(module, TorchHost) and host._is_plain() else host
