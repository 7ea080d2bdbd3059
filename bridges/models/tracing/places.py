"""The places in which Python keeps mutable state, and an exact, quick check that they are unchanged."""

import collections
import contextlib
import ctypes
import functools
import gc
import operator
import types
from collections.abc import Collection, Iterable, Sequence
from itertools import chain, compress, repeat, starmap
from typing import Any

PLAIN = (type(None), bool, int, float, complex, str, bytes)
CONTAINERS = (list, tuple, dict, set, frozenset, collections.deque)
MISSING = object()
_BASES = (collections.OrderedDict, *CONTAINERS)
_PLAIN_TYPES = frozenset(PLAIN)
_SEPARATOR = (MISSING,)


def are_plain(values: Iterable[object]) -> bool:
    return _PLAIN_TYPES.issuperset(map(type, values))


def is_same(first: Any, second: Any) -> bool:
    """Whether no program could tell the two apart by their values. Even 0.0 and -0.0 differ."""
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    if type(first) is tuple:
        return len(first) == len(second) and all(map(is_same, first, second))
    return type(first) in _PLAIN_TYPES and first == second and (bool(first) or repr(first) == repr(second))


def storage_of(container: Any) -> Any:
    """Return the container that really holds the items, since libraries wrap those that they track."""
    if not issubclass(type(container), CONTAINERS):
        return container.__wrapped__
    inner = getattr(container, "__dict__", {}).get("_storage")
    return inner if isinstance(container, list) and isinstance(inner, list) else container


class Place:
    """Something that holds other objects, with what it held when it was first seen.

    Attributes:
        holders: The objects that the garbage collector sees those contents in.
        ignored: The names whose changes do not count.
    """

    ignored: Collection[str] = ()

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self.holders: list[object] = [owner]
        self.before = self.read()

    def read(self) -> Any:
        raise NotImplementedError

    def changes(self) -> list[str]:
        """Return the names that have other values now. A container has the one name ""."""
        raise NotImplementedError

    def restore(self, name: str) -> None:
        raise NotImplementedError


class Items(Place):
    """The items of a list, deque, set or dict. They are read past any methods that a subclass overrides."""

    def __init__(self, owner: Any) -> None:
        self.base: Any = type(owner)
        if self.base not in _BASES:
            self.base = next(base for base in _BASES if isinstance(owner, base))
        super().__init__(owner)

    def read(self) -> list[Any]:
        if not self.base.__len__(self.owner):
            return []
        if isinstance(self.owner, dict):
            return list(chain.from_iterable(self.base.items(self.owner)))
        return list(self.base.__iter__(self.owner))

    def changes(self) -> list[str]:
        now = self.read()
        if not (now or self.before):
            return []
        others = compress(zip(now, self.before), map(operator.is_not, now, self.before))
        return [] if len(now) == len(self.before) and all(starmap(is_same, others)) else [""]

    def restore(self, name: str) -> None:
        self.base.clear(self.owner)
        if isinstance(self.owner, dict):
            for key, value in zip(self.before[::2], self.before[1::2]):
                self.base.__setitem__(self.owner, key, value)
        else:
            (set.update if self.base is set else self.base.extend)(self.owner, self.before)


class Attributes(Place):
    """The attributes and slots of an object, or those of a class, a function or a closure's cell."""

    def __init__(self, owner: Any, ignored: Collection[str] = ()) -> None:
        self.ignored, self.fields = ignored, _fields(type(owner))  # type: ignore[arg-type]
        super().__init__(owner)
        if isinstance(owner, type):
            self.holders = gc.get_referents(vars(owner))  # A class shows only a proxy of its dict.
        elif namespace_of(owner) is not _NO_NAMES:
            self.holders.append(namespace_of(owner))

    def read(self) -> dict[str, Any]:
        found = dict(namespace_of(self.owner))
        for name in self.ignored:
            found.pop(name, None)
        for name, field in self.fields.items():
            with contextlib.suppress(AttributeError, ValueError):  # The slot or the cell is empty.
                found[name] = field.__get__(self.owner)
        return found

    def changes(self) -> list[str]:
        now, before = self.read(), self.before
        if list(now) == list(before) and all(map(operator.is_, now.values(), before.values())):
            return []
        return [
            name for name in now | before if not is_same(now.get(name, MISSING), before.get(name, MISSING))
        ]

    def restore(self, name: str) -> None:
        owner, value = self.owner, self.before.get(name, MISSING)
        if name in self.fields:
            field = self.fields[name]
            field.__delete__(owner) if value is MISSING else field.__set__(owner, value)
        elif isinstance(owner, type):
            type.__delattr__(owner, name) if value is MISSING else type.__setattr__(owner, name, value)
        else:
            _put(namespace_of(owner), name, value)


class Entry(Place):
    """One name in a namespace whose other names do not matter, such as a global variable."""

    def __init__(self, namespace: dict[str, Any], name: str) -> None:
        self.name = name
        super().__init__(namespace)
        self.holders = []

    def read(self) -> Any:
        return self.owner.get(self.name, MISSING)

    def changes(self) -> list[str]:
        return [] if is_same(self.read(), self.before) else [self.name]

    def restore(self, name: str) -> None:
        _put(self.owner, name, self.before)


def _put(namespace: dict[str, Any], name: str, value: object) -> None:
    if value is MISSING:
        del namespace[name]
    else:
        namespace[name] = value


_NO_NAMES: dict[str, Any] = {}


def namespace_of(owner: object) -> dict[str, Any]:
    """Return an object's `__dict__`, without running any `__getattr__` of its own."""
    try:
        return object.__getattribute__(owner, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return _NO_NAMES


@functools.lru_cache(1024)
def _fields(cls: type) -> dict[str, Any]:
    """Return the descriptors of the state that instances of `cls` keep outside their `__dict__`."""
    if cls is types.FunctionType:
        return {name: vars(cls)[name] for name in ("__code__", "__defaults__", "__kwdefaults__")}
    if cls is types.CellType:
        return {"cell_contents": vars(cls)["cell_contents"]}
    slotted = (vars(base) for base in cls.__mro__ if "__slots__" in vars(base))
    slots = {n: f for names in slotted for n, f in names.items() if type(f) is types.MemberDescriptorType}
    return slots | {"__class__": vars(object)["__class__"]}


class Snapshot:
    """Tells whether any of many places has changed, with no Python-level work for each of them."""

    def __init__(self, places: Sequence[Place]) -> None:
        self.places = places
        holders = [holder for place in places for holder in place.holders]
        # Without a separator, an item that moves from one list to the next would go unseen.
        self._holders = tuple(chain.from_iterable(zip(holders, repeat(_SEPARATOR))))
        self._dicts = [holder for holder in holders if isinstance(holder, dict)]
        entries = [place for place in places if isinstance(place, Entry)]
        self._namespaces, self._names = [e.owner for e in entries], [e.name for e in entries]
        # The addresses that were last accepted, their objects, and the dicts that were not empty then.
        self._accepted: tuple[bytes | None, tuple[object, ...], list[dict[Any, Any]]] = None, (), []

    def has_changed(self) -> bool:
        accepted, _, filled = self._accepted
        if accepted is not None and self._read(filled)[0] == accepted:
            return False
        # An empty dict shows its first item by its value, so only the others have keys to compare.
        filled = list(filter(dict.__len__, self._dicts))
        addresses, objects = self._read(filled)
        # An equal number in a new object, or an attribute that is ignored, is no change.
        if any(place.changes() for place in self.places):
            return True
        self._accepted = addresses, objects, filled  # The objects stay alive, so that no address is reused.
        return False

    def _read(self, dicts: list[dict[Any, Any]]) -> tuple[bytes, tuple[object, ...]]:
        found = gc.get_referents(*self._holders)
        found += chain.from_iterable(map(dict.keys, dicts))
        if self._names:
            found += map(dict.get, self._namespaces, self._names, repeat(MISSING))
        # A tuple is a row of addresses, and comparing those at once is ten times as fast as `is` on each.
        objects = tuple(found)
        size = len(objects) * tuple.__itemsize__
        return ctypes.string_at(id(objects) + tuple.__basicsize__, size), objects
