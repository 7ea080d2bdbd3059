"""Finds what a model holds beside its weights, such as a vocabulary, through its framework's own protocol."""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol, cast

from bridges.arrays.registry import frameworks_of
from bridges.models.model import Model
from bridges.models.shim import Shim
from bridges.training.entries import Entry, shims_of


class Keeper:
    """Saves and restores one part of a model. The base class keeps nothing.

    Attributes:
        precedes_weights: Whether it decides the shapes of weights, and so cannot wait until they are built.
        stage: The prefix of the stage in which it was found.
    """

    precedes_weights = False
    stage = ""

    def collect(self) -> object:
        """Return the state as a nesting of plain values and arrays, or None if the weights are all of it."""
        return None

    def restore(self, state: Any, misfits: Mapping[str, Entry]) -> None:
        """Take over what `collect` returned. The weights that fit have been loaded by now.

        Args:
            state: None if the checkpoint has none for this part.
            misfits: The stored weights that the model has not, or has in another shape, by their names.
        """

    def snapshot(self) -> Callable[[], object]:
        """Return a function that brings back the present state."""
        return functools.partial(self.restore, copy.deepcopy(self.collect()), {})

    def take_apart(self, value: object) -> object:
        """Return plain values that describe one of the framework's own objects, or None if there are none."""
        return None

    def put_together(self, parts: Any) -> object:
        """Undo `take_apart`."""
        raise NotImplementedError


class HostKeeper(Keeper):
    """Makes a host and its guest agree on the weights, before the guest's own keepers run."""

    def __init__(self, refresh: Callable[[], object]) -> None:
        self.refresh = refresh

    def collect(self) -> None:
        self.refresh()

    def restore(self, state: Any, misfits: Mapping[str, Entry]) -> None:
        self.refresh()


class StatePiece(Protocol):
    """What a framework's `state` module offers.

    It may also have `in_own_memory(array)`, which each loaded array goes through.
    """

    def find_parts(self, owner: object) -> Mapping[str, object] | None:
        """Return the keepers for `owner`, and the other libraries' objects in it, by paths that are stable.

        None says that `owner` is none of this framework's models.
        """


def state_pieces(node: object) -> tuple[StatePiece, ...]:
    return _pieces_of(cast(type, type(node)))


@functools.lru_cache(1024)
def _pieces_of(cls: type) -> tuple[StatePiece, ...]:
    return tuple(cast(StatePiece, each.load("state")) for each in frameworks_of(cls) if each.has("state"))


def hosted_model(candidate: object) -> Model | None:
    """Return the guest of one of our hosts, and None for anything else."""
    guest = getattr(candidate, "__dict__", {}).get("guest")
    return guest if isinstance(guest, Model) else None


def keepers_of(shims: Mapping[str, Shim]) -> dict[str, Keeper]:
    """Return the keepers of the stages and of the models that they host, each as "PREFIX/PATH"."""
    seen: set[int] = set()
    keepers = {}
    for prefix, shim in shims.items():
        for path, keeper in _walk(shim.guest.owner, f"{prefix}/", seen):
            keepers[path], keeper.stage = keeper, prefix
    return keepers


def _walk(node: object, path: str, seen: set[int]) -> Iterator[tuple[str, Keeper]]:
    if isinstance(node, Keeper):
        yield path, node
        return
    if id(node) in seen:
        return
    seen.add(id(node))
    for name, part in _parts(node).items():
        yield from _walk(part, f"{path}{name}/" if name else path, seen)


def _parts(node: object) -> Mapping[str, object]:
    if isinstance(node, Model):
        return {f"guest.{prefix}": shim.guest.owner for prefix, shim in shims_of(node).items()}
    for piece in state_pieces(node):
        if (parts := piece.find_parts(node)) is not None:
            return parts
    return {}
