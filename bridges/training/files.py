"""Turns a path, or any binary stream, into a file that can seek."""

import errno
import io
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from bridges.errors import ArgumentError

File = str | os.PathLike[str] | IO[bytes]

CHUNK = 2**19  # So many bytes stay in the processor's cache between a copy and a checksum.
_IN_MEMORY = 2**24


def scratch_file() -> IO[bytes]:
    """Return a temporary file, which stays in memory while it is small."""
    return tempfile.SpooledTemporaryFile(_IN_MEMORY)


@contextmanager
def writing(file: File) -> Iterator[IO[bytes]]:
    """Open `file` for a save. A path is replaced in one step, so a killed save leaves the old file whole."""
    if not isinstance(file, str | os.PathLike):
        _check_binary(file, "write")
        if _is_ordinary(file) and "a" not in getattr(file, "mode", ""):
            yield file
        else:
            with scratch_file() as draft:
                yield draft
                draft.seek(0)
                _copy(draft, file)
        if hasattr(file, "flush"):  # A full disk may show only now.
            file.flush()
    elif os.path.isdir(file):
        raise ArgumentError(f"{file} is a folder. Give the name of a file, such as model.safetensors")
    elif os.path.exists(file) and not os.path.isfile(file):  # A pipe or a device must not be replaced.
        with open(file, "wb") as stream, writing(stream) as draft:
            yield draft
    else:
        with _replacing(Path(file).resolve()) as draft:
            yield draft


@contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".saving-{os.urandom(8).hex()}")
    try:
        with draft.open("xb") as file:
            if path.exists():
                shutil.copymode(path, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def reading(file: File) -> Iterator[IO[bytes]]:
    """Open `file` for a load, which reads it twice: once to check it, and once to use it."""
    if isinstance(file, str | os.PathLike):
        with open(file, "rb") as stream, reading(stream) as source:
            yield source
        return
    _check_binary(file, "read")
    if _is_ordinary(file):
        yield file
        file.seek(0, os.SEEK_END)
        return
    with scratch_file() as copy:
        _copy(file, copy)
        copy.seek(0)
        yield copy


def write_all(file: IO[bytes], data: bytes) -> None:
    """Write all of `data`, although an unbuffered file may take only a part at a time."""
    while data:
        count: int | None = file.write(data)
        if count is None and not isinstance(file, io.RawIOBase):  # Many hand-written streams return nothing.
            return
        if not count:
            raise OSError(errno.EIO, "the file took only a part of the checkpoint")
        data = data[count:]


def _copy(source: IO[bytes], target: IO[bytes]) -> None:
    while chunk := source.read(CHUNK):
        write_all(target, chunk)


def _is_ordinary(file: IO[bytes]) -> bool:
    """Tell a file on a disk or in memory from streams that cannot seek, or may differ when read again."""
    raw = file.raw if type(file) in (io.BufferedReader, io.BufferedWriter, io.BufferedRandom) else file  # type: ignore[attr-defined]
    return type(raw) is io.BytesIO or (
        type(raw) is io.FileIO and stat.S_ISREG(os.fstat(raw.fileno()).st_mode)
    )


def _check_binary(file: object, method: str) -> None:
    if not hasattr(file, method) or isinstance(file, io.TextIOBase) or getattr(file, "encoding", None):
        raise ArgumentError(
            f"a checkpoint needs a path or a file in binary mode, not a {type(file).__name__}"
        )
