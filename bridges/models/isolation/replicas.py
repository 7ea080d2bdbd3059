"""Runs a tree of modules in another mode, or on other weights, without changing the user's own.

A view has other flags, and shares everything else with the user's module, so what it writes is written
there. A replica also has other weights. It is a shallow copy for one call, whose writes are carried over.
"""

import functools
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, chain, islice, repeat
from operator import is_not
from typing import Any, TypeVar

from bridges.models.guest import owner_of
from bridges.models.isolation.modules import IS_TRAINING, ModuleTree
from bridges.models.isolation.reachable import replace_within

_MISSING = object()
_MAX_VIEWS = 16
_Result = TypeVar("_Result")

Replacements = Sequence[tuple[int, str, str, Any]]  # Each is a module's index, a table, a name and a tensor.


class NeedsOriginal(Exception):
    """A model's own `train` does more than set flags, so it must run on the user's model."""


class _Untouchable:
    def __getattr__(self, name: str) -> Any:
        raise NeedsOriginal

    def __setattr__(self, name: str, value: Any) -> None:
        raise NeedsOriginal


def flags_off_the_model(
    tree: ModuleTree, training: bool, before: tuple[bool, ...]
) -> tuple[bool, ...] | None:
    """Return the flags for a mode, or None if only the user's own model can be put in that mode."""
    if (training, before) not in tree.flags:
        flags: tuple[bool, ...] | None = tree.flags_for(training, before)
        if tree.has_own_train and flags != before:
            flags = _try_own_train(tree, training, before)
        tree.flags[training, before] = flags
    return tree.flags[training, before]


def needs_original(tree: ModuleTree) -> bool:
    """Whether some calls cannot run off the user's model, so that all of them must take its lock."""
    before = tuple(map(IS_TRAINING, tree.modules))
    return not tree.is_replicable or (
        tree.has_own_train and flags_off_the_model(tree, not before[0], before) is None
    )


def _try_own_train(tree: ModuleTree, training: bool, before: tuple[bool, ...]) -> tuple[bool, ...] | None:
    traps = [
        (index, table, name, _Untouchable())
        for index, module in enumerate(tree.modules)
        for table in tree.library.weights
        for name, tensor in vars(module)[table].items()
        if tensor is not None
    ]
    replica = Replica(tree, before, traps)
    try:
        tree.set_flags(replica.modules, before, training, tree.flags_for(training, before), exactly=False)
    except (NeedsOriginal, TypeError):  # The second is how a framework refuses a trap as an operand.
        return None
    return None if any(replica.writes()) else tuple(map(IS_TRAINING, replica.modules))


class Replica:
    """A shallow copy of a tree, with other flags and some other weights.

    Attributes:
        modules: The copies, in the order of the tree's modules.
    """

    def __init__(self, tree: ModuleTree, flags: Sequence[bool], replacements: Replacements) -> None:
        self.originals, children = tree.modules, tree.library.children
        self.modules: list[Any] = list(map(object.__new__, map(type, tree.modules)))
        twins: dict[int, Any] = dict(zip(tree.index, self.modules))
        names: list[dict[str, Any]] = list(map(dict, map(vars, tree.modules)))
        # The copied dicts, each with its module's index and its own name. Empty tables stay shared.
        self._copies: list[tuple[int, str, dict[str, Any]]] = []
        for index, (twin, own, flag) in enumerate(zip(self.modules, names, flags)):
            object.__setattr__(twin, "__dict__", own)
            own["training"] = flag
            self._copies.append((index, "", own))
            for table in (children, *tree.library.weights):
                if items := own[table]:
                    copy = own[table] = type(items)(items)
                    self._copies.append((index, table, copy))
                    if table is children:
                        copy.update(zip(items, map(twins.get, map(id, items.values()))))
        for index, table, name, tensor in replacements:
            twins[id(names[index][table][name])] = tensor
            names[index][table][name] = tensor
        for own, links in zip(names, tree.links):
            for name in links:
                own[name] = _redirect(own[name], twins)
        self._dicts = [copy for _, _, copy in self._copies]
        self._sizes, self._keys = list(map(len, self._dicts)), list(chain.from_iterable(self._dicts))
        self._values = list(chain.from_iterable(map(dict.values, self._dicts)))
        self._replaced = [(names[index][table], name) for index, table, name, _ in replacements]
        self._positions: list[int] = []
        del twins, twin
        self._references = sum(map(sys.getrefcount, self.modules))

    def is_unchanged(self) -> bool:
        values = chain.from_iterable(map(dict.values, self._dicts))
        return list(map(len, self._dicts)) == self._sizes and not any(map(is_not, values, self._values))

    def is_held_elsewhere(self) -> bool:
        """Tell whether anything still refers to a module, as a checkpoint does that will run it again."""
        return sum(map(sys.getrefcount, self.modules)) != self._references

    def refill(self, tensors: Iterable[Any]) -> None:
        """Put other tensors in the places of the replacements. The tree must have no links."""
        if not self._positions:
            starts = dict(zip(map(id, self._dicts), accumulate(self._sizes, initial=0)))
            self._positions = [self._keys.index(name, starts[id(table)]) for table, name in self._replaced]
        for (table, name), position, tensor in zip(self._replaced, self._positions, tensors):
            table[name] = self._values[position] = tensor

    def writes(self) -> Iterator[tuple[int, str, str, Any]]:
        """Yield what has been written since the copy: a module's index, a table or "", a name and a value."""
        if self.is_unchanged():
            return
        items = zip(self._keys, self._values)
        for (index, table, now), size in zip(self._copies, self._sizes):
            before = dict(islice(items, size))
            for name in now | before:
                if now.get(name, _MISSING) is not before.get(name, _MISSING) and (
                    table or name != "training"
                ):
                    yield index, table, name, now.get(name, _MISSING)

    def write_back(self, index: int, table: str, name: str, value: Any) -> None:
        """Make one of the replica's writes on the user's module."""
        target = vars(self.originals[index])
        target = target[table] if table else target
        if value is _MISSING:
            target.pop(name, None)
        else:
            target[name] = _redirect(value, dict(zip(map(id, self.modules), self.originals)))


def take_back(tree: ModuleTree, modules: Sequence[Any], weights: Iterable[tuple[Any, Any]] = ()) -> None:
    """Where a call has kept its stand-ins in the user's model, as a cache does, put the user's own objects.

    Args:
        modules: The modules of the view or replica that ran.
        weights: Pairs of a tensor that it ran on and the user's own.
    """
    written = tree.written()
    if not written:
        return
    own = {id(stand_in): original for stand_in, original in chain(zip(modules, tree.modules), weights)}
    roots = []
    for place, name in written:
        if not name:
            roots.append(place.owner)
        elif name in (names := vars(place.owner)):
            roots.append(names[name])
            if (original := _redirect(roots[-1], own)) is not roots[-1]:
                names[name] = roots[-1] = original
    replace_within(roots, functools.partial(_redirect, twins=own))


def rebound(model: Any, root: Any) -> Any:
    """Return what stands for `model`, a module or its method, in the view or replica with this root."""
    owner = owner_of(model)
    return model if root is owner else root if model is owner else types.MethodType(model.__func__, root)


def _redirect(value: Any, twins: Mapping[int, Any]) -> Any:
    """Return `value` with each module and weight in it replaced by its twin."""
    cls = type(value)
    if cls is types.MethodType and id(value.__self__) in twins:
        return types.MethodType(value.__func__, twins[id(value.__self__)])
    if cls in (list, tuple, dict):
        old = list(value.values() if cls is dict else value)
        new = [_redirect(item, twins) for item in old]
        return cls(zip(value, new) if cls is dict else new) if any(map(is_not, old, new)) else value
    return twins.get(id(value), value)


def view_of(tree: ModuleTree, flags: tuple[bool, ...]) -> list[Any]:
    """Return the modules of a view with these flags. The tree must have no links, which a view cannot redirect."""
    views = tree.views.get(flags)
    # A `forward` that calls `train` on a part must not decide the mode of later calls.
    if views is None or tuple(map(IS_TRAINING, views)) != flags:
        children = tree.library.children
        classes: list[Any] = list(map(type, tree.modules))
        are_parents = [bool(vars(module)[children]) for module in tree.modules]
        views = list(map(object.__new__, map(_view_class, classes, repeat(children), are_parents)))
        twins = dict(zip(tree.index, views))
        for view, module, flag in zip(views, tree.modules, flags):
            table = {name: twins.get(id(child)) for name, child in vars(module)[children].items()}
            for name, value in (
                ("__dict__", vars(module)),
                ("training", flag),
                (children, table),
                ("_viewed", module),
            ):
                object.__setattr__(view, name, value)
        if len(tree.views) >= _MAX_VIEWS:
            tree.views.clear()
        tree.views[flags] = views
    return views


def on_view(tree: ModuleTree, flags: tuple[bool, ...], work: Callable[[Any], _Result]) -> _Result:
    """Call `work` with the root of a view that has these flags."""
    views = view_of(tree, flags)
    references = sum(map(sys.getrefcount, views))
    try:
        return work(views[0])
    finally:
        if sum(map(sys.getrefcount, views)) != references:
            take_back(tree, views)


class _Unregistered:
    """Keeps a view's class from the `__init_subclass__` of the user's, which may register it."""

    __slots__ = ()

    def __init_subclass__(cls) -> None:
        pass


@functools.lru_cache(1024)
def _view_class(cls: Any, children: str, has_children: bool) -> type:
    """Return a subclass whose flag and children are slots, which take precedence over the shared `__dict__`."""
    inherited: Callable[[Any, str], Any] = cls.__getattr__

    def find(view: Any, name: str) -> Any:
        child = getattr(view, children).get(name)
        is_current = child is not None and child._viewed is vars(view)[children].get(name)
        return child if is_current else inherited(view, name)

    names = {
        "__slots__": ("training", children, "_viewed"),
        "__module__": cls.__module__,
        "__qualname__": cls.__qualname__,
        "__getattr__": find if has_children else inherited,
        # Code that files modules by class or by identity takes a view for its module.
        "__class__": property(lambda view: cls),
        "__hash__": lambda view: hash(view._viewed),
        "__eq__": lambda view, other: view._viewed == getattr(other, "_viewed", other),
    }
    return type(cls)(cls.__name__, (_Unregistered, cls), names)  # type: ignore[no-any-return]
