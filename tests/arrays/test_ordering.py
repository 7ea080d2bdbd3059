"""The ordering policy, on doubles. This shows what is asked of the frameworks, not that CUDA works."""

import threading
import time
import weakref

import numpy as np
import pytest

import bridges as br
from bridges.arrays import ordering


class Double(br.Arrays):
    def __init__(self, name, stream, events, takes_stream=True):
        self.name, self.current, self.events, self.takes_stream = name, stream, events, takes_stream
        self.idle = threading.Event()
        self.idle.set()

    def dtype(self, x):
        return x.dtype

    def stream(self, device):
        return self.current

    def capsule(self, x, stream=None):
        self.events.append(f"export for stream {stream}")
        return x.__dlpack__()

    def from_dlpack(self, producer):
        capsule = producer.__dlpack__(stream=self.current if self.takes_stream else None)
        return np.from_dlpack(br.arrays.dlpack.Offer(capsule))

    def waiter(self, device):
        def wait():
            self.idle.wait()
            is_host = threading.current_thread().name != "bridges-gpu-loans"
            self.events.append(f"{'host' if is_host else 'collector'} waits for {self.name}")

        return wait


@pytest.mark.parametrize(
    ("produced_on", "consumed_on", "takes_stream", "expected"),
    [
        (7, 7, True, ["export for stream None"]),
        (7, 8, True, ["export for stream 8", "collector waits for consumer"]),
        (None, None, True, ["export for stream 1", "collector waits for consumer"]),
        (7, None, False, ["host waits for producer", "export for stream 1", "collector waits for consumer"]),
    ],
)
def test_who_waits_for_whom(produced_on, consumed_on, takes_stream, expected):
    events = []
    source, target = (
        Double("producer", produced_on, events),
        Double("consumer", consumed_on, events, takes_stream),
    )
    assert ordering.share_on_gpu(np.arange(3), source, target, "cuda:0").tolist() == [0, 1, 2]
    deadline = time.monotonic() + 30
    while len(events) < len(expected) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert events == expected


def test_memory_is_kept_until_the_consumers_stream_is_done():
    source, target = Double("producer", 7, []), Double("consumer", 8, [])
    target.idle.clear()
    x = np.arange(3)
    memory = weakref.ref(x)
    y = ordering.share_on_gpu(x, source, target, "cuda:0")
    del x, y
    assert memory() is not None
    target.idle.set()
    ordering.settle()
    assert memory() is None
