"""Takes apart and rebuilds users' own container classes.

Constructors are avoided where possible: they take arguments of their own, and may check for one
framework's arrays. Attributes that are not items are carried over.
"""

import dataclasses
import operator
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import optree

from bridges.errors import NestingError


@dataclasses.dataclass(frozen=True, eq=False)
class _Shell:
    """A container without its items."""

    cls: Any
    keys: tuple[Any, ...]
    attributes: dict[str, Any]
    mirrored: tuple[str, ...] = ()  # attributes that repeat the item of the same name
    store: str | None = None  # the attribute that holds a mapping's items

    def __hash__(self) -> int:
        return hash((self.cls, self.keys))

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, _Shell)
            and (self.cls, self.keys, list(self.attributes))
            == (other.cls, other.keys, list(other.attributes))
            and all(map(operator.is_, self.attributes.values(), other.attributes.values()))
        )


def register(cls: type, namespace: str) -> None:
    entry: Any
    if issubclass(cls, Mapping):
        split, join, entry = _split_mapping, _join_mapping, optree.MappingEntry
    elif issubclass(cls, list | tuple):
        split, join, entry = _split_sequence, _join_sequence, optree.SequenceEntry
    else:
        split, join, entry = _split_dataclass, _join_dataclass, optree.GetAttrEntry
    optree.register_pytree_node(cls, split, join, path_entry_type=entry, namespace=namespace)  # type: ignore[arg-type]


def _attributes(node: Any, without: Iterable[Any] = ()) -> dict[str, Any]:
    skipped = set(without)
    return {name: value for name, value in getattr(node, "__dict__", {}).items() if name not in skipped}


def _restore(node: Any, attributes: Mapping[str, Any]) -> Any:
    for name, value in attributes.items():
        object.__setattr__(node, name, value)
    return node


def _split_dataclass(node: Any) -> tuple[Any, ...]:
    names = tuple(field.name for field in dataclasses.fields(node) if hasattr(node, field.name))
    return [getattr(node, name) for name in names], _Shell(type(node), names, _attributes(node, names)), names


def _join_dataclass(shell: _Shell, values: Iterable[Any]) -> Any:
    return _restore(object.__new__(shell.cls), shell.attributes | dict(zip(shell.keys, values)))


def _split_sequence(node: Any) -> tuple[Any, ...]:
    return list(node), _Shell(type(node), (), _attributes(node))


def _join_sequence(shell: _Shell, values: Iterable[Any]) -> Any:
    if issubclass(shell.cls, list):
        node = list.__new__(shell.cls)
        list.extend(node, values)
        return _restore(node, shell.attributes)
    if not shell.cls.__dictoffset__:  # written in C, as torch.Size is
        return shell.cls(values)
    return _restore(tuple.__new__(shell.cls, values), shell.attributes)


def _split_mapping(node: Any) -> tuple[Any, ...]:
    items = {key: node[key] for key in node}
    own = _attributes(node)
    mirrored = tuple(name for name, value in own.items() if name in items and items[name] is value)
    stores = (name for name, value in own.items() if type(value) is dict and value.keys() == items.keys())
    store = None if isinstance(node, dict) else next(stores, None)
    attributes = _attributes(node, (*mirrored, store))
    if isinstance(node, defaultdict):
        attributes["default_factory"] = node.default_factory
    return list(items.values()), _Shell(type(node), tuple(items), attributes, mirrored, store), tuple(items)


def _join_mapping(shell: _Shell, values: Iterable[Any]) -> Any:
    items = dict(zip(shell.keys, values))
    node: Any
    if issubclass(shell.cls, dict):
        base: Any = OrderedDict if issubclass(shell.cls, OrderedDict) else dict
        node = base.__new__(shell.cls)
        for key, value in items.items():
            base.__setitem__(node, key, value)
    elif shell.store is not None:
        node = _restore(object.__new__(shell.cls), {shell.store: items})
    else:
        try:
            return shell.cls(items)
        except TypeError as error:
            raise NestingError(
                f"cannot rebuild a {shell.cls.__name__} from a dict of its items. Pass dict(x) in its place"
            ) from error
    return _restore(node, shell.attributes | {name: items[name] for name in shell.mirrored})
