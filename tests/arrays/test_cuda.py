"""Races, and the kinds of memory that only a GPU has."""

import contextlib
import functools
import gc

import numpy as np
import pytest

import bridges as br
from bridges.arrays import crossing, dlpack, ordering
from tests import native
from tests.native import ON_GPU, need

pytestmark = pytest.mark.cuda
SIZE = 2**22
PAIRS = [(a, b) for a in ON_GPU for b in ON_GPU if a != b]


def side_stream(framework):
    if framework == "torch":
        return need("torch").cuda.stream(need("torch").cuda.Stream())
    return need("cupy").cuda.Stream(non_blocking=True) if framework == "cupy" else contextlib.nullcontext()


def slowly_add_one(x):
    """Queue about 0.1 s of work, and only then read `x`."""
    framework = native.framework_of(x)
    if framework == "jax":
        return jax_slowly_add_one()(x)
    if framework == "tensorflow":
        tf = need("tensorflow")
        zeros = tf.zeros((8192, 8192))
        for _ in range(5):
            zeros = zeros @ zeros
        return x + (zeros[0, 0] + 1)
    torch = need("torch")
    stream = need("cupy").cuda.get_current_stream().ptr if framework == "cupy" else None
    with torch.cuda.stream(torch.cuda.ExternalStream(stream)) if stream else contextlib.nullcontext():
        torch.cuda._sleep(200_000_000)
    return x + 1


@functools.cache
def jax_slowly_add_one():
    jax = need("jax")

    def work(x):
        square = jax.numpy.full((8192, 8192), x[0] * 0)
        for _ in range(5):
            square = square @ square
        return x + (square.sum() + 1)

    # XLA cannot replay a recorded copy on memory from another allocator; see docs/gpu.md.
    return jax.jit(work, compiler_options={"xla_gpu_enable_command_buffer": ""})


def zeros(framework):
    x = native.make(framework, np.zeros(SIZE, "float32"), "cuda:0")
    native.read(x)
    return x


def without_ordering(monkeypatch):
    def share_bare(x, source, target, device):
        return target.from_dlpack(dlpack.Offer(source.capsule(x)))

    monkeypatch.setattr(crossing, "share_on_gpu", share_bare)


def read_race_is_won(source, target):
    with side_stream(source), side_stream(target):
        native.read(zeros(target) + 0)
        fill = [zeros(source) for _ in range(3)]  # what the pool hands out next holds zeros
        x = fill.pop()
        native.read(slowly_add_one(x - 1))
        del fill
        y = br.convert(slowly_add_one(x + 41), target) + 0
        return bool((native.read(y) == 42).all())


def free_race_is_won(source, target):
    with side_stream(source), side_stream(target):
        native.read(slowly_add_one(zeros(target)))
        seed = zeros(source)
        native.read([seed + 7 for _ in range(8)][-1])  # the pool then needs no new, synchronising allocation
        x = seed + 41
        native.read(x[:1])
        y = slowly_add_one(br.convert(x, target))
        del x
        gc.collect(0)
        litter = [seed + 7 for _ in range(6)]
        won = bool((native.read(y) == 42).all())
        del litter
        return won


@pytest.mark.parametrize(("source", "target"), PAIRS)
@pytest.mark.parametrize("race_is_won", [read_race_is_won, free_race_is_won])
def test_no_race(race_is_won, source, target):
    need(source), need(target)
    assert all(race_is_won(source, target) for _ in range(3))


@pytest.mark.parametrize(("source", "target"), [("torch", "cupy"), ("cupy", "torch"), ("torch", "jax")])
@pytest.mark.parametrize("race_is_won", [read_race_is_won, free_race_is_won])
def test_the_race_is_lost_without_the_ordering(race_is_won, source, target, monkeypatch):
    need(source), need(target)
    without_ordering(monkeypatch)
    assert not all(race_is_won(source, target) for _ in range(3))


@pytest.mark.parametrize(("source", "target"), [pair for pair in PAIRS if "tensorflow" not in pair])
def test_the_host_does_not_wait(source, target):
    torch = need("torch")
    with side_stream(source), side_stream(target):
        x = zeros(source)
        native.read(br.convert(slowly_add_one(x), target))
        pending = slowly_add_one(x)
        y = br.convert(pending, target)
        if source == "jax":
            assert not pending.is_ready()
        elif source == "cupy":
            assert not need("cupy").cuda.get_current_stream().done
        else:
            assert not torch.cuda.current_stream().query()
        assert native.read(y).all()


@pytest.mark.parametrize("target", ["cupy", "jax", "tensorflow"])
def test_lent_memory_comes_back(target):
    torch = need("torch")
    need(target)
    gc.collect()
    ordering.settle()
    before = torch.cuda.memory_allocated()
    with side_stream(target):
        for _ in range(2000):
            br.convert(torch.ones(2**18, device="cuda"), target)
    gc.collect()
    ordering.settle()
    assert torch.cuda.memory_allocated() == before


@pytest.mark.parametrize("target", ON_GPU)
def test_managed_memory_and_the_cuda_array_interface(target):
    cupy = need("cupy")
    need(target)
    managed = cupy.ndarray(16, "float32", cupy.cuda.malloc_managed(64))
    managed[:] = 3

    class Foreign:
        owner = cupy.full(16, 3, "float32")
        __cuda_array_interface__ = owner.__cuda_array_interface__

    for x, start in ((managed, managed.data.ptr), (Foreign(), Foreign.owner.data.ptr)):
        y = br.convert(x, target)
        assert (native.address(y), native.read(y * 2).tolist()) == (start, [6] * 16)


@pytest.mark.parametrize("target", ["numpy", "jax", "tensorflow"])
def test_pinned_memory_is_host_memory(target):
    need(target)
    x = need("torch").ones(16).pin_memory()
    y = br.convert(x, target)
    assert (native.address(y), native.device_of(y)) == (x.data_ptr(), "cpu")


@pytest.mark.parametrize("target", ON_GPU)
def test_an_upload_has_read_pinned_memory_when_it_returns(target):
    need(target)
    x = need("torch").ones(SIZE).pin_memory()
    slowly_add_one(zeros(target))
    y = br.convert(x, target, device="cuda")
    x.zero_()
    assert native.read(y).all()


def test_cupys_per_thread_stream():
    cupy = need("cupy")
    with cupy.cuda.Stream.ptds:
        y = br.to_cupy(slowly_add_one(zeros("torch")))
        assert native.read(br.to_torch(y + 1) == 2).all()


def test_narrowing_is_checked_on_the_gpu():
    need("jax")
    for source in ("torch", "cupy"):
        assert br.to_jax(native.make(source, [1, 2**31 - 1], "cuda:0")).tolist() == [1, 2**31 - 1]
        with pytest.raises(br.OutOfRangeError):
            br.to_jax(native.make(source, [1, 2**31], "cuda:0"))


def test_device_objects():
    torch, cupy, jax = need("torch"), need("cupy"), need("jax")
    for device in ("cuda", "gpu:0", torch.device("cuda"), cupy.cuda.Device(0), jax.devices("cuda")[0]):
        assert br.to_torch(np.ones(2), device=device).is_cuda
    assert native.framework_of(br.to_cupy(np.ones(2))) == "cupy"
    assert br.to_numpy(cupy.ones(2)).tolist() == [1, 1]


def test_share_gpu_memory():
    need("cupy"), need("jax")
    start = """
        import os
        del os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"]
        import bridges as br, cupy, jax, torch
    """
    native.run_python(
        start
        + """
        br.share_gpu_memory()
        jax.numpy.ones(2).block_until_ready()
        assert jax.devices()[0].memory_stats()["pool_bytes"] < 2**28
        x = cupy.ones(2**20, "float32")
        assert torch.cuda.memory_allocated() == 2**22 and float(x.sum()) == 2**20
        del x
        assert torch.cuda.memory_allocated() == 0
    """
    )
    late = native.run_python(
        start
        + """
        os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.05"
        jax.numpy.ones(2)
        br.share_gpu_memory()
    """,
        check=False,
    )
    assert "DeviceError: jax has already set up its GPU memory" in late.stderr


@pytest.mark.parametrize("dtype", ["bool", "int16", "int32", "complex64"])
@pytest.mark.parametrize("target", ["torch", "jax"])
def test_a_copy_out_of_tensorflow_stays_on_the_gpu(target, dtype):
    """TensorFlow's own copy of these dtypes lands on the host."""
    need("tensorflow"), need(target)
    values = np.ones(64, dtype)
    y = br.convert(br.to_tensorflow(native.make("torch", values, "cuda:0")), target, copy=True)
    assert (native.device_of(y), native.read(y).tolist()) == ("cuda:0", values.tolist())
