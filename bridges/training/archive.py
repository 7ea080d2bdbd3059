"""The checkpoint file: safetensors, with a version, a checksum and a JSON description in its metadata.

The safetensors library holds or maps a whole file, and takes no open one. So this module writes and reads
the layout itself, one tensor at a time: the header's length, the header in JSON, and the tensors' bytes.
"""

import functools
import json
import math
import zlib
from collections.abc import Mapping
from typing import IO, NamedTuple

import numpy as np

from bridges.arrays.dtypes import DType, parse_dtype
from bridges.arrays.memory import HostArray, allocate
from bridges.errors import CheckpointError
from bridges.training.entries import Entry
from bridges.training.files import CHUNK, write_all

VERSION = 2
Description = dict[str, str | int]

# Dtypes that safetensors' NumPy interface does not read are stored as bytes, along one more axis.
_CODES = {
    np.dtype(name): code
    for name, code in (
        {"bool": "BOOL", "complex64": "C64"}
        | {f"float{bits}": f"F{bits}" for bits in (16, 32, 64)}
        | {
            f"{kind}{bits}": f"{kind[0].upper()}{bits}"
            for kind in ("int", "uint")
            for bits in (8, 16, 32, 64)
        }
    ).items()
}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}
_MAX_HEADER = 100_000_000  # This is the limit of safetensors.
_BLANK = "0" * 8  # The checksum is that of the whole file, with this in its own place.


class Archive(NamedTuple):
    version: int
    description: Description
    entries: dict[str, Entry]


def write(file: IO[bytes], entries: Mapping[str, Entry], description: Description) -> None:
    """Write to a file that can seek, since the checksum goes into the header at the end."""
    # With the widest dtypes first, every tensor is aligned.
    names = sorted(entries, key=lambda name: (-entries[name].dtype.itemsize, name))
    header = _header({name: entries[name] for name in names}, description)
    start, checksum = file.tell(), zlib.crc32(header)
    write_all(file, header)
    for name in names:
        data = _bytes_of(entries[name].read())
        for offset in range(0, len(data), CHUNK):
            # The copy keeps the file whole if another thread updates running statistics meanwhile.
            chunk = bytes(data[offset : offset + CHUNK])
            checksum = zlib.crc32(chunk, checksum)
            write_all(file, chunk)
        del data
    end = file.tell()
    file.seek(start + header.index(_BLANK.encode()))
    write_all(file, f"{checksum:08x}".encode())
    file.seek(end)


def _header(entries: Mapping[str, Entry], description: Description) -> bytes:
    tensors, recast, end = {}, {}, 0
    for name, (shape, dtype, _) in entries.items():
        start, end = end, end + math.prod(shape) * dtype.itemsize
        if dtype not in _CODES:
            recast[name], shape = dtype.name, (*shape, dtype.itemsize)
        tensors[name] = {"dtype": _CODES.get(dtype, "U8"), "shape": shape, "data_offsets": (start, end)}
    metadata = {
        "bridges": str(VERSION),
        "checksum": _BLANK,
        "description": json.dumps(description),
        "dtypes": json.dumps(recast),
    }
    text = json.dumps({"__metadata__": metadata, **tensors}, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _bytes_of(array: HostArray) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def read(file: IO[bytes], label: str) -> Archive:
    """Check the whole of a file that can seek. Its entries can be read for as long as it stays open."""
    try:
        return _read(file)
    except CheckpointError as error:
        raise CheckpointError(f"{label} {error}") from None
    except (KeyError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise _damaged(f"{label} is cut off or damaged in its header") from error


def _read(file: IO[bytes]) -> Archive:
    start = file.tell()
    size = file.seek(0, 2) - start
    file.seek(start)
    header = file.read(9)
    if size > 8 and header[8:] != b"{":
        raise CheckpointError(
            "is not a checkpoint from bridges.save. Load it with the framework that wrote it"
        )
    length = int.from_bytes(header[:8], "little")
    if not 2 <= length <= min(size - 8, _MAX_HEADER):
        raise _damaged("is cut off or damaged in its header")
    header += file.read(length - 1)
    tensors = json.loads(header[8:])
    metadata = tensors.pop("__metadata__", None) or {}
    version = _version(metadata)
    recast, entries, end = json.loads(metadata["dtypes"]), {}, 0
    for name in sorted(tensors, key=lambda name: tensors[name]["data_offsets"]):
        shape, dtype = tuple(tensors[name]["shape"]), _DTYPES[tensors[name]["dtype"]]
        if name in recast:
            shape, dtype = shape[:-1], parse_dtype(recast[name])
        offset, end = end, end + math.prod(shape) * dtype.itemsize
        if tensors[name]["data_offsets"] != [offset, end] or dtype.hasobject:
            raise _damaged(f"is damaged in the entry {name!r}")
        if len(header) + end > size:
            raise _damaged(f"is cut off in the entry {name!r}")
        fetch = functools.partial(_fetch, file, start + len(header) + offset, shape, dtype)
        entries[name] = Entry(shape, dtype, fetch)
    if len(header) + end < size:
        raise _damaged("is damaged: it goes on after its last entry")
    if version > 1:
        _verify(file, header, metadata["checksum"])
    return Archive(version, dict(json.loads(metadata["description"])), entries)


def _version(metadata: Mapping[str, str]) -> int:
    version = metadata.get("bridges")
    if version is None:
        raise CheckpointError(
            "is a safetensors file, but not one from bridges.save. Load it with its own framework"
        )
    if version not in ("1", "2"):
        raise CheckpointError(
            f"has format version {version}, and this release reads up to {VERSION}. Upgrade bridges"
        )
    if ("checksum" in metadata) == (version == "1"):
        raise _damaged(f"is damaged: its header is not that of format version {version}")
    return int(version)


def _verify(file: IO[bytes], header: bytes, expected: str) -> None:
    checksum = zlib.crc32(header.replace(f'"{expected}"'.encode(), f'"{_BLANK}"'.encode(), 1))
    while chunk := file.read(CHUNK):
        checksum = zlib.crc32(chunk, checksum)
    if f"{checksum:08x}" != expected:
        raise _damaged("is damaged: its checksum does not match")


def _fetch(file: IO[bytes], position: int, shape: tuple[int, ...], dtype: DType) -> HostArray:
    array = allocate(shape, dtype)
    file.seek(position)
    rest = _bytes_of(array)
    while rest:
        count = file.readinto(rest)  # type: ignore[attr-defined]
        if not count:
            raise _damaged("the checkpoint was cut off while it was read")
        rest = rest[count:]
    return array


def _damaged(problem: str) -> CheckpointError:
    return CheckpointError(f"{problem}. Copy or save it again")
