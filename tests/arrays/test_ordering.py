"""The ordering policy, on doubles. This shows what is asked of the frameworks, not that CUDA works."""

import threading
import time
import weakref

import numpy as np
import pytest

import bridges as br
from bridges.arrays import crossing, dlpack, foreign, ordering
from bridges.arrays.dtypes import STANDARD
from bridges.clashes import gpu_advice
from tests import native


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
        return np.from_dlpack(dlpack.Offer(capsule))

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


def test_memory_still_comes_back_after_a_wait_has_failed(caplog):
    class Broken(Double):
        def waiter(self, device):
            def wait():
                raise Exception("TensorFlow's errors derive from nothing else")

            return wait

    def wait_until(condition):
        deadline = time.monotonic() + 30
        while not condition() and time.monotonic() < deadline:
            time.sleep(0.01)
        assert condition()

    ordering.share_on_gpu(np.arange(3), Double("producer", 7, []), Broken("consumer", 8, []), "cuda:0")
    wait_until(lambda: caplog.records)
    x = np.arange(3)
    memory = weakref.ref(x)
    ordering.share_on_gpu(x, Double("producer", 7, []), Double("consumer", 8, []), "cuda:0")
    del x
    wait_until(lambda: memory() is None)


class OnGpu(Double):
    """It calls host memory a GPU's."""

    dtypes = STANDARD | {np.dtype("bfloat16")}

    def device(self, x):
        return "cuda:0"

    def reaches(self, device):
        return True

    def from_dlpack(self, producer):
        return dlpack.host_view(producer.__dlpack__(stream=self.current), writable=True)

    def duplicate(self, x, dtype, device):
        self.events.append(f"{self.name} copies")
        return x.astype(dtype)


def test_a_framework_that_hides_its_stream_is_never_exported_without_one():
    events = []
    crossing.cross(br.empty(4), OnGpu("producer", None, events), OnGpu("consumer", 8, []))
    assert events == ["export for stream 1", "export for stream 8"]


def test_a_copy_that_lands_on_the_host_is_not_labelled_as_a_gpus():
    class Straying(OnGpu):
        def device(self, array):
            return "cuda:0" if array is x else "cpu"

    x, events = np.arange(4, dtype="int32"), []
    y = crossing.cross(x, Straying("producer", None, []), OnGpu("consumer", 8, events), reason="copy=True")
    assert (y.tolist(), events[0]) == ([0, 1, 2, 3], "consumer copies")


def test_a_foreign_gpu_array_goes_straight_to_the_target_in_bfloat16():
    x, streams = br.empty(4, "bfloat16"), []

    class Producer:
        def __dlpack_device__(self):
            return dlpack.CUDA, 0

        def __dlpack__(self, stream=None):
            streams.append(stream)
            return dlpack.host_capsule(x)

    arrays = foreign.ForeignArrays(named=None, installed=lambda: iter(()))
    y = arrays.held_array(Producer(), OnGpu("consumer", 8, []))
    assert (y.dtype, y.ctypes.data, streams[-1]) == (x.dtype, x.ctypes.data, 8)
    with pytest.raises(br.MissingFrameworkError, match="cuda:0"):
        arrays.plain(Producer())


@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_the_buffers_of_a_callback_are_shared_in_bfloat16(framework):
    jax, arrays = native.need("jax"), br.arrays.registry.arrays_named(framework)

    def double(context, out, x):
        foreign.share_buffer(out, arrays)[...] = foreign.share_buffer(x, arrays) * 2

    x = native.make("jax", np.arange(3).astype("bfloat16"))
    callback = native.need("jax.experimental.buffer_callback").buffer_callback
    assert jax.jit(callback(double, jax.ShapeDtypeStruct(x.shape, x.dtype)))(x).tolist() == [0, 2, 4]


def test_the_report_names_the_remedy_for_xlas_command_buffers():
    [advice] = gpu_advice({"jax": ["cpu", "cuda:0"]}, "")
    assert "XLA_FLAGS=--xla_gpu_enable_command_buffer=" in advice
    assert gpu_advice({"jax": ["cpu"]}, "") == []
    assert gpu_advice({"jax": ["cuda:0"]}, "--xla_gpu_enable_command_buffer=") == []
