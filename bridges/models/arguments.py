"""A call's arguments: as one tree, and by name for `no_grad` and for error messages."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import optree

from bridges.arrays import trees
from bridges.autodiff.values import Value
from bridges.errors import ArgumentError


@dataclass
class ArgsKwargs:
    """The gradients of a call with keywords. `unpack` also spreads one over a stage's arguments."""

    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)


# This is several times as fast as the general code for dataclasses.
optree.register_pytree_node(
    ArgsKwargs,  # type: ignore[arg-type]
    lambda call: ((call.args, call.kwargs), None, ("args", "kwargs")),  # type: ignore[attr-defined]
    lambda _, fields: ArgsKwargs(*fields),  # type: ignore[arg-type, return-value]
    path_entry_type=optree.GetAttrEntry,
    namespace=trees.NAMESPACE,
)


def pack(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return a call's arguments in the form that their gradient has."""
    return ArgsKwargs(args, kwargs) if kwargs else args[0] if len(args) == 1 else args


def spread(
    packed: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Undo `pack(args, kwargs)`, for a tree of the same structure."""
    return (packed.args, packed.kwargs) if kwargs else ((packed,) if len(args) == 1 else packed, {})


def parse_no_grad(no_grad: str | int | Collection[str | int]) -> frozenset[str | int]:
    names = list(no_grad) if isinstance(no_grad, Collection) and not isinstance(no_grad, str) else [no_grad]
    if not all(type(name) in (str, int) for name in names):
        raise ArgumentError(f"no_grad takes names and positions of arguments, not {no_grad!r}")
    return frozenset(names)


def barred_leaves(
    no_grad: frozenset[str | int], arguments: Sequence[str], values: list[Any], structure: trees.Structure
) -> set[int]:
    """Return the leaves of an `Inputs` that `no_grad` names: by position, by argument, or by a key inside one."""
    barred = set()
    seen = {*arguments, *range(len(arguments))}
    for index, (kind, argument, *inside) in enumerate(structure.paths()):
        names = {argument, *(key for key in inside if isinstance(key, str))}
        if kind == 0:
            names.update(arguments[argument : argument + 1])
        elif argument in arguments:
            names.add(arguments.index(argument))
        seen |= names
        if names & no_grad and type(values[index]) is Value:
            barred.add(index)
            if values[index].slot:
                values[index].slot.barred = True
    if (unknown := no_grad - seen) and "kwargs" not in arguments:
        raise ArgumentError(
            f"no_grad names {sorted(unknown, key=str)}, but the arguments are {list(arguments)}"
        )
    return barred


def leaf_path(structure: trees.Structure, index: int) -> str:
    """Return the path of a leaf of an `Inputs`, such as `args[0]['ids']`."""
    return trees.path(structure, index, "").removeprefix(".")
