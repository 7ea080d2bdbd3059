"""The outputs that are no arrays. A compiled host fixes them at one trial, as it does the shapes."""

from typing import Any

from bridges.arrays import trees
from bridges.arrays.registry import arrays_of
from bridges.errors import UnsupportedArrayError, UnsupportedOperationError
from bridges.models.tracing.traces import static_key


class Unavailable:
    """Stands for an output, such as a key-value cache, that a compiled host cannot carry."""

    def __init__(self, kind: str) -> None:
        self._kind = kind

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("shape", "dtype"):  # which libraries probe for
            raise AttributeError(name)
        raise UnsupportedOperationError(f"{self!r}. Make the model return its arrays, or use as_torch")

    def __repr__(self) -> str:
        return f"<a {self._kind}, which cannot leave a model that JAX or Keras hosts>"


def fixed(leaf: Any, arguments: list[Any]) -> Any:
    """What every call gives for an output leaf that was no array in the trial."""
    if kind := arrays_of(leaf):
        raise UnsupportedArrayError(
            f"the model returns a {type(leaf).__name__} that cannot leave {kind.name}. Return dense, numeric arrays"
        )
    is_known = type(leaf) is Unavailable or static_key(leaf) is not None
    is_known = is_known or any(leaf is argument for argument in arguments)
    return leaf if is_known else Unavailable(type(leaf).__name__)


def check_unchanged(outputs: tuple[trees.Structure, list[Any]], found: list[Any]) -> None:
    structure, expected = outputs
    if len(found) != len(expected):
        raise UnsupportedOperationError(
            f"the model returned {len(found)} outputs, but {len(expected)} on arrays of ones. A compiled host "
            "needs the same structure whatever the values"
        )
    for index, (now, before) in enumerate(zip(found, expected)):
        if now is not before and type(before) is not Unavailable and static_key(now) != static_key(before):
            raise UnsupportedOperationError(
                f"{trees.path(structure, index, 'y')} is no array, so a compiled host takes it for a constant, but "
                f"it was {before!r} and is now {now!r}. Return it as an array"
            )
