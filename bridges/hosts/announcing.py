"""Lets Keras load a file that holds a hosted model, in a program that has only imported `bridges`.

Keras imports no module that a file names. It looks in its table of custom objects, so our layer must be
there as soon as both packages are, whichever came first.
"""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from bridges.arrays.registry import framework_named


class _KerasHostLoader:
    """Stands in Keras's table until the layer's own module is loaded."""

    @staticmethod
    def from_config(config: dict[str, Any]) -> object:
        return framework_named("keras").load("host").KerasHost.from_config(config)


def _register(keras: ModuleType) -> None:
    if hasattr(keras, "saving"):
        keras.saving.get_custom_objects().setdefault("bridges>KerasHost", _KerasHostLoader)


class _WhenKerasIsImported:
    """A finder that finds nothing itself, and removes itself once Keras has been imported."""

    is_searching = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name != "keras" or self.is_searching:
            return None
        self.is_searching = True
        try:
            spec = find_spec(name)
        finally:
            self.is_searching = False
        loader: Any = spec and spec.loader
        if hasattr(loader, "path"):  # Only a loader of one file belongs to this package alone.
            execute = loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                del loader.exec_module
                execute(module)
                _register(module)
                sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

            loader.exec_module = execute_and_register
        return spec


def announce_to_keras() -> None:
    if keras := sys.modules.get("keras"):
        _register(keras)
    else:
        sys.meta_path.insert(0, _WhenKerasIsImported())
