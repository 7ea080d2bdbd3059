"""What is particular to Keras 3. `test_keras_backends` runs this on torch and JAX too."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import bridges as br
from bridges.frameworks import nonpublic
from bridges.frameworks.keras import internals
from bridges.testing import assert_trees_close
from tests.guests import BACKEND, build, data, randomize, snapshot
from tests.native import need, need_release

need(BACKEND)
keras = need("keras")
layers = keras.layers
X = data(6, 4)


def regularized():
    class Sparse(layers.Layer):
        def call(self, x):
            self.add_loss(0.3 * keras.ops.mean(x**2))
            return x

    dense = layers.Dense(
        4,
        kernel_regularizer=keras.regularizers.L2(0.1),
        activity_regularizer=keras.regularizers.L1(0.05),
        bias_constraint=keras.constraints.NonNeg(),
    )
    return keras.Sequential([keras.Input((4,)), dense, Sparse()])


@pytest.mark.parametrize("uses", [1, 2])
def test_penalties_and_constraints_act_as_in_fit(uses):
    if uses > 1 and keras.backend.backend() == "jax":
        need_release("keras", "3.9", "a fit on JAX that counts the losses of each use of a Sequential")
    ours, twin, target = regularized(), regularized(), data(6, 4, seed=1)
    twin.set_weights(ours.get_weights())

    class Repeated(keras.Model):
        def call(self, x):
            for _ in range(uses):
                x = self.inner(x)
            return x

    fitted = Repeated()
    fitted.inner = twin
    fitted.compile(keras.optimizers.SGD(0.1), "mse", jit_compile=False)
    expected = fitted.fit(X, target, batch_size=6, shuffle=False, verbose=0).history["loss"][0]

    pipeline = br.chain(*[br.wrap(ours) for _ in range(uses)])
    y, backward = pipeline.forward(X)
    backward(2 * (y - target) / y.size)
    br.SGD(pipeline, lr=0.1).step()
    assert ((y - target) ** 2).mean() + backward.penalty == pytest.approx(expected, rel=1e-5)
    assert_trees_close(ours.get_weights(), twin.get_weights())


def test_masks_travel_between_stages():
    parts = [layers.Embedding(9, 4, mask_zero=True), layers.Dense(4), layers.Bidirectional(layers.LSTM(3))]
    whole, ids = keras.Sequential(parts), np.array([[3, 1, 0, 0], [2, 2, 5, 0]])
    expected = br.to_numpy(whole(ids))
    assert_trees_close(br.wrap(whole)(ids), expected)
    assert_trees_close(br.chain(*parts)(ids), expected)
    assert_trees_close(
        br.chain(*parts[:2], br.wrap(lambda x: x * 1, framework="torch"), parts[2])(ids), expected
    )
    assert_trees_close(br.chain(*parts)(ids[:1, :2]), expected[:1])

    pipeline = br.chain(*parts)
    assert pipeline.forward(ids)[1](expected) is None
    used = br.to_numpy(pipeline.gradients()["0.embeddings"]).any(1)
    assert np.flatnonzero(used).tolist() == [1, 2, 3, 5]


def test_several_named_inputs_get_their_own_gradients():
    inputs = {"z": keras.Input((4,), name="z"), "a": keras.Input((4,), name="a")}
    model = br.wrap(keras.Model(inputs, {"sum": inputs["z"] * 2 + inputs["a"] * 3}))
    y, backward = model.forward({"z": X, "a": -X})
    assert_trees_close((y, backward({"sum": X})), ({"sum": -X}, {"z": 2 * X, "a": 3 * X}))


def test_a_trace_follows_weights_and_plain_attributes():
    class Tempered(layers.Layer):
        def __init__(self):
            super().__init__()
            self.temperature, self.options, self.dropout = 1.0, {"shift": 0}, layers.Dropout(0.5)
            self.dense = layers.Dense(4, use_bias=False, kernel_initializer="identity")

        def call(self, x):
            return self.dropout(self.dense(x)) / self.temperature + self.options["shift"]

    layer = Tempered()
    model = br.wrap(layer)
    assert (model.forward(X)[0] == 0).any()
    layer.dropout.rate = 0.0
    assert_trees_close(model.forward(X)[0], X)
    layer.options["shift"] = 1
    layer.set_weights([2 * np.eye(4)])
    for step in range(1, 30):
        layer.temperature = step
        assert_trees_close(model.forward(X)[0], 2 * X / step + 1)
    if BACKEND != "torch":
        assert model.traces.count <= 12


def test_names_do_not_depend_on_auto_numbering():
    for name in ("keras-sequential", "keras-functional"):
        assert list(build(name).model.parameters()) == ["0.kernel", "0.bias", "1.kernel", "1.bias"]
    assert list(build("keras-subclass").model.parameters())[:2] == ["blocks.0.kernel", "blocks.0.bias"]


def test_a_frozen_batch_norm_keeps_its_statistics():
    guest = build("keras-sequential", noisy=True)
    guest.model.forward(X)
    guest.raw.layers[1].trainable = False
    before = snapshot(guest.model.state())
    guest.model.forward(X)
    assert_trees_close(guest.model.state(), before, rtol=0, atol=0)
    assert "1.gamma" in guest.model.parameters()


def test_a_fitted_model_can_be_wrapped_copied_and_fitted_again():
    net = keras.Sequential([keras.Input((4,)), layers.Dense(2)])
    net.compile("adam", "mse", metrics=["mae"], jit_compile=False)
    net.fit(X, X[:, :2], verbose=0)
    model = br.wrap(net)
    randomize(model)
    assert list(model.weights()) == ["0.kernel", "0.bias"]
    twin, before = model.copy(), model(X)
    net.fit(X, X[:, :2], verbose=0)
    assert_trees_close((model(X), twin(X)), (net.predict(X, verbose=0), before))


class Paused(layers.Layer):
    """Waits twice in the middle of a call, so that another thread can act between the two."""

    def __init__(self, barrier):
        super().__init__()
        self.wait = barrier.wait
        self.dense = layers.Dense(4, use_bias=False, kernel_initializer="identity")
        self.dense.build((None, 4))
        self.built = True

    def call(self, x):
        y = self.dense(x)
        self.add_loss(keras.ops.sum(y))
        self.wait(20), self.wait(20)
        return y


def test_other_weights_and_precision_show_on_no_other_thread():
    layer = Paused(barrier := threading.Barrier(2))
    model = br.wrap(layer, compile=False, mixed_precision="bfloat16")
    policy, config = layer.dense.dtype_policy, layer.dense.get_config()
    params = {"dense.kernel": 3 * np.eye(4, dtype="float32")}
    with ThreadPoolExecutor(1) as pool:
        pending = pool.submit(model.apply, (X,), params=params)
        barrier.wait(20)
        seen = layer.dense(X), layer.losses, layer.dense.get_config(), copy.deepcopy(layer.dense.dtype_policy)
        barrier.wait(20)
    assert_trees_close(seen[0], X, rtol=1e-6)
    assert seen[1:] == ([], config, policy)
    assert layer.dense.dtype_policy is policy
    assert_trees_close(pending.result()[0], 3 * X, rtol=2e-2)
    assert not np.allclose(pending.result()[0], 3 * X, rtol=1e-5)


def test_two_threads_run_side_by_side_with_their_own_penalties():
    model = br.wrap(Paused(threading.Barrier(2)), compile=False)
    with ThreadPoolExecutor(2) as pool:
        passes = list(pool.map(model.forward, (X, X + 1)))
    assert [backward.penalty for _, backward in passes] == pytest.approx([X.sum(), (X + 1).sum()], rel=1e-5)


@pytest.mark.parametrize("compile", [None, False])
def test_other_state_is_updated_in_place_of_the_models_own(compile, device):
    norm = layers.BatchNormalization(momentum=0.5)
    norm.build((None, 4))
    model = br.wrap(norm, compile=compile).to(device)
    state = {"moving_mean": np.full(4, 2, "float32"), "moving_variance": np.ones(4, "float32")}
    _, new, _, vjp = model.apply((X,), params={"gamma": np.full(4, 3, "float32")}, state=state)
    normalized = (X - X.mean(0)) / np.sqrt(X.var(0) + norm.epsilon)
    assert_trees_close(new["moving_mean"], 1 + X.mean(0) / 2)
    assert_trees_close(vjp(X)[1]["gamma"], (X * normalized).sum(0))
    assert_trees_close((norm.moving_mean, norm.gamma), (np.zeros(4), np.ones(4)))
    model.apply((X,), params={"gamma": np.full(4, 3, "float32")})
    assert_trees_close(norm.moving_mean, X.mean(0) / 2)


@pytest.mark.parametrize("method", ["__call__", "encode"])
def test_a_subclass_that_takes_no_mode_hands_it_on(method):
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.dropout = layers.Dropout(0.5)

        def call(self, x):
            return self.dropout(x)

        encode = call

    model = br.wrap(Net() if method == "__call__" else Net().encode)
    assert (model.forward(X)[0] == 0).any()
    assert_trees_close(model(X), X)


def test_a_metric_that_a_layer_updates_counts_every_call():
    class Logged(layers.Layer):
        def __init__(self):
            super().__init__()
            self.total = keras.metrics.Sum()

        def call(self, x):
            self.total.update_state(x)
            return x

    model = br.wrap(layer := Logged())
    model(X)
    layer.total.reset_state()
    model(X), model.forward(X)
    assert_trees_close(layer.total.result(), 2 * X.sum())


def test_a_layer_that_only_training_builds_gets_its_real_weights():
    class Late(layers.Layer):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(4)

        def call(self, x, training=False):
            return self.dense(x) if training else x

    y, backward = (model := br.wrap(layer := Late())).forward(X)
    backward(X)
    assert_trees_close((y, model.gradients()["dense.kernel"]), (layer.dense(X), X.T @ X))


@pytest.mark.parametrize("is_inside", [False, True])
def test_building_advances_no_state(is_inside):
    class Outer(layers.Layer):
        def build(self, shape):
            self.inner = rnn

        def call(self, x):
            return self.inner(x)

    rnn, x = layers.SimpleRNN(2, stateful=True, unroll=True), data(3, 1, 4)
    y = br.wrap(Outer() if is_inside else rnn, compile=False)(x)
    assert_trees_close(y, np.tanh(x[:, 0] @ br.to_numpy(rnn.cell.kernel)))


def test_the_non_public_names_are_still_there():
    paths = internals.GET_MASK, internals.SET_MASK, internals.THREAD_STATE, internals.CALL_CONTEXT
    assert all(map(nonpublic.find, (*paths, internals.CALL_SPEC, internals.UNTRACKED)))
    dense = layers.Dense(1)
    dense.build((None, 1))
    assert {"_trainable_variables", "_metrics", "_tracker", "_loss_ids", "_clear_losses"} <= set(dir(dense))
    assert {"_value", "_trainable", "_regularizer"} <= set(dir(dense.kernel))
    keras.random.normal((1,))
    assert isinstance(internals.global_generator(), keras.random.SeedGenerator)
