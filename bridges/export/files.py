"""Writes an ONNX model, and puts it in place of an earlier one."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx_ir as ir

from bridges.interrupts import uninterrupted

# An ONNX file can hold 2 GiB. Well before that, writing and loading it costs several copies of the weights.
MAX_EMBEDDED_BYTES = 2**30


def write(model: ir.Model, path: Path) -> None:
    """Write the model, with its weights in a second file if they are large."""
    weights = (value.const_value for graph in model.graphs() for value in graph.initializers.values())
    is_large = sum(weight.nbytes for weight in weights if weight is not None) > MAX_EMBEDDED_BYTES
    ir.save(model, path, format="protobuf", external_data=_data_file(path).name if is_large else None)


@contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """Yield the path of a draft, which replaces `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".exporting-", dir=path.parent) as folder:
        draft = Path(folder, path.name)  # The file refers to its weights by name.
        yield draft
        for written in Path(folder).iterdir():
            with written.open("rb+") as file:
                os.fsync(file.fileno())
            if path.exists():
                shutil.copymode(path, written)
        uninterrupted(_replace, draft, path)


def _replace(draft: Path, path: Path) -> None:
    if _data_file(draft).exists():
        if _data_file(path).is_file():
            path.unlink(missing_ok=True)  # The old graph must never be found beside the new weights.
        _data_file(draft).replace(_data_file(path))
    draft.replace(path)


def _data_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")
