"""Arrays that bare DLPack refuses, corrupts or aborts on."""

import numpy as np
import pytest

import bridges as br
from tests import native
from tests.native import ON_HOST, need

torch = need("torch")


@pytest.mark.parametrize("target", ["tensorflow", "jax"])
def test_unaligned_data_is_copied_and_the_copy_is_logged(target):
    x = torch.arange(257.0)[1:]
    with br.record_transfers() as log:
        br.convert(x, target)
    assert log[0].reason == "not aligned to 64 bytes"
    np.testing.assert_array_equal(br.convert(x, target) + 1, np.arange(2.0, 258))


def test_reversed_array_reaches_torch():
    assert br.to_torch(np.arange(4.0)[::-1]).tolist() == [3, 2, 1, 0]


@pytest.mark.parametrize("via", ON_HOST)
@pytest.mark.parametrize("target", ["torch", "paddle"])
def test_read_only_memory_never_becomes_writable(tmp_path, via, target):
    np.arange(64, dtype="float32").tofile(tmp_path / "data")
    mapped = np.memmap(tmp_path / "data", "float32", "r")
    between = br.convert(mapped, via)
    if via in ("tensorflow", "jax"):
        assert native.address(between) == native.address(mapped)
    for part in (between, between[16:]):
        br.convert(part, target)[0] = 9.0
    np.testing.assert_array_equal(mapped, np.arange(64))


def test_protection_ends_with_the_loan():
    frozen = br.empty(16)
    frozen.flags.writeable = False
    br.to_tensorflow(frozen)
    frozen.flags.writeable = True
    assert native.address(br.to_torch(br.to_tensorflow(frozen))) == native.address(frozen)


@pytest.mark.parametrize("target", ON_HOST)
def test_lazy_conjugation_and_negation_keep_their_sign(target):
    z = torch.tensor([1 + 2j, 3 - 4j])
    assert native.read(br.convert(z.conj(), target)).tolist() == [1 - 2j, 3 + 4j]
    assert native.read(br.convert(z.conj().imag, target)).tolist() == [-2, 4]


@pytest.mark.parametrize("source", ["numpy", "torch", "tensorflow", "paddle"])
@pytest.mark.parametrize("value", [2**40 + 5, -(2**31) - 1, 1e300, 1e300j])
def test_jax_narrowing_raises_for_a_value_that_does_not_fit(source, value):
    with pytest.raises(br.OutOfRangeError, match="does not fit"):
        br.to_jax(native.make(source, [0, value]))


def test_jax_narrowing_is_a_copy_that_keeps_infinities():
    x = native.make("numpy", [np.inf, np.nan, 1.5])
    np.testing.assert_array_equal(br.to_jax(x), x.astype("float32"), strict=True)
    with pytest.raises(br.CopyRequiredError, match="narrows float64 to float32"):
        br.to_jax(x, copy=False)
    with pytest.raises(br.OutOfRangeError):
        br.to_jax(np.array([np.nan, 1e300]))


def test_jax_with_x64_shares_wide_types():
    x = native.make("numpy", [2**40 + 5, 1])
    with native.with_x64():
        y = br.to_jax(x, copy=False)
        assert y.tolist() == [2**40 + 5, 1]


@pytest.mark.parametrize("via", ["numpy", "tensorflow", "jax"])
def test_a_write_never_reaches_tensorflows_cached_scalars(via):
    tf = need("tensorflow")
    for scalar in (tf.convert_to_tensor(1.0), tf.reshape(tf.convert_to_tensor(1.0), [1])):
        br.to_torch(br.convert(scalar, via)).add_(1)
    assert tf.constant(1.0).numpy() == 1.0


def twin_variables(kind):
    """Return a variable, and another that was assigned its value and so shares its buffer."""
    if kind == "nnx":
        first = need("flax.nnx").Param(need("jax.numpy").zeros(16))
        return first, need("flax.nnx").clone(first)
    first, second = (need(kind).Variable(np.full(16, value, "float32")) for value in (0, 1))
    second.assign(first)
    return first, second


@pytest.mark.parametrize("kind", ["tensorflow", "keras", "nnx"])
@pytest.mark.parametrize("via", ON_HOST)
def test_a_write_to_one_variables_view_never_reaches_another(kind, via):
    first, second = twin_variables(kind)
    for target in ("torch", "paddle"):
        br.convert(br.convert(first, via), target)[0] = 3.0
    assert not br.to_numpy(second).any()


def test_a_variable_is_shared_only_with_those_who_cannot_write():
    variable = twin_variables("tensorflow")[0]
    assert native.address(br.to_jax(variable, copy=False)) == native.address(
        br.to_numpy(variable, copy=False)
    )
    with pytest.raises(br.CopyRequiredError, match="variable's memory"):
        br.to_torch(variable, copy=False)


def test_read_only_bfloat16_stays_protected_behind_another_view():
    frozen = br.empty(32, "bfloat16")
    frozen[:], frozen.flags.writeable = 0, False
    br.to_torch(need("tensorflow").identity(br.to_tensorflow(frozen))).add_(1)
    assert not frozen.any()


@pytest.mark.parametrize("source", ["tensorflow", "jax"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_numpy_views_of_immutable_arrays_are_read_only(source, dtype):
    view = br.to_numpy(native.make(source, np.ones(4, dtype)))
    with pytest.raises(ValueError):
        view.flags.writeable = True
    assert br.to_numpy(native.make(source, np.ones(4, dtype)), copy=True).flags.writeable


def test_channels_last_and_transposed_arrays_go_on_from_jax():
    x = torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last)
    np.testing.assert_array_equal(br.to_jax(x), x.numpy())
    native.need_release("jax", "0.8", "a correct import of transposed memory")
    shared = br.to_jax(x, copy=False)
    for target in ON_HOST:
        np.testing.assert_array_equal(native.read(native.compute(br.convert(shared, target))), x.numpy())


@pytest.mark.parametrize("target", ON_HOST)
def test_parameters_variables_scalars_and_subclasses(target):
    tf, keras, paddle = need("tensorflow"), need("keras"), need("paddle")
    values = np.array([[1.0, 2.0]], "float32")
    dense = keras.layers.Dense(2, kernel_initializer=keras.initializers.Constant(values))
    dense.build((None, 1))

    class Image(torch.Tensor):
        pass

    for x in (
        torch.nn.Parameter(torch.tensor(values)),
        torch.tensor(values, requires_grad=True) * 1,
        torch.tensor(values).as_subclass(Image),
        tf.Variable(values),
        keras.Variable(values),
        dense.kernel,
        paddle.to_tensor(values, stop_gradient=False),
        values.view(np.matrix),
    ):
        y = br.convert(x, target)
        assert native.framework_of(y) == target
        assert not getattr(y, "requires_grad", False)
        np.testing.assert_array_equal(native.read(y), values, strict=True)
    for scalar in (np.float32(2.5), np.bool_(True), np.int16(3), np.longlong(3)):
        assert native.read(br.convert(scalar, target)) == scalar


def test_a_tensorflow_tape_does_not_follow_a_conversion():
    tf = need("tensorflow")
    variable = tf.Variable([1.0, 2.0])
    with tf.GradientTape() as tape:
        y = br.to_tensorflow(variable) + br.to_tensorflow(variable * 2)
    assert tape.gradient(y, variable) is None


@pytest.mark.parametrize("target", ON_HOST)
def test_any_dlpack_object_is_a_source(target):
    column = need("pyarrow").array(range(32), "int32")
    y = br.convert(column, target)
    assert native.read(y).tolist() == list(range(32))
    assert (native.address(y) == column.buffers()[1].address) == (target not in ("torch", "paddle"))


@pytest.mark.parametrize("source", ["torch", "tensorflow", "jax", "paddle"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_small_floats_reach_numpy_without_a_copy(source, dtype):
    values = np.array([0.5, -2, 3], dtype)
    np.testing.assert_array_equal(br.to_numpy(native.make(source, values), copy=False), values, strict=True)


@pytest.mark.parametrize("target", ON_HOST[1:])
def test_an_axis_of_length_one_may_have_any_stride(target):
    x = native.make("numpy", np.arange(4, dtype="float32"))
    for odd in (x[None][::-1], np.lib.stride_tricks.as_strided(x, (1, 4), (3, 4))):
        assert native.read(br.convert(odd, target, copy=False)).tolist() == [[0, 1, 2, 3]]
        assert native.read(br.convert(odd, target)).tolist() == [[0, 1, 2, 3]]
    assert native.read(br.convert(torch.tensor(x).as_strided((1, 4), (7, 1)), target)).tolist() == [
        [0, 1, 2, 3]
    ]


def test_non_public_shortcuts_are_still_there():
    """If this fails, the product still works, but by the slower public route."""
    from bridges.frameworks.jax import internals as jax_internals
    from bridges.frameworks.torch.internals import _run_backward, fused_adam

    assert jax_internals.host_capsule_functions()[0] is not jax_internals.public_import
    assert hasattr(need("tensorflow").ones(2), "_num_elements")
    assert hasattr(need("tensorflow").ones(2), "_datatype_enum")
    assert need("bridges.frameworks.tensorflow.internals").eager_types()
    assert jax_internals.has_started()
    assert (jax_internals.SHARDING, jax_internals.COMMITTED) == ("_sharding", "_committed")
    assert need("bridges.frameworks.torch.internals").from_capsule is not need("torch").from_dlpack
    assert need("bridges.frameworks.torch.internals").set_grad_enabled is not need("torch").set_grad_enabled
    assert hasattr(torch.autograd, "_profiler_enabled")
    assert hasattr(torch.Tensor, "_values")
    assert hasattr(need("tensorflow").ones(2), "_numpy_internal")
    assert all(fused_adam.values())
    assert hasattr(torch, "_foreach_copy_")
    assert hasattr(need("tensorflow").ones(2), "_shape_tuple")
    assert _run_backward
    through = jax_internals.public_import(
        jax_internals.public_export(native.make("jax", np.ones(3, "float32")))
    )
    assert through.tolist() == [1, 1, 1]


def test_torch_still_tells_who_holds_a_tensors_memory():
    from bridges.frameworks.torch.internals import is_exclusive

    x = torch.ones(3)
    assert not is_exclusive(x[:1])
    assert not is_exclusive(torch.from_numpy(np.ones(3)))
    native.need_use_counts()
    assert is_exclusive(x)


@pytest.mark.parametrize("copy", [None, True])
@pytest.mark.parametrize("target", ON_HOST)
def test_a_mask_is_not_dropped_by_the_quick_copy(target, copy):
    unaligned = br.empty(4)[1:]
    with pytest.raises(br.UnsupportedArrayError, match="masked"):
        br.convert(np.ma.masked_array(unaligned, [0, 1, 0]), target, copy=copy)


def test_a_copy_within_torch_leaves_its_source_resizable():
    x = torch.ones(3)
    assert br.to_torch(x, copy=True).tolist() == [1, 1, 1]
    assert len(x.resize_(1000)) == 1000
