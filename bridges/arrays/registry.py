"""Finds frameworks lazily, by name or by an object's type."""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, is_dataclass
from types import ModuleType

from bridges import clashes
from bridges.arrays.foreign import ForeignArrays, is_foreign_array
from bridges.arrays.framework import Array, Arrays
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
        oldest: The oldest release that its pieces work with.
    """

    name: str
    package: str
    modules: tuple[str, ...]
    requirement: str
    oldest: str | None = None

    def has(self, piece: str) -> bool:
        return _exists(f"{self.package}.{piece}")

    def load(self, piece: str) -> ModuleType:
        try:
            if self.oldest is not None:
                _check_release(self)
            return importlib.import_module(f"{self.package}.{piece}")
        except Exception as error:
            if isinstance(error, ModuleNotFoundError) and error.name in self.modules:
                raise MissingFrameworkError(
                    f'{error.name} is not installed. Install it with: pip install "{self.requirement}"'
                ) from error
            for clash in clashes.known_clashes(clashes.installed_versions()):
                error.add_note(f"bridges: {clash}")
            raise


@functools.cache
def _exists(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


@functools.cache
def _check_release(framework: Framework) -> None:
    version = str(importlib.import_module(framework.modules[0]).__version__)
    if clashes.release(version) < clashes.release(str(framework.oldest)):
        raise MissingFrameworkError(
            f"bridges needs {framework.name} {framework.oldest} or newer, but {version} is installed. "
            f'Upgrade it with: pip install --upgrade "{framework.requirement}"'
        )


_frameworks: dict[str, Framework] = {}
_arrays_by_type: dict[type, Arrays | None] = {}


def register_framework(framework: Framework) -> None:
    """Add a framework. A package can also name one in the entry point group `bridges.frameworks`."""
    _frameworks[framework.name] = framework
    _arrays_by_type.clear()


for _name, _oldest, *_modules in (
    ("numpy", "2.0", "scipy"),
    ("cupy", ""),
    ("keras", "3.8"),  # It comes before its backends, whose classes its own derive from.
    ("torch", "2.6"),
    ("tensorflow", "2.18", "tf_keras"),
    ("jax", "0.6.2", "jaxlib", "flax", "equinox", "optax"),
    ("paddle", ""),
    ("thinc", ""),
):
    _package, _requirement = f"bridges.frameworks.{_name}", f"framework-bridges[{_name}]"
    register_framework(Framework(_name, _package, (_name, *_modules), _requirement, _oldest or None))


@functools.cache
def _load_plugins() -> None:
    from importlib.metadata import entry_points  # slow to import, and rarely needed

    for entry in entry_points(group=ENTRY_POINT_GROUP):
        register_framework(entry.load())


def all_frameworks() -> list[Framework]:
    _load_plugins()
    return list(_frameworks.values())


def loaded_frameworks() -> list[Framework]:
    """Return the frameworks that the program has imported."""
    return [framework for framework in all_frameworks() if sys.modules.get(framework.modules[0])]


def arrays_pieces(frameworks: Iterable[Framework]) -> Iterator[Arrays]:
    return (framework.load("arrays").ARRAYS for framework in frameworks if framework.has("arrays"))


def installed_arrays() -> Iterator[Arrays]:
    """Yield the piece of each installed framework. Those that are not yet imported come last."""
    loaded = loaded_frameworks()
    yield from arrays_pieces(loaded)
    others = (each for each in all_frameworks() if each not in loaded)
    yield from arrays_pieces(each for each in others if importlib.util.find_spec(each.modules[0]))


def framework_named(name: str) -> Framework:
    if name not in _frameworks:
        _load_plugins()
    if name not in _frameworks:
        raise ArgumentError(f"unknown framework {name!r}. Use one of: {', '.join(sorted(_frameworks))}")
    return _frameworks[name]


def frameworks_of(cls: type) -> Iterator[Framework]:
    """Yield the frameworks that define `cls` or one of its bases."""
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


def arrays_of(x: object) -> Arrays | None:
    """Return the arrays piece for `x`, or None if `x` is no array."""
    try:
        return _arrays_by_type[type(x)]
    except KeyError:
        found = _arrays_by_type[type(x)] = _find_arrays(type(x))
        return found


def _find_arrays(cls: type) -> Arrays | None:
    if issubclass(cls, str | bytes):  # NumPy's string scalars are text, not arrays
        return None
    for arrays in arrays_pieces(frameworks_of(cls)):
        if arrays.owns(cls):
            return arrays
    is_container = issubclass(cls, Mapping | list | tuple) or is_dataclass(cls)
    return _FOREIGN if is_foreign_array(cls, is_container) else None


_FOREIGN = ForeignArrays(arrays_named, installed_arrays)


def unwrap(x: object, holder: Arrays, target: Arrays | None = None) -> tuple[Array, Arrays]:
    """Return the array inside a holder, such as a Keras variable or a data frame, and its piece."""
    held = holder.held_array(x, target)
    arrays = arrays_of(held)
    if arrays is None or arrays.is_holder:
        raise holder.refuse(f"a {type(x).__name__}", "It holds no array yet")
    return held, arrays


def resolve(x: object, arrays: Arrays) -> tuple[Array, Arrays]:
    """Return `x` as a plain array with no history, and the piece that handles it."""
    if arrays.is_holder:
        x, arrays = unwrap(x, arrays)
    return arrays.plain(x), arrays
