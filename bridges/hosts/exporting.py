"""Lets `bridges.export` stand in for the hosted models inside a stage that it exports."""

import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any, NamedTuple

from bridges.arrays.framework import Array
from bridges.errors import ExportError
from bridges.models.model import Args, Kwargs, Model


class HostCall(NamedTuple):
    """A host's call of its model. The answer is the model's outputs, in the host's framework.

    Attributes:
        has_masks: Whether arrays that have a mask come and go as `Masked` pairs.
        weights: The values that the host gives the model in place of its own.
    """

    model: Model
    args: Args
    kwargs: Kwargs
    has_masks: bool = False
    weights: Mapping[str, Array] = MappingProxyType({})


class _Export(threading.local):
    stand_in: Callable[..., Any] | None = None


# While `EXPORT.stand_in` is set, a host only passes it the fields of a `HostCall`, and returns its answer.
EXPORT = _Export()


@contextmanager
def standing_in(answer: Callable[[HostCall], Any] | None) -> Iterator[None]:
    """Send the calls of all hosts on this thread to `answer`. With None, they run as usual."""
    before = EXPORT.stand_in
    EXPORT.stand_in = None if answer is None else lambda *fields, **named: answer(HostCall(*fields, **named))
    try:
        yield
    finally:
        EXPORT.stand_in = before


CANNOT_EXPORT = (
    "this model calls another framework from Python, which an exported graph cannot do. "
    "Write the whole model to one ONNX file with bridges.export(model, path, example)"
)
_EXPORTERS = (
    "keras.src.export.",
    "tensorflow.python.saved_model.save",
    "tensorflow.lite.",
    "tf2onnx.",
    "torch.jit._trace",
    "torch.export.",
    "torch.onnx.",
)


def refuse_other_exporters() -> None:
    """Raise if the caller is being traced for a file. The exporters set no flag, so the stack has to tell."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__", "").startswith(_EXPORTERS):
            raise ExportError(CANNOT_EXPORT)
