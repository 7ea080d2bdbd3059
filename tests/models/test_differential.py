"""Random models go through random sequences of what users do, beside a twin that never meets bridges."""

import io
import types

import numpy as np
import pytest

import bridges as br
from bridges.testing import assert_trees_close
from tests import native
from tests.guests import BACKEND
from tests.native import need

WIDTH, RATE = 3, 0.1


class InTorch:
    """Blocks of a dense layer, perhaps batch norm, and a tanh that a setting scales."""

    def __init__(self, has_norms):
        torch = self.torch = need("torch")

        class Block(torch.nn.Module):
            def __init__(self, has_norm, settings):
                super().__init__()
                self.dense, self.settings = torch.nn.Linear(WIDTH, WIDTH), settings
                self.norm = torch.nn.BatchNorm1d(WIDTH) if has_norm else torch.nn.Identity()

            def forward(self, x):
                return torch.tanh(self.norm(self.dense(x)) * self.settings.scale)

        self.settings = types.SimpleNamespace(scale=1.0)
        self.net = torch.nn.Sequential(*(Block(has_norm, self.settings) for has_norm in has_norms))

    def parameters(self):
        return list(self.net.parameters())

    def arrays(self):
        return list(self.net.state_dict(keep_vars=True).values())

    def read(self, weight):
        return native.read(weight)

    def assign(self, weight, values):
        weight.data = self.torch.tensor(values)

    def edit(self, weight, value):
        weight.detach().view(-1)[0] = value

    def freeze(self, block, is_frozen):
        self.net[block].dense.requires_grad_(not is_frozen)

    def hold_statistics(self, block, is_held):
        self.net[block].norm.train(not is_held)

    def infer(self, x):
        flags = [part.training for part in self.net.modules()]
        y = self.net.eval()(self.torch.tensor(x))
        for part, flag in zip(self.net.modules(), flags):
            part.training = flag
        return y

    def train(self, x, dy):
        x, sources = (
            self.torch.tensor(x, requires_grad=True),
            [p for p in self.parameters() if p.requires_grad],
        )
        y = self.net(x)
        dx, *gradients = self.torch.autograd.grad(y, [x, *sources], self.torch.tensor(dy))
        return y, dx, zip(sources, gradients)


class InKeras:
    def __init__(self, has_norms):
        keras = need("keras")

        class Block(keras.Layer):
            def __init__(self, has_norm, settings):
                super().__init__()
                self.dense, self.settings = keras.layers.Dense(WIDTH), settings
                self.norm = keras.layers.BatchNormalization() if has_norm else keras.layers.Identity()

            def call(self, x):
                return keras.ops.tanh(self.norm(self.dense(x)) * self.settings.scale)

        self.settings = types.SimpleNamespace(scale=1.0)
        self.net = keras.Sequential([Block(has_norm, self.settings) for has_norm in has_norms])
        self.net(np.zeros((1, WIDTH), "float32"))
        self._parameters = list(self.net.trainable_weights)
        self._arrays = list(self.net.weights)

    def parameters(self):
        return self._parameters

    def arrays(self):
        return self._arrays

    def read(self, weight):
        return np.array(weight.numpy())

    def assign(self, weight, values):
        weight.assign(values)

    def edit(self, weight, value):
        weight.value[(0,) * len(weight.shape)].assign(value)

    def freeze(self, block, is_frozen):
        self.net.layers[block].dense.trainable = not is_frozen

    def hold_statistics(self, block, is_held):
        self.net.layers[block].norm.trainable = not is_held

    def infer(self, x):
        return self.net(x, training=False)

    def train(self, x, dy):
        tf, sources = need("tensorflow"), self.net.trainable_weights
        x = tf.constant(x)
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = self.net(x, training=True)
        dx, *gradients = tape.gradient(y, [x, *sources], tf.constant(dy))
        return y, dx, zip(sources, gradients)


class InNnx:
    def __init__(self, has_norms):
        nnx = self.nnx = need("flax.nnx")

        class Block(nnx.Module):
            def __init__(self, has_norm):
                self.dense, self.scale = nnx.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(0)), 1.0
                self.norm = nnx.BatchNorm(WIDTH, rngs=nnx.Rngs(0)) if has_norm else None

            def __call__(self, x):
                x = self.dense(x)
                return nnx.tanh((self.norm(x) if self.norm else x) * self.scale)

        self.net = nnx.Sequential(*map(Block, has_norms))
        self.settings = self.net.layers[0]

    def parameters(self):
        return [weight for weight in self.arrays() if isinstance(weight, self.nnx.Param)]

    def arrays(self):
        return [node for _, node in self.nnx.iter_graph(self.net) if isinstance(node, self.nnx.Variable)]

    def read(self, weight):
        return np.array(weight[...])

    def assign(self, weight, values):
        weight[...] = need("jax.numpy").array(values)

    def edit(self, weight, value):
        weight[...] = weight[...].at[(0,) * weight[...].ndim].set(value)

    def freeze(self, block, is_frozen):
        """NNX leaves freezing to the optimizer."""

    def hold_statistics(self, block, is_held):
        """With every norm in eval mode, `forward` wakes them all, so the first one always trains."""
        if block and self.net.layers[block].norm:
            self.net.layers[block].norm.use_running_average = is_held

    def infer(self, x):
        twin = self.nnx.clone(self.net)
        twin.eval()
        return twin(x)

    def train(self, x, dy):
        def loss(net, x):
            y = net(x)
            return (y * dy).sum(), y

        (gradients, dx), y = self.nnx.grad(loss, argnums=(0, 1), has_aux=True)(self.net, x)
        return y, dx, zip(self.parameters(), need("jax").tree.leaves(gradients))


class Comparison:
    """Does each action to a wrapped model and to its twin, and compares what they give."""

    def __init__(self, kind, seed):
        self.random = np.random.default_rng(seed)
        self.blocks = int(self.random.integers(1, 4))
        has_norms = [True, *self.random.integers(2, size=self.blocks - 1)]
        self.both = self.ours, self.twin = kind(has_norms), kind(has_norms)
        for index in range(len(self.ours.parameters())):
            self.assign(index)
        self.model, self.saved = br.wrap(self.ours.net), None
        self.optimizer, self.host = br.SGD(self.model, lr=RATE), br.as_torch(self.model)

    def draw(self, *shape):
        return self.random.normal(size=shape).astype("float32")

    def batch(self):
        return self.draw(self.random.choice([4, 5]), WIDTH)

    def assign(self, index=None):
        index = self.random.integers(len(self.ours.parameters())) if index is None else index
        values = self.draw(*self.ours.read(self.ours.parameters()[index]).shape)
        for side in self.both:
            side.assign(side.parameters()[index], values)

    def edit(self):
        index, value = self.random.integers(len(self.ours.parameters())), float(self.draw())
        for side in self.both:
            side.edit(side.parameters()[index], value)

    def change_a_setting(self):
        self.ours.settings.scale = self.twin.settings.scale = float(self.random.choice([0.5, 1.0]))

    def freeze(self):
        choice = int(self.random.integers(self.blocks)), bool(self.random.integers(2))
        for side in self.both:
            side.freeze(*choice)

    def switch_a_mode(self):
        choice = int(self.random.integers(self.blocks)), bool(self.random.integers(2))
        for side in self.both:
            side.hold_statistics(*choice)

    def infer(self):
        x = self.batch()
        assert_trees_close(self.model(x), self.twin.infer(x), atol=1e-4)

    def list_in_a_host(self):
        found = sorted(native.read(p.detach()).sum() for p in self.host.parameters())
        assert_trees_close(found, sorted(self.twin.read(p).sum() for p in self.twin.parameters()), atol=1e-3)

    def step(self):
        x = self.batch()
        dy = self.draw(*x.shape)
        y, backward = self.model.forward(x)
        dx = backward(dy)
        self.optimizer.step()
        expected_y, expected_dx, gradients = self.twin.train(x, dy)
        for weight, gradient in gradients:
            self.twin.assign(weight, self.twin.read(weight) - RATE * native.read(gradient))
        assert_trees_close((y, dx), (expected_y, expected_dx), rtol=1e-3, atol=1e-3)

    def save(self):
        self.saved = io.BytesIO(), list(map(self.twin.read, self.twin.arrays()))
        br.save(self.model, self.saved[0])

    def load(self):
        if self.saved:
            br.load(self.model, io.BytesIO(self.saved[0].getvalue()))
            for weight, values in zip(self.twin.arrays(), self.saved[1]):
                self.twin.assign(weight, values)

    def compare_weights(self):
        found, expected = (list(map(side.read, side.arrays())) for side in self.both)
        assert_trees_close(found, expected, rtol=1e-3, atol=1e-3)
        for weight, values in zip(self.twin.arrays(), found):  # Rounding must not add up.
            self.twin.assign(weight, values)


ACTIONS = (
    "assign edit change_a_setting freeze switch_a_mode infer infer list_in_a_host step step step save load"
)


@pytest.mark.parametrize(
    ("kind", "seed"), [(InTorch, s) for s in range(6)] + [(k, s) for k in (InKeras, InNnx) for s in range(2)]
)
def test_a_wrapped_model_follows_its_native_twin(kind, seed):
    if kind is InKeras and BACKEND != "tensorflow":
        pytest.skip("the twin's gradients come from a tape")
    comparison, history = Comparison(kind, seed), []
    for action in comparison.random.choice(ACTIONS.split(), 30):
        history.append(str(action))
        try:
            getattr(comparison, action)()
            comparison.compare_weights()
        except AssertionError as error:
            error.add_note(f"after {history}")
            raise
