"""The whole policy for sharing GPU memory without a race.

Reading: the consumer must not start before the producer's queued work is done. On one stream that
holds by itself. Otherwise the consumer hands its stream to the producer, which makes it wait. Only
if the consumer hands over none (TensorFlow) does the host wait.

Freeing: the producer's pool must not reuse the memory while the consumer's queued kernels read it.
On one stream that too holds by itself. Otherwise the memory is lent: when the consumer lets go, a
background thread waits for the consumer's stream, and only then gives it back.
"""

import atexit
import collections
import contextlib
import functools
import queue
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from bridges.arrays import dlpack
from bridges.arrays.devices import gpu_index
from bridges.arrays.framework import Array, Arrays

# A host that runs far ahead of the GPU would otherwise pile up loans until memory runs out.
MAX_PENDING_BYTES = 2**31
# Loans that end within this many seconds share one wait.
GATHERING = 0.005

_Waiter = Callable[[], object]
_ended: collections.deque[tuple[_Waiter, dlpack.Capsule]] = collections.deque()
_wake: queue.SimpleQueue[bool] = queue.SimpleQueue()  # it may be filled from `__del__`; False ends the thread
_settling = threading.Lock()
_pending_bytes = 0  # only a guide, so updates may race


def share_on_gpu(x: Array, source: Arrays, target: Arrays, device: str) -> Array:
    """Return an array of `target` over the memory of `x`, which its framework has said is on `device`."""
    stream = target.stream(device)
    if stream is not None and stream == source.stream(device):
        return target.from_capsule(source.capsule(x))
    if not target.takes_stream:
        source.finish(x, device)
    _start_collector()
    if _pending_bytes > MAX_PENDING_BYTES:
        settle()
    lender = _Lender(x, source, device, target.waiter(device))
    if stream is None:
        return target.from_dlpack(lender)
    return target.from_capsule(lender.__dlpack__(stream=stream))


def settle() -> None:
    """Wait until all memory that consumers have let go of is back with its producer."""
    global _pending_bytes
    with _settling:
        loans = [_ended.popleft() for _ in range(len(_ended))]
        _pending_bytes = 0
        # The stack runs every wait, even if one raises, and only then lets the memory go.
        with contextlib.ExitStack() as waits:
            waits.callback(loans.clear)
            for wait in {wait for wait, _ in loans}:
                waits.callback(wait)


class _Lender:
    __slots__ = ("device", "source", "wait_for_consumer", "x")

    def __init__(self, x: Array, source: Arrays, device: str, wait_for_consumer: _Waiter) -> None:
        self.x, self.source, self.device, self.wait_for_consumer = x, source, device, wait_for_consumer

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, gpu_index(self.device)

    def __dlpack__(self, *, stream: int | None = None, **options: object) -> dlpack.Capsule:
        capsule = self.source.capsule(self.x, stream or dlpack.DEFAULT_STREAM)
        loan = _Loan(1, np.uint8)
        loan.terms = capsule, self.wait_for_consumer
        return dlpack.reissue(capsule, loan)


class _Loan(np.ndarray[Any, Any]):
    """An array only so that NumPy can export it: the consumer's deleter then drops it."""

    terms: tuple[dlpack.Capsule, _Waiter]

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        global _pending_bytes
        if is_finalizing():  # this module's names may be gone
            return
        capsule, wait_for_consumer = self.terms
        _pending_bytes += dlpack.nbytes_of(capsule)
        _ended.append((wait_for_consumer, capsule))
        if _wake.empty():
            _wake.put(True)


@functools.cache
def _start_collector() -> None:
    collector = threading.Thread(target=_collect, name="bridges-gpu-loans", daemon=True)
    collector.start()
    # A thread that is inside a framework when the interpreter ends aborts the process.
    atexit.register(collector.join)
    atexit.register(_wake.put, False)


def _collect() -> None:
    while _wake.get():
        time.sleep(GATHERING)
        try:
            settle()
        # A kernel has failed, and the program's own next call meets the same error. TensorFlow's
        # errors derive straight from Exception.
        except Exception:
            import logging  # slow to import, and rarely needed

            logging.getLogger("bridges").exception("could not wait for a GPU stream")
