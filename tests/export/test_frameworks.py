"""Each framework's exporter, with the gaps that are mended, and hosts with guests inside."""

import numpy as np
import pytest

import bridges as br
from tests.export.served import assert_serves, in_tensorflow
from tests.guests import data
from tests.native import need


def test_keras_gelu_and_a_mask_that_crosses_another_stage(path):
    layers = need("keras").layers
    embedding, head = layers.Embedding(9, 4, mask_zero=True), layers.SimpleRNN(2, activation="gelu")
    model = br.chain(embedding, in_tensorflow(lambda x: 2 * x), head)
    ids = np.array([[1, 2, 3], [4, 0, 0], [5, 6, 0], [7, 0, 0]])
    br.export(model, path, ids[:1])  # The example has no padding.
    assert_serves(path, {"inputs": ids}, output=model(ids))


def test_a_torch_batch_norm_uses_its_running_statistics(path):
    torch = need("torch")
    norm, x = torch.nn.BatchNorm1d(4), data(7, 4, 3)
    norm(5 * torch.tensor(x) + 2)
    norm.weight.data, norm.bias.data = torch.tensor(data(2, 4))
    br.export(norm, path, x[:2])
    assert_serves(path, {"input": x}, output=norm.eval()(torch.tensor(x)).detach().numpy())


def test_a_keras_model_with_a_guest_inside(path):
    keras, tf = need("keras"), need("tensorflow")
    normalization, inputs = keras.layers.Normalization(), keras.Input((4,))
    normalization.adapt(5 + 3 * data(8, 4))
    guest = br.as_keras(in_tensorflow(lambda x: {"y": tf.tanh(x @ data(2, 3))}))
    hidden = guest(keras.layers.Reshape((2, 2))(normalization(inputs)))["y"]
    model = keras.Model(inputs, keras.layers.Dense(2)(keras.layers.Flatten()(hidden)))
    br.export(model, path, data(2, 4))
    assert_serves(path, {"inputs": data(7, 4)}, output=model(data(7, 4)))


def test_a_module_with_guests_inside_is_left_as_it_was(path):
    torch, jnp = need("torch"), need("jax.numpy")

    class Host(torch.nn.Linear):
        def __init__(self):
            super().__init__(4, 6)
            self.guest = br.as_torch(
                br.wrap(lambda w, x: jnp.tanh(x @ w), framework="jax", params=data(3, 3))
            )

        def forward(self, x):
            self.last = super().forward(x)
            rows = self.guest(self.guest(self.last.reshape(2 * len(x), 3)))
            return rows.reshape(x.shape[0], 6) + self.last

    model, generator = Host(), torch.get_rng_state()
    br.export(model, path, data(2, 4))
    assert type(model.last) is torch.Tensor
    assert model.training
    assert torch.equal(torch.get_rng_state(), generator)
    assert_serves(path, {"x": data(7, 4)}, output=model(torch.tensor(data(7, 4))))


def test_a_jax_function_exports_its_guest_with_the_parameters_that_it_passes(path):
    jax, tf = need("jax"), need("tensorflow")

    class Scaling(tf.Module):
        def __call__(self, x):
            return self.scale * x

    module = Scaling()
    module.scale = tf.Variable(data(2))
    guest = br.as_jax(module)

    def function(params, x):
        return guest(params, x.reshape(2 * x.shape[0], 2)).reshape(x.shape) + x

    doubled = jax.tree.map(lambda array: 2 * array, guest.params)
    br.export(br.wrap(function, framework="jax", params=doubled), path, data(2, 4))
    x = data(7, 4)
    assert_serves(path, {"x": x}, output=2 * np.tile(data(2), 2) * x + x)
    np.testing.assert_array_equal(module.scale, data(2))
    with pytest.raises(br.ExportError, match="stage function calls a hosted model inside"):
        br.export(br.wrap(jax.jit(function), framework="jax", params=doubled), path, x)


def test_keras_masks_enter_and_leave_a_guest(path):
    keras = need("keras")
    ids = keras.Input((None,), dtype="int32")
    steps = br.as_keras(in_tensorflow(lambda x: x + 1))(keras.layers.Embedding(9, 4, mask_zero=True)(ids))
    model = keras.Model(ids, keras.layers.GlobalAveragePooling1D()(steps))
    x = np.array([[1, 2, 3], [4, 0, 0], [5, 6, 0]], "int32")
    br.export(model, path, br.OpenAxes(x[:1, :2], "batch", "tokens"))
    table = model.get_weights()[0]
    assert_serves(path, {"inputs": x}, output=np.stack([table[row[row > 0]].mean(0) + 1 for row in x]))


def test_the_gaps_of_jax2onnx_are_mended_and_jax_is_left_as_it_was(path):
    jax, linen = need("jax"), need("flax.linen")

    def function(x):
        x = jax.numpy.pad(jax.lax.clamp(-1.0, x, 0.8), [(0, 0), (1, 2), (0, 1), (0, 0)], constant_values=0.5)
        x = linen.max_pool(x, (3, 2), (2, 1), "SAME")
        return jax.lax.scan(
            lambda total, row: (total / 2 + row, total), x[:, 0], x.swapaxes(0, 1), reverse=True
        )

    br.export(br.wrap(function, framework="jax"), path, data(1, 4, 3, 2))
    assert jax.numpy.cumsum.__module__.startswith("jax.")
    x = data(5, 4, 3, 2)
    last, steps = function(x)
    assert_serves(path, {"x": x}, output_0=last, output_1=steps)


def test_linen_and_equinox_export_in_eval_mode(path):
    jax, linen, equinox = need("jax"), need("flax.linen"), need("equinox")

    class Noisy(linen.Module):
        @linen.compact
        def __call__(self, x, train):
            return linen.Dropout(0.5, deterministic=not train)(linen.Dense(4)(x))

    layers = [equinox.nn.Linear(4, 2, key=jax.random.key(0)), equinox.nn.Dropout()]
    model, x = br.chain(Noisy(), equinox.nn.Sequential(layers)), data(4)
    br.export(model, path, br.OpenAxes(x))
    assert_serves(path, {"x": -x}, output=model(-x))


def test_a_saved_model(path):
    tf, saved = need("tensorflow"), str(path.parent / "saved")
    module = tf.Module()
    module.matrix = tf.Variable(data(4, 2))
    module.serve = tf.function(lambda x: tf.nn.gelu(x @ module.matrix), [tf.TensorSpec([None, 4])])
    tf.saved_model.save(module, saved)
    br.export(tf.saved_model.load(saved), path, data(2, 4))
    assert_serves(path, {"x": data(3, 4)}, output=module.serve(data(3, 4)))
