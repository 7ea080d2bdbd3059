"""Runs single layers in another mode than their model, for one thread's call."""

import contextlib
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from bridges.frameworks.keras import internals


class _ThreadModes(threading.local):
    by_layer: dict[int, bool] = {}  # noqa: RUF012 (It is replaced, never written to.)


_modes = _ThreadModes()
_counting = threading.Lock()


class _SwitchedCall:
    """Stands in for a layer's `call` while any thread overrides its mode. Other threads get the plain one."""

    def __init__(self, layer: Any) -> None:
        self.__wrapped__: Callable[..., Any] = layer.call
        self.key, self.users, self.was_own = id(layer), 0, "call" in vars(layer)
        self.signature = inspect.signature(layer.call)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        training = _modes.by_layer.get(self.key)
        if training is None:
            return self.__wrapped__(*args, **kwargs)
        bound = self.signature.bind(*args, **kwargs)
        if "training" in self.signature.parameters:
            bound.arguments["training"] = training
        with internals.outer_call(training):  # The layers inside inherit the mode.
            return self.__wrapped__(*bound.args, **bound.kwargs)


@contextlib.contextmanager
def layer_modes(overrides: Sequence[tuple[Any, bool]]) -> Iterator[None]:
    """Make each of these layers run in its mode, for this thread only."""
    previous, counted = _modes.by_layer, []
    try:
        with _counting:
            for layer, _ in overrides:
                if type(layer.call) is not _SwitchedCall:
                    vars(layer)["call"] = _SwitchedCall(layer)
                layer.call.users += 1
                counted.append(layer)
        _modes.by_layer = {id(layer): training for layer, training in overrides}
        yield
    finally:
        _modes.by_layer = previous
        with _counting:
            for layer in counted:
                layer.call.users -= 1
                if not layer.call.users and (switched := vars(layer).pop("call")).was_own:
                    vars(layer)["call"] = switched.__wrapped__
