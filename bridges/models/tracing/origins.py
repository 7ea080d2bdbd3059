"""Whose code a module is, which decides how far a trace may rely on it."""

import enum
import functools
import sys
import sysconfig
from pathlib import Path

from bridges.arrays.registry import all_frameworks


class Origin(enum.Enum):
    USER = enum.auto()  # Everything that is not listed below, other people's packages included.
    ENGINE = enum.auto()  # The framework that traces, NumPy, and the packages that they are built on.
    LIBRARY = enum.auto()  # A library of models on top of the engine, such as Keras or Flax.
    PURE = enum.auto()  # The parts of the standard library that depend on their arguments alone.
    SYSTEM = enum.auto()  # The rest of the standard library: clocks, files, threads and random numbers.
    FOREIGN = enum.auto()  # Another framework, whose results a trace would take for constants.
    BRIDGES = enum.auto()


_PURE = """
    abc array ast bisect builtins cmath collections collections_abc contextlib copy copyreg dataclasses decimal
    enum fractions functools heapq inspect itertools json keyword math numbers operator pprint re reprlib sre
    statistics string struct textwrap types typing unicodedata warnings weakref weakrefset
"""
_ENGINE_PARTS = """
    array_api_compat astunparse chex einops gast jaxtyping ml_dtypes namex numpy opt_einsum
    optree packaging six tree treescope typing_extensions wadler_lindig wrapt
"""
_ENGINE_SERVICES = ("absl", "etils", "google")  # These have flags, logs, files and mutable messages.
_DISTRIBUTIONS = {"absl": "absl-py", "tree": "dm-tree"}
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


@functools.cache
def origin_of(module: str | None, engine: str) -> Origin:
    """Say where the module of this name comes from, for a trace made by the framework `engine`."""
    root = str(module).partition(".")[0]
    if root == "bridges":
        return Origin.BRIDGES
    if root.startswith("namedtuple_"):  # The methods that Python writes for each named tuple.
        return Origin.PURE
    file = getattr(sys.modules.get(root), "__file__", None)
    if root in _ENGINE_PARTS.split() and _is_installed(root, file):
        return Origin.ENGINE
    if root in _ENGINE_SERVICES and _is_installed(root, file):
        return Origin.SYSTEM
    if root in sys.stdlib_module_names and (file is None or file.startswith(_STANDARD_LIBRARY)):
        return Origin.PURE if root.lstrip("_") in _PURE.split() else Origin.SYSTEM
    for framework in all_frameworks():
        if root in framework.modules:
            if framework.name == engine:
                return Origin.ENGINE if root.startswith(engine) else Origin.LIBRARY
            return Origin.LIBRARY if framework.has("guest") else Origin.FOREIGN
    return Origin.USER


@functools.cache
def _is_installed(root: str, file: str | None) -> bool:
    """Tell a package from a module of the user's with the same name, also after `pip install --target`."""
    if file is None or "site-packages" in file or "dist-packages" in file:
        return True
    from importlib.metadata import distributions  # It is slow to import.

    folder = Path(file).parents[Path(file).stem == "__init__"]
    return any(distributions(name=_DISTRIBUTIONS.get(root, root), path=[str(folder)]))


def is_plain_namespace(cls: type) -> bool:
    """Whether `cls` is one of the standard library's classes that only hold the user's attributes."""
    return (cls.__module__, cls.__name__) in (("types", "SimpleNamespace"), ("argparse", "Namespace"))
