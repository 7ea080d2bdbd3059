"""Finds frameworks lazily, by name or by an object's type."""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from bridges.arrays.framework import Arrays
from bridges.errors import ArgumentError, MissingFrameworkError

ENTRY_POINT_GROUP = "bridges.frameworks"


@dataclass(frozen=True)
class Framework:
    """Where a framework's pieces live. Creating one imports nothing.

    Attributes:
        name: What users call it, as in `convert(x, name)`.
        package: The package with its pieces: `arrays`, `shim` and `host`, those that it needs.
        modules: The top-level modules that define its types. The first is the one to install.
        requirement: What to hand to `pip install`.
    """

    name: str
    package: str
    modules: tuple[str, ...]
    requirement: str

    def has(self, piece: str) -> bool:
        return importlib.util.find_spec(f"{self.package}.{piece}") is not None

    def load(self, piece: str) -> ModuleType:
        try:
            return importlib.import_module(f"{self.package}.{piece}")
        except Exception as error:
            if isinstance(error, ModuleNotFoundError) and error.name in self.modules:
                raise MissingFrameworkError(
                    f'{error.name} is not installed. Install it with: pip install "{self.requirement}"'
                ) from error
            from bridges import clashes  # slow to import, and rarely needed

            for clash in clashes.known_clashes(clashes.installed_versions()):
                error.add_note(f"bridges: {clash}")
            raise


_frameworks: dict[str, Framework] = {}
_arrays_by_type: dict[type, Arrays | None] = {}


def register_framework(framework: Framework) -> None:
    """Add a framework. A package can also name one in the entry point group `bridges.frameworks`."""
    _frameworks[framework.name] = framework
    _arrays_by_type.clear()


for _name, *_modules in (
    ("numpy",),
    ("cupy",),
    ("keras",),  # before its backends, whose classes its own derive from
    ("torch",),
    ("tensorflow", "tf_keras"),
    ("jax", "jaxlib", "flax", "equinox", "optax"),
    ("paddle",),
    ("thinc",),
):
    register_framework(
        Framework(_name, f"bridges.frameworks.{_name}", (_name, *_modules), f"framework-bridges[{_name}]")
    )


@functools.cache
def _load_plugins() -> None:
    from importlib.metadata import entry_points  # slow to import, and rarely needed

    for entry in entry_points(group=ENTRY_POINT_GROUP):
        register_framework(entry.load())


def all_frameworks() -> list[Framework]:
    _load_plugins()
    return list(_frameworks.values())


def loaded_frameworks() -> list[Framework]:
    """The frameworks that the program has imported."""
    return [framework for framework in all_frameworks() if sys.modules.get(framework.modules[0])]


def framework_named(name: str) -> Framework:
    if name not in _frameworks:
        _load_plugins()
    if name not in _frameworks:
        raise ArgumentError(f"unknown framework {name!r}. Use one of: {', '.join(sorted(_frameworks))}")
    return _frameworks[name]


def frameworks_of(cls: type) -> Iterator[Framework]:
    """The frameworks that define `cls` or one of its bases."""
    roots = {str(base.__module__).partition(".")[0] for base in cls.__mro__} - {"builtins"}
    if not roots:
        return
    known = list(_frameworks.values())
    yield from (framework for framework in known if roots.intersection(framework.modules))
    plugins = [framework for framework in all_frameworks() if framework not in known]
    yield from (framework for framework in plugins if roots.intersection(framework.modules))


@functools.cache
def arrays_named(name: str) -> Arrays:
    framework = framework_named(name)
    arrays = framework.load("arrays").ARRAYS if framework.has("arrays") else None
    if not isinstance(arrays, Arrays) or arrays.is_holder:
        raise ArgumentError(f"{name} has no arrays of its own. Name the framework that it computes with")
    return arrays


def arrays_of(x: Any) -> Arrays | None:
    """The arrays piece for `x`, or None if `x` is no array."""
    try:
        return _arrays_by_type[type(x)]
    except KeyError:
        found = _arrays_by_type[type(x)] = _find_arrays(type(x))
        return found


def _find_arrays(cls: type) -> Arrays | None:
    if issubclass(cls, str | bytes):  # NumPy's string scalars are text, not arrays
        return None
    for framework in frameworks_of(cls):
        if framework.has("arrays"):
            arrays: Arrays = framework.load("arrays").ARRAYS
            if arrays.owns(cls):
                return arrays
    if hasattr(cls, "__dlpack__") or hasattr(cls, "__cuda_array_interface__"):
        from bridges.arrays.foreign import ARRAYS  # it needs this module

        return ARRAYS
    return None


def resolve(x: Any, arrays: Arrays) -> tuple[Any, Arrays]:
    """`x` as a plain array with no history, and the piece that handles it."""
    plain = arrays.plain(x)
    if arrays.is_holder:
        return resolve(plain, arrays_of(plain) or arrays)
    return plain, arrays
