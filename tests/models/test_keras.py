"""What is particular to Keras 3. `test_keras_backends` runs this on torch and JAX too."""

import numpy as np
import pytest

import bridges as br
from bridges.testing import assert_trees_close
from tests.guests import BACKEND, build, data, randomize, snapshot
from tests.native import need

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
