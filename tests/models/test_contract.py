"""The rules for models, over every guest, with values from the guest's own framework."""

import numpy as np
import pytest

import bridges as br
from bridges.testing import assert_trees_close, check_model
from tests import native
from tests.guests import GUESTS, NOISY, ONE_OF_EACH, WITH_STATISTICS, build, data, snapshot, train

X, DY = data(6, 4), data(6, 3)
every_guest = pytest.mark.parametrize("name", GUESTS)


@every_guest
def test_outputs_and_gradients_are_the_frameworks_own(name, device):
    guest = build(name, device=device)
    for caller in native.ON_HOST if device == "cpu" else ["cupy", "torch", "jax", "numpy"]:
        place = "cpu" if caller == "numpy" else device
        x, dy = native.make(caller, X, place), native.make(caller, DY, place)
        y, backward = guest.model.forward(x)
        dx = backward(dy)
        guest.assert_matches(x, dy, y, dx, guest.model.gradients())
        assert_trees_close(guest.model(x), y)
        assert {(native.framework_of(a), native.device_of(a)) for a in (y, dx)} == {(caller, place)}
        np.testing.assert_array_equal(native.read(x), X)
        guest.model.zero_grad()


@pytest.mark.parametrize("name", [name for name in GUESTS if name != "tf-saved"])
@pytest.mark.parametrize("caller", ["numpy", "torch"])
def test_the_shipped_checks_pass(name, caller, device):
    x = native.make("cupy" if (caller, device) == ("numpy", "cuda:0") else caller, X, device)
    check_model(build(name, noisy=name in NOISY, device=device).model, x)


@every_guest
def test_float64_data_runs_in_float32_and_its_gradient_is_float64(name):
    guest = build(name)
    y, backward = guest.model.forward(X.astype("float64"))
    dx = backward(DY.astype("float64"))
    assert (y.dtype, dx.dtype) == ("float32", "float64")
    guest.assert_matches(X, DY, y, dx, guest.model.gradients())


@every_guest
def test_passes_overlap_and_their_gradients_add_up(name, device):
    guest = build(name, device=device)
    batches = [(data(size, 4), data(size, 3)) for size in (2, 5, 3)]
    passes = [guest.model.forward(x) for x, _ in batches]
    expected = [guest.expected(*batch) for batch in batches]
    for index in (1, 2, 0):
        assert_trees_close((passes[index][0], passes[index][1](batches[index][1])), expected[index][:2])
    total = {key: sum(gradients[key] for _, _, gradients in expected) for key in expected[0][2]}
    held = guest.model.gradients()
    assert_trees_close(held, total)
    br.SGD(guest.model).step()
    assert_trees_close(held, total)


@pytest.mark.parametrize("name", ["jax-function", "flax-nnx", "keras-sequential"])
def test_a_step_applies_added_gradients_that_nobody_has_read(name):
    """JAX then writes the new parameters over the sums."""
    guest, x = build(name), data(6, 4)
    before, gradients = snapshot(guest.model.parameters()), guest.expected(x, DY)[2]
    for _ in range(3):
        guest.model.forward(x)[1](DY)
    br.SGD(guest.model, lr=0.1).step()
    expected = {key: value - 0.3 * br.to_numpy(gradients[key]) for key, value in before.items()}
    assert_trees_close(guest.model.parameters(), expected)


@pytest.mark.parametrize("name", NOISY)
def test_backward_has_the_dropout_mask_of_its_own_pass(name, device):
    model = build(name, noisy=True, device=device).model

    def loss(x):
        br.seed(3)
        y, backward = model.forward(x)
        return float((y * DY).sum()), backward

    backward = loss(X)[1]
    assert not np.allclose(model.forward(X)[0], model.forward(X)[0])
    direction = data(6, 4, seed=5)
    slope = (loss(X + 2e-3 * direction)[0] - loss(X - 2e-3 * direction)[0]) / 4e-3
    assert (backward(DY) * direction).sum() == pytest.approx(slope, rel=0.02, abs=2e-3)


@pytest.mark.parametrize("name", WITH_STATISTICS)
def test_running_statistics_are_updated_once_by_forward(name, device):
    model = build(name, noisy=True, device=device).model

    def mean():
        [found] = [array for key, array in snapshot(model.state()).items() if key.endswith("mean")]
        return found

    model(X)
    assert not mean().any()
    backward = model.forward(X)[1]
    first = mean()
    backward(DY)
    np.testing.assert_array_equal(mean(), first)
    model.forward(X)
    momentum = 0.9 if name.startswith(("torch", "paddle")) else 0.99
    np.testing.assert_allclose(mean(), first * (1 + momentum), rtol=1e-4, atol=1e-7)
    assert first.any()


@pytest.mark.parametrize("name", NOISY)
def test_eval_mode_can_be_pinned(name):
    guest = build(name, noisy=True, training=False)
    state = snapshot(guest.model.state())
    y, backward = guest.model.forward(X)
    guest.assert_matches(X, DY, y, backward(DY), guest.model.gradients())
    assert_trees_close(guest.model.state(), state)

    guest = build(name, noisy=True)
    y, backward = br.frozen(guest.model).forward(X)
    assert_trees_close((y, backward(DY)), guest.expected(X, DY)[:2])
    assert not guest.model.gradients()


@every_guest
def test_the_users_model_sees_the_trained_weights(name, device):
    guest = build(name, device=device)
    before = guest.model(X)
    train(guest.model, br.Adam(guest.model, lr=0.05), 2)
    assert not np.allclose(guest.model(X), before, atol=1e-2)
    assert_trees_close(guest.model(X), guest.expected(X, DY)[0])
    assert not guest.model.gradients()


@every_guest
def test_a_step_between_forward_and_backward_raises_or_changes_nothing(name):
    guest = build(name)
    expected, backward = guest.expected(X, DY), guest.model.forward(X)[1]
    train(guest.model, br.Adam(guest.model, lr=0.5), 1)
    if guest.model.arrays.mutable:
        with pytest.raises(br.BackwardError, match="parameters have changed"):
            backward(DY)
    else:
        assert_trees_close((backward(DY), guest.model.gradients()), expected[1:])


@every_guest
def test_use_params_is_undone_even_after_an_exception(name, device):
    guest = build(name, device=device)
    before, y = snapshot(guest.model.parameters()), guest.model(X)
    halved = {key: value / 2 for key, value in before.items()}
    with pytest.raises(KeyError), guest.model.use_params(halved):  # noqa: PT012
        assert_trees_close(guest.model.parameters(), halved)
        assert_trees_close(guest.model(X), guest.expected(X, DY)[0])
        raise KeyError
    assert_trees_close((guest.model.parameters(), guest.model(X)), (before, y), rtol=0, atol=0)


@pytest.mark.parametrize("name", [name for name in GUESTS if name != "tf-saved"])
def test_a_copy_and_its_original_train_apart(name):
    model = build(name, noisy=name in NOISY).model
    twin, y = model.copy(), model(X)
    train(twin, br.SGD(twin, lr=0.1), 2)
    trained = twin(X)
    assert not np.allclose(trained, y)
    np.testing.assert_array_equal(model(X), y)
    train(model, br.SGD(model, lr=0.1), 1)
    np.testing.assert_array_equal(twin(X), trained)


@pytest.mark.parametrize("name", ["torch", "keras-sequential", "keras-subclass", "tf-legacy", "paddle"])
def test_freezing_and_unfreezing_between_steps(name):
    guest = build(name)
    optimizer = br.AdamW(guest.model, lr=0.1)

    def set_trainable(flag):
        if "torch" in name:
            guest.raw[0].requires_grad_(flag)
        elif name == "paddle":
            guest.raw[0].weight.stop_gradient = guest.raw[0].bias.stop_gradient = not flag
        else:
            guest.raw.layers[0].trainable = flag

    for flag in (True, False, True):
        set_trainable(flag)
        before = snapshot(guest.model.parameters())
        y, backward = guest.model.forward(X)
        guest.assert_matches(X, DY, y, backward(DY), guest.model.gradients())
        optimizer.step()
        after = snapshot(guest.model.parameters())
        assert sum(not np.array_equal(before[key], after[key]) for key in before) == (4 if flag else 2)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    "name", ["torch", "keras-sequential", "flax-nnx", "flax-linen", "jax-function", "paddle"]
)
def test_mixed_precision(name, precision, device):
    if name == "paddle":
        with pytest.raises(br.UnsupportedOperationError, match="mixed precision"):
            build(name, mixed_precision=precision)
        return
    guest = build(name, device=device, mixed_precision=precision)
    for size in (1.0, 1e-8):  # float16 cannot hold the second
        y, backward = guest.model.forward(X)
        dx = backward(DY * size) / size
        gradients = {key: value / size for key, value in snapshot(guest.model.gradients()).items()}
        guest.assert_matches(X, DY, y, dx, gradients, rtol=0.05, atol=0.08)
        assert {array.dtype.name for array in (y, dx, *gradients.values())} == {"float32"}
        assert not np.allclose(y, guest.expected(X, DY)[0], rtol=1e-6, atol=1e-6)
        guest = build(name, device=device, mixed_precision=precision)


@pytest.mark.parametrize("name", ["torch", "keras-sequential", "flax-nnx"])
def test_an_overflow_skips_the_step_for_the_whole_pipeline(name, device):
    head = native.need("torch").nn.Linear(3, 3)
    pipeline = br.chain(build(name, mixed_precision="float16").model, head).to(device)
    optimizer, before = br.SGD(pipeline, lr=0.1), snapshot(pipeline.parameters())
    pipeline.forward(X)[1](DY * 1e9)
    assert not optimizer.step()
    assert_trees_close(pipeline.parameters(), before, rtol=0, atol=0)
    pipeline.forward(X)[1](DY)
    assert optimizer.step()
    assert optimizer.steps == 1


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_errors_are_clear_and_the_model_still_works(name):
    guest = build(name)
    with pytest.raises(Exception) as raised:
        guest.model.forward(data(6, 7))
    assert "forward pass of stage" in raised.value.__notes__[-1]
    y, backward = guest.model.forward(X)
    for dy, message in (
        (DY[:1], r"dy has shape \(1, 3\).*\(6, 3\)"),
        ({"y": DY}, "must be a numeric array"),
        (DY * 1j, "complex"),
    ):
        with pytest.raises(br.ArgumentError, match=message):
            backward(dy)
    with pytest.raises(br.ArgumentError, match="only for a scalar"):
        backward()
    guest.assert_matches(X, DY, y, backward(DY), guest.model.gradients())
    with pytest.raises(br.BackwardError, match="already run"):
        backward(DY)


@pytest.mark.parametrize("name", ["torch", "keras-sequential", "flax-nnx", "paddle"])
def test_apply_is_pure(name, device):
    guest = build(name, noisy=True, device=device)
    model = guest.model
    own = snapshot({key: weight.read() for key, weight in model.weights().items()})
    params = {key: value / 2 for key, value in snapshot(model.parameters()).items()}
    first, again, other = (
        model.apply((X,), params=params, state=model.state(), key=key) for key in (1, 1, 2)
    )
    assert_trees_close((first.y, first.state, first.vjp(DY)), (again.y, again.state, again.vjp(DY)))
    assert_trees_close(first.vjp(DY), first.vjp(DY))
    assert not np.allclose(first.y, other.y)
    assert any(not np.allclose(br.to_numpy(value), own[key]) for key, value in first.state.items())
    assert_trees_close({key: weight.read() for key, weight in model.weights().items()}, own, rtol=0, atol=0)
    assert not model.gradients()

    y, _, _, vjp = model.apply((X,), params=params, training=False)
    dx, gradients = vjp(DY)
    with model.use_params(params):
        guest.assert_matches(X, DY, y, dx, gradients)
    wanted = list(gradients)[-1:]
    assert list(model.apply((X,), wanted=wanted).vjp(DY)[1]) == wanted
