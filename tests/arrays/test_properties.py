"""dtype x shape x view x pair x copy, against each framework's own constructors and readers."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import bridges as br
from tests import native

COMMON = ["bool", "int8", "int16", "int32", "int64", "uint8", "float16", "float32", "float64", "bfloat16"]
COMMON += ["complex64", "complex128"]
UNSIGNED = ["uint16", "uint32", "uint64"]
FLOAT8 = ["float8_e4m3fn", "float8_e5m2"]
HOLDS = dict.fromkeys(["numpy", "torch", "tensorflow", "jax"], COMMON + UNSIGNED + FLOAT8) | {
    "paddle": COMMON + FLOAT8,
    "cupy": COMMON + UNSIGNED,
}
NARROWED = {"int64": "int32", "uint64": "uint32", "float64": "float32", "complex128": "complex64"}

# Each takes an array of NumPy, CuPy, torch or Paddle, or one of the others if it is only an index.
VIEWS = {
    "whole": lambda x: x,
    "offset": lambda x: x[1:],
    "stepped": lambda x: x[::2],
    "column": lambda x: x[..., :1],
    "transposed": lambda x: x.T,
    "reversed": lambda x: x[::-1],
    "read-only": lambda x: np.broadcast_to(x, x.shape),
    "broadcast": lambda x: np.broadcast_to(x, (2, *x.shape)),
    "big-endian": lambda x: x.astype(x.dtype.newbyteorder(">")),
    "odd address": lambda x: np.ndarray(x.shape, x.dtype, bytearray(b"\0" + x.tobytes()), 1),
    "field": lambda x: np.rec.fromarrays([x, np.zeros(x.shape, "int8")]).f0,
    "expanded": lambda x: x.expand(2, *x.shape),
    "conjugate": lambda x: x.conj(),
    "negated": lambda x: x.conj().imag,
}
REFERENCES = VIEWS | {"expanded": VIEWS["broadcast"]}
SLICES = ["whole", "offset", "stepped", "column"]
VIEWS_OF = {
    "numpy": [
        *SLICES,
        "transposed",
        "reversed",
        "read-only",
        "broadcast",
        "big-endian",
        "odd address",
        "field",
    ],
    "torch": [*SLICES, "transposed", "expanded", "conjugate", "negated"],
    "paddle": [*SLICES, "transposed"],
    "cupy": [*SLICES, "transposed", "reversed"],
    "tensorflow": ["whole", "offset"],
    "jax": ["whole"],
}


def sample(shape, dtype):
    values = np.random.default_rng(0).integers(0, 8, shape)
    if dtype.startswith("complex"):
        values = values + 1j * (values + 1)
    return np.asarray(values if dtype.startswith(("u", "bool")) else values - 3).astype(dtype)


def applies(view, source, shape, dtype):
    if view in ("conjugate", "negated"):
        return dtype.startswith("complex")
    if view in ("big-endian", "field"):
        return dtype not in ("bfloat16", *FLOAT8) and bool(shape)
    if view == "transposed" and (len(shape) != 2):
        return False
    if source in ("paddle", "tensorflow") and view != "whole" and (dtype in FLOAT8 or 0 in shape):
        return False
    return bool(shape) or view in ("whole", "read-only", "broadcast", "expanded")


@pytest.mark.parametrize(("source", "target", "device"), native.pairs())
@settings(max_examples=200)
@given(data=st.data())
def test_values_survive_and_copy_is_honoured(source, target, device, data):
    native.need(target)
    dtype = data.draw(st.sampled_from([d for d in HOLDS[source] if source != "jax" or d not in NARROWED]))
    shape = data.draw(st.sampled_from([(), (1,), (0,), (37,), (5, 3), (1, 4), (3, 0), (2, 3, 17)]))
    view = data.draw(st.sampled_from(VIEWS_OF[source]))
    copy = data.draw(st.sampled_from([None, False, True]))
    assume(applies(view, source, shape, dtype))
    x = VIEWS[view](native.make(source, sample(shape, dtype), device))
    expected = np.asarray(REFERENCES[view](sample(shape, dtype)))
    name = expected.dtype.name

    if name not in HOLDS[target]:
        with pytest.raises(br.UnsupportedArrayError, match=name):
            br.convert(x, target, copy=copy)
        return
    with br.record_transfers() as log:
        logged = br.convert(x, target)
    assert len(log) == (source != target)
    needs_copy = bool(log.copies)
    if copy is False and needs_copy:
        with pytest.raises(br.CopyRequiredError, match=log[0].reason):
            br.convert(x, target, copy=False)
        return

    # With no log open, the shortcuts are in play.
    for y, copied in ((logged, needs_copy), (br.convert(x, target, copy=copy), needs_copy or bool(copy))):
        assert native.framework_of(y) == target
        assert native.dtype_of(y).name == (NARROWED.get(name, name) if target == "jax" else name)
        assert tuple(y.shape) == expected.shape
        assert native.device_of(y) == native.device_of(x)
        np.testing.assert_array_equal(
            native.read(native.compute(y)).astype(complex), expected.astype(complex)
        )
        if expected.size:
            assert (native.address(y) != native.address(x)) == copied


@pytest.mark.parametrize(("source", "target", "device"), native.pairs())
@settings(max_examples=60)
@given(data=st.data())
def test_a_cast_is_one_copy(source, target, device, data):
    native.need(target)
    real = ["bool", "int8", "int32", "uint8", "float16", "float32", "bfloat16"]
    have, want = data.draw(st.sampled_from(real)), data.draw(st.sampled_from([*real, "float64", "complex64"]))
    view = data.draw(st.sampled_from([v for v in VIEWS_OF[source] if v in (*SLICES, "transposed")]))
    assume(have != want)
    values = abs(sample((4, 5), have).astype("float32")).astype(have)
    x = VIEWS[view](native.make(source, values, device))
    with br.record_transfers() as log:
        y = br.convert(x, target, dtype=want)
    want = NARROWED.get(want, want) if target == "jax" else want
    assert native.dtype_of(y) == want
    assert len(log.copies) == (have != want) or view != "whole"
    assert len(log.copies) <= 1
    np.testing.assert_array_equal(native.read(native.compute(y)), VIEWS[view](values).astype(want))


@pytest.mark.cuda
@pytest.mark.parametrize("on_gpu", native.ON_GPU)
@pytest.mark.parametrize("on_host", ["numpy", "torch", "tensorflow", "jax"])
@settings(max_examples=40)
@given(data=st.data())
def test_moves_between_host_and_gpu(on_host, on_gpu, data):
    dtype = data.draw(st.sampled_from(["bool", "int16", "float16", "bfloat16", "float32", "complex64"]))
    shape = data.draw(st.sampled_from([(), (0,), (37,), (5, 3)]))
    for source, target, here, there in (
        (on_host, on_gpu, "cpu", "cuda:0"),
        (on_gpu, on_host, "cuda:0", "cpu"),
    ):
        native.need(target)
        view = data.draw(st.sampled_from([v for v in VIEWS_OF[source] if applies(v, source, shape, dtype)]))
        x = VIEWS[view](native.make(source, sample(shape, dtype), here))
        with br.record_transfers() as log:
            y = br.convert(x, target, device=there)
        assert [entry.reason for entry in log] == [f"moved from {here} to {there}"]
        assert (native.framework_of(y), native.device_of(y)) == (target, there)
        np.testing.assert_array_equal(native.read(y), REFERENCES[view](sample(shape, dtype)), strict=False)
