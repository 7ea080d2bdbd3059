"""Devices are plain strings inside: "cpu", "cuda:0", "mps"."""

import re
from typing import Any

from bridges.arrays.framework import Arrays
from bridges.errors import ArgumentError, DeviceError

_NAME = re.compile(r"(?:(?:/\w+:\w+)*/(?:device:)?)?(cpu|cuda|gpu|mps)(?::(\d+))?", re.IGNORECASE)
# How the frameworks print their device objects: "cuda:0", "<CUDA Device 0>", "Place(gpu:0)", "TFRT_CPU_0".
_PRINTED = re.compile(r"(cpu|cuda|gpu|mps)(?:(?::|_| Device )(\d+))?", re.IGNORECASE)


def parse_device(device: Any) -> str:
    """Read a name or a framework's device object. A GPU with no index stays "cuda"."""
    if isinstance(device, str):
        match = _NAME.fullmatch(device)
    elif re.search("Device|device|Place", type(device).__name__):
        match = _PRINTED.search(getattr(device, "to_string", device.__str__)())
    else:
        match = None
    if match is None:
        raise ArgumentError(f"unknown device {device!r}. Use 'cpu', 'cuda', 'cuda:1' or 'mps'")
    kind, index = match[1].lower(), match[2]
    if kind in ("cpu", "mps"):
        return kind
    return "cuda" if index is None else f"cuda:{int(index)}"


def gpu_index(device: str) -> int:
    return int(device[len("cuda:") :])


def is_gpu(device: str) -> bool:
    return device.startswith("cuda")


def choose_device(arrays: Arrays, asked: str | None, current: str) -> str:
    """Where data that is on `current` goes in `arrays`. Raises if it cannot go where it was asked to."""
    if asked is None:
        return arrays.home(current)
    if asked == "cuda":
        asked = current if is_gpu(current) else arrays.current_gpu()
    if not arrays.reaches(asked):
        raise DeviceError(
            f"{arrays.name} cannot use {asked} here: there is no such device, or this build of "
            f"{arrays.name} does not support it. Leave device= out, or run `python -m bridges` to see "
            "which devices each framework finds"
        )
    return asked
