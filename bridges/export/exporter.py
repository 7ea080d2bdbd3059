"""What a framework's `export.py` provides."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import onnx_ir as ir

from bridges.arrays.framework import Array
from bridges.export.sizes import Shape
from bridges.models.calls import Call
from bridges.models.shim import Shim

# This is the oldest operator set that torch writes, and the newest that tf2onnx does.
OPSET = 18

FlatFunction = Callable[[Sequence[Array]], list[Array]]


class Argument(NamedTuple):
    """An input of a stage's graph. `shape` has a name in place of the size of each open axis."""

    name: str
    shape: Shape
    example: Array


class Traced(NamedTuple):
    """A stage's graph. `doubtful` has sizes of open axes at which the exporter suspects it to be wrong."""

    model: ir.Model
    doubtful: Sequence[tuple[str, int]] = ()


class Exporter(Protocol):
    def call_guest(self, shim: Shim, call: Call) -> list[Any]:
        """Run the guest's Python code on real or symbolic arrays, and return the leaves of its `Outputs`.

        The guest must be left as it was.
        """

    def to_onnx(self, function: FlatFunction, arguments: Sequence[Argument]) -> Traced:
        """Trace the function into a graph of `OPSET`.

        The graph's inputs have the arguments' names, and unused ones may be missing. Its outputs are in order.
        """


@contextmanager
def silencing(name: str) -> Iterator[None]:
    """Silence an exporter's logger. It reports optimizations that it skipped, and errors that it also raises."""
    logger = logging.getLogger(name)
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)
