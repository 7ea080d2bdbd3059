import _thread
import threading

import numpy as np
import pytest

import bridges as br
from tests import native
from tests.native import ON_HOST, need


@pytest.mark.parametrize(("source", "target", "device"), native.pairs())
def test_a_write_shows_through_a_shared_result_and_not_through_a_copy(source, target, device):
    native.need(target)
    x = native.make(source, np.zeros(8, "float32"), device)
    shared, copied = br.convert(x, target), br.convert(x, target, copy=True)
    assert native.address(shared) == native.address(x) != native.address(copied)
    if source in native.MUTABLE:
        x[0] = 5.0
        assert (native.read(x)[0], native.read(shared)[0], native.read(copied)[0]) == (5, 5, 0)


@pytest.mark.parametrize(("target", "device"), native.places())
def test_an_array_as_the_target_stands_for_its_framework_and_device(target, device):
    y = br.convert(np.arange(3, dtype="int16"), native.make(target, np.ones(1, "float32"), device))
    assert (native.framework_of(y), native.device_of(y), native.dtype_of(y)) == (target, device, "int16")


@pytest.mark.parametrize("target", ON_HOST)
@pytest.mark.parametrize("shape", [5, (3, 7), (), (2**20,)])
def test_empty_is_shared_with_every_framework(target, shape):
    x = br.empty(shape, "bfloat16")
    assert native.address(br.convert(x, target, copy=False)) == x.ctypes.data


def test_dtypes_in_every_spelling():
    modules = [need(name) for name in ("torch", "tensorflow", "jax.numpy", "paddle")]
    for name in ("float16", "bfloat16", "int32", "bool"):
        for dtype in (name, np.dtype(name), *(getattr(module, name) for module in modules)):
            assert br.to_numpy(np.ones(2), dtype=dtype).dtype == name


def test_devices_in_every_spelling():
    torch, tf, jax, paddle = (need(name) for name in ON_HOST[1:])
    spellings = [
        "cpu",
        "CPU:0",
        "/device:CPU:0",
        torch.device("cpu"),
        jax.devices("cpu")[0],
        paddle.CPUPlace(),
    ]
    spellings += [
        tf.config.list_logical_devices("CPU")[0],
        tf.DeviceSpec(device_type="CPU"),
        tf.ones(1).device,
    ]
    x = br.empty(4)
    for device in spellings:
        assert br.to_torch(x, device=device).data_ptr() == x.ctypes.data


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([300], "uint8"),
        ([-1], "uint32"),
        ([np.nan], "int32"),
        ([7e4], "float16"),
        ([np.inf], "float8_e4m3fn"),
    ],
)
def test_a_cast_that_would_change_a_value_beyond_rounding_raises(values, dtype):
    with pytest.raises(br.OutOfRangeError, match=dtype):
        br.to_torch(np.array(values), dtype=dtype)


def test_the_log_says_what_was_copied_and_why():
    x = br.empty((4, 4))
    with br.record_transfers() as log:
        br.to_torch([x, x, x[::-1], "text"])
    br.to_torch(x)
    assert log == [br.Transfer("numpy", "torch", 64, False, None)] * 2 + [
        br.Transfer("numpy", "torch", 64, True, "negative strides")
    ]
    assert str(log).splitlines() == [
        "crossing        count  size   memory",
        "numpy -> torch  2      128 B  shared",
        "numpy -> torch  1      64 B   copied: negative strides",
        "2 shared, 1 copied",
    ]


def test_the_log_sees_what_a_frameworks_own_thread_does():
    x, done = br.empty(4), threading.Event()
    with br.record_transfers() as log:
        _thread.start_new_thread(lambda: (br.to_torch(x), done.set()), ())  # `threading` does not know it.
        assert done.wait(30)
    assert len(log) == 1


def test_a_release_below_the_floor_is_refused():
    framework = br.Framework("old", "bridges.frameworks.numpy", ("numpy",), "old-bridge", oldest="99.1")
    with pytest.raises(br.MissingFrameworkError, match=r"needs old 99\.1 or newer.*--upgrade"):
        framework.load("arrays")


def test_logs_nest_and_belong_to_their_thread():
    x = br.empty(4)
    with br.record_transfers() as outer:
        other = threading.Thread(target=br.to_torch, args=(x,))
        other.start()
        other.join()
        with br.record_transfers() as inner:
            br.to_torch(x)
        br.to_torch(x)
    assert (len(outer), len(inner)) == (2, 1)


@pytest.mark.parametrize("source", ["numpy", "torch", "tensorflow"])
@pytest.mark.parametrize(("dtype", "largest"), [("float32", 3.4e38), ("float16", 65519.0)])
@pytest.mark.parametrize("size", [4, 100_003])
def test_a_float_that_overflows_is_found_wherever_it_is(source, dtype, largest, size):
    values = np.resize([np.inf, np.nan, largest, 1e-300], size)
    with np.errstate(under="ignore"):
        np.testing.assert_array_equal(
            br.to_numpy(br.convert(values, source), dtype=dtype), values.astype(dtype)
        )
    for index in (0, size // 2, -1):
        wrong = values.copy()
        wrong[index] = -1.01 * largest
        for x in (br.convert(wrong, source), np.repeat(wrong, 2)[::2]):
            with pytest.raises(br.OutOfRangeError, match="does not fit"):
                br.to_jax(x, dtype=dtype)
