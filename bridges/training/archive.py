"""The checkpoint file: safetensors, with a version and a JSON description in its metadata."""

import json
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors
import safetensors.numpy

from bridges.arrays.dtypes import parse_dtype
from bridges.arrays.memory import HostArray
from bridges.errors import ArgumentError, CheckpointError

VERSION = 1

# Dtypes that safetensors' NumPy interface does not read are stored as their bits.
_NATIVE = {"bool", "float16", "float32", "float64", "complex64"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}


def write(
    file: str | os.PathLike[str] | IO[bytes], arrays: Mapping[str, HostArray], description: Mapping[str, Any]
) -> None:
    """A path is replaced in one step, so that a save which is killed leaves the old file whole."""
    recast = {name: array.dtype.name for name, array in arrays.items() if array.dtype.name not in _NATIVE}
    stored = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    for name in recast:
        stored[name] = stored[name][..., None].view("uint8")
    metadata = {"bridges": str(VERSION), "description": json.dumps(description), "dtypes": json.dumps(recast)}
    if not isinstance(file, str | os.PathLike):
        _check_binary(file, "write").write(safetensors.numpy.save(stored, metadata))
        return
    path = Path(file).resolve()
    if path.is_dir():
        raise ArgumentError(f"{file} is a folder. Give the name of a file, such as model.safetensors")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=path.parent) as folder:
        draft, probe = Path(folder, "draft"), Path(folder, "probe")
        safetensors.numpy.save_file(stored, draft, metadata)
        probe.touch()
        shutil.copymode(path if path.exists() else probe, draft)
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        draft.replace(path)


def read(file: str | os.PathLike[str] | IO[bytes]) -> tuple[dict[str, HostArray], dict[str, Any]]:
    if not isinstance(file, str | os.PathLike):
        with tempfile.TemporaryDirectory() as folder:
            with Path(folder, "copy").open("wb") as copy:
                shutil.copyfileobj(_check_binary(file, "read"), copy)
            return _read_path(copy.name, "the file")
    Path(file).open("rb").close()  # for Python's own errors about the path
    return _read_path(os.fspath(file), os.fspath(file))


def _check_binary(file: Any, method: str) -> IO[bytes]:
    if not hasattr(file, method) or hasattr(file, "encoding"):
        raise ArgumentError(
            f"a checkpoint needs a path or a file in binary mode, not a {type(file).__name__}"
        )
    return file  # type: ignore[no-any-return]


def _read_path(path: str, label: str) -> tuple[dict[str, HostArray], dict[str, Any]]:
    try:
        with safetensors.safe_open(path, "numpy") as source:
            metadata = source.metadata() or {}
            _check_version(metadata.get("bridges"), label)
            arrays = {name: source.get_tensor(name) for name in source.keys()}  # noqa: SIM118
        for name, dtype in json.loads(metadata["dtypes"]).items():
            arrays[name] = arrays[name].view(parse_dtype(dtype))[..., 0]
        return arrays, dict(json.loads(metadata["description"]))
    except CheckpointError:
        raise
    except (safetensors.SafetensorError, KeyError, ValueError, TypeError) as error:
        raise CheckpointError(f"{label} {_diagnose(path)} ({error})") from error


def _check_version(version: str | None, label: str) -> None:
    if version is None:
        raise CheckpointError(
            f"{label} is a safetensors file, but not one from bridges.save. Load it with its own framework"
        )
    if version != str(VERSION):
        raise CheckpointError(
            f"{label} has format version {version}, and this release reads {VERSION}. Upgrade bridges"
        )


def _diagnose(path: str) -> str:
    size = os.path.getsize(path)
    with open(path, "rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if size > 8 and file.read(1) != b"{":
            return "is not a checkpoint from bridges.save. Load it with the framework that wrote it"
        file.seek(8)
        try:
            header = json.loads(file.read(min(length, size)))
            ends = {
                name: entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__"
            }
        except (ValueError, KeyError, TypeError, IndexError):
            return "is cut off or damaged in its header. Copy or save it again"
    cut = [name for name in sorted(ends, key=ends.__getitem__) if 8 + length + ends[name] > size]
    return (
        f"is cut off in the entry {cut[0]!r}. Copy or save it again"
        if cut
        else "is damaged. Copy or save it again"
    )
