"""One small network in every kind of guest, and its gradients from the guest's own framework.

It is dense(4, 5), tanh, dense(5, 3), tanh. The `noisy` form has batch norm and dropout after the first tanh.
"""

import functools
import os
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pytest

import bridges as br
from bridges.testing import assert_trees_close
from tests import native
from tests.native import need

BACKEND = os.environ.get("KERAS_BACKEND", "tensorflow")


def data(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype("float32")


@dataclass
class Guest:
    raw: object
    reference: Callable  # (guest, x, dy) -> y, dx, [(parameter, gradient)], in eval mode
    options: dict = field(default_factory=dict)
    model: br.Model = None

    def expected(self, x, dy):
        """y, dx and the parameter gradients. Parameters are told apart by their values."""
        y, dx, pairs = self.reference(self, x, dy)
        names = {native.read(value).tobytes(): name for name, value in self.model.parameters().items()}
        gradients = {names[native.read(value).tobytes()]: native.read(gradient) for value, gradient in pairs}
        return native.read(y), native.read(dx), gradients

    def assert_matches(self, x, dy, y, dx, gradients, **tolerances):
        expected = self.expected(native.read(x), native.read(dy))
        assert len(expected[2]) > 0
        assert_trees_close((y, dx, gradients), expected, **tolerances)


def torch_reference(guest, x, dy, module=None):
    torch, module = need("torch"), module or guest.raw
    parameters = [p for p in module.parameters() if p.requires_grad]
    x = torch.tensor(x, device=parameters[0].device, requires_grad=True)
    y = module(x)
    dx, *gradients = torch.autograd.grad(y, [x, *parameters], torch.tensor(dy, device=x.device))
    return y, dx, zip(parameters, gradients)


def tensorflow_reference(guest, x, dy):
    tf = need("tensorflow")
    x = tf.constant(x)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = getattr(guest.raw, "serve", guest.raw)(x)
    variables = [
        getattr(v, "_value", v) for v in getattr(guest.raw, "trainable_weights", tape.watched_variables())
    ]
    dx, *gradients = tape.gradient(y, [x, *variables], tf.constant(dy))
    return y, dx, [(v.value(), g) for v, g in zip(variables, gradients) if g is not None]


def jax_gradients(function, params, x, dy):
    jax = need("jax")
    device = jax.tree.leaves(params)[0].device
    y, pull = jax.vjp(function, params, jax.device_put(x, device))
    gradients, dx = pull(jax.device_put(dy, device))
    return y, dx, zip(jax.tree.leaves(params), jax.tree.leaves(gradients))


def keras_reference(guest, x, dy):
    model = guest.raw
    if BACKEND == "tensorflow":
        return tensorflow_reference(guest, x, dy)
    if BACKEND == "torch":
        with need("keras").device(str(model.weights[0].value.device)):
            return torch_reference(guest, x, dy)
    state = [v.value for v in model.non_trainable_variables]
    params = [v.value for v in model.trainable_variables]
    return jax_gradients(lambda params, x: model.stateless_call(params, state, x)[0], params, x, dy)


def torch_module(noisy, inplace=False):
    nn = need("torch").nn
    noise = [nn.BatchNorm1d(5), nn.Dropout(0.5)] if noisy else []
    first = [nn.LeakyReLU(0.5, inplace=True)] if inplace else []
    return nn.Sequential(*first, nn.Linear(4, 5), nn.Tanh(), *noise, nn.Linear(5, 3), nn.Tanh()).eval()


def torch_variant(convert):
    def make(noisy):
        with warnings.catch_warnings(action="ignore"):
            return Guest(convert(need("torch"), torch_module(noisy)), torch_reference)

    return make


def scripted(torch, module):
    if not hasattr(torch.jit, "script"):
        pytest.skip("this release of torch has no TorchScript")
    return torch.jit.script(module)


def exported(torch, module):
    batch = {0: torch.export.Dim("batch")}
    return torch.export.export(module, (torch.ones(6, 4),), dynamic_shapes=(batch,), strict=False).module()


def lazy(torch, module):
    module[0] = torch.nn.LazyLinear(5)
    return module


def torch_in_place(noisy):
    return Guest(
        torch_module(noisy, inplace=True),
        lambda guest, x, dy: torch_reference(guest, x, dy, on_a_copy(guest.raw)),
    )


def on_a_copy(module):
    class Copying(need("torch").nn.Sequential):
        def forward(self, x):
            return super().forward(x.clone())

    return Copying(module)


def keras_layers(library, noisy):
    layers = library.layers
    noise = [layers.BatchNormalization(), layers.Dropout(0.5)] if noisy else []
    return [layers.Dense(5, "tanh"), *noise, layers.Dense(3, "tanh")]


def keras_sequential(noisy, library="keras", **options):
    keras = need(library)
    reference = keras_reference if library == "keras" else tensorflow_reference
    return Guest(keras.Sequential([keras.Input((4,)), *keras_layers(keras, noisy)]), reference, options)


def keras_functional(noisy):
    keras = need("keras")
    x = keras.Input((4,))
    y = functools.reduce(lambda h, layer: layer(h), keras_layers(keras, noisy), x)
    return Guest(keras.Model(x, y), keras_reference)


def keras_subclass(noisy):
    keras = need("keras")

    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.blocks = keras_layers(keras, noisy)

        def call(self, x):
            for block in self.blocks:
                x = block(x)
            return x

    return Guest(Net(), keras_reference)


def keras_layer(noisy):
    return Guest(need("keras").layers.Dense(3, "tanh"), keras_reference)


def tf_module(noisy):
    tf = need("tensorflow")

    class Net(tf.Module):
        def __init__(self):
            self.w = [tf.Variable(data(4, 5)), tf.Variable(data(5, 3))]

        def __call__(self, x, training=False):
            h = tf.tanh(x @ self.w[0])
            return tf.tanh((tf.nn.dropout(h, 0.5) if training and noisy else h) @ self.w[1])

    return Guest(Net(), tensorflow_reference)


def saved_model(noisy):
    tf, module = need("tensorflow"), tf_module(False).raw
    module.serve = tf.function(module.__call__, input_signature=[tf.TensorSpec((None, 4))])
    with tempfile.TemporaryDirectory() as folder:
        tf.saved_model.save(module, folder)
        return Guest(tf.saved_model.load(folder), tensorflow_reference)


def jax_function(noisy):
    jax = need("jax")

    def net(params, x, key=None, training=False):
        h = jax.numpy.tanh(x @ params["w"][0] + params["b"])
        if noisy and training:
            h = h * jax.random.bernoulli(key, 0.5, h.shape) * 2
        return jax.numpy.tanh(h @ params["w"][1])

    options = {"framework": "jax", "params": {"w": [data(4, 5), data(5, 3)], "b": data(5)}}
    return Guest(net, lambda guest, x, dy: jax_gradients(net, guest.model.params, x, dy), options)


def flax_nnx(noisy):
    nnx = need("flax.nnx")
    rngs = nnx.Rngs(0)
    noise = [nnx.BatchNorm(5, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)] if noisy else []
    model = nnx.Sequential(
        nnx.Linear(4, 5, rngs=rngs), nnx.tanh, *noise, nnx.Linear(5, 3, rngs=rngs), nnx.tanh
    )
    model.eval()

    def reference(guest, x, dy):
        graph, params, rest = nnx.split(model, nnx.Param, ...)
        return jax_gradients(lambda params, x: nnx.clone(nnx.merge(graph, params, rest))(x), params, x, dy)

    return Guest(model, reference)


def flax_linen(noisy):
    nn = need("flax.linen")

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x, train=False):
            h = nn.tanh(nn.Dense(5)(x))
            if noisy:
                h = nn.Dropout(0.5, deterministic=not train)(nn.BatchNorm(not train)(h))
            return nn.tanh(nn.Dense(3)(h))

    def reference(guest, x, dy):
        variables = guest.model.params
        return jax_gradients(
            lambda p, x: Net().apply({**variables, "params": p}, x), variables["params"], x, dy
        )

    return Guest(Net(), reference)


def equinox(noisy):
    eqx, jax = need("equinox"), need("jax")

    class Net(eqx.Module):
        layers: list
        dropout: eqx.nn.Dropout

        def __call__(self, x, *, key=None):
            h = self.dropout(jax.numpy.tanh(jax.vmap(self.layers[0])(x)), key=key)
            return jax.numpy.tanh(jax.vmap(self.layers[1])(h))

    def reference(guest, x, dy):
        params, rest = eqx.partition(eqx.nn.inference_mode(guest.model.model), eqx.is_array)
        return jax_gradients(lambda params, x: eqx.combine(params, rest)(x), params, x, dy)

    layers = [eqx.nn.Linear(*sizes, key=jax.random.key(0)) for sizes in ((4, 5), (5, 3))]
    return Guest(Net(layers, eqx.nn.Dropout(0.5 * noisy)), reference)


def paddle_layer(noisy):
    paddle = need("paddle")
    nn = paddle.nn
    noise = [nn.BatchNorm1D(5), nn.Dropout(0.5)] if noisy else []
    model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), *noise, nn.Linear(5, 3), nn.Tanh())
    for layer in model.sublayers(include_self=True):
        layer.training = False

    def reference(guest, x, dy):
        x, parameters = (
            paddle.to_tensor(x, stop_gradient=False),
            [p for p in model.parameters() if not p.stop_gradient],
        )
        y = model(x)
        dx, *gradients = paddle.grad(y, [x, *parameters], paddle.to_tensor(dy))
        return y, dx, zip(parameters, gradients)

    return Guest(model, reference)


def thinc_model(noisy):
    api = need("thinc.api")
    model = api.chain(api.Sigmoid(5, 4), api.Dropout(0.5 * noisy), api.Sigmoid(3, 5))

    def reference(guest, x, dy):
        twin = model.copy()
        for node in twin.walk():
            for name in filter(node.has_grad, node.param_names):
                node.get_grad(name).fill(0)
        y, backprop = twin(twin.ops.asarray(x.copy()), is_train=False)
        dx = backprop(twin.ops.asarray(dy.copy()))
        return y, dx, [(n.get_param(name), n.get_grad(name)) for n in twin.walk() for name in n.param_names]

    return Guest(model, reference)


GUESTS = {
    "torch": lambda noisy: Guest(torch_module(noisy), torch_reference),
    "torch-in-place": torch_in_place,
    "torch-script": torch_variant(scripted),
    "torch-export": torch_variant(exported),
    "torch-compile": torch_variant(lambda torch, module: torch.compile(module, backend="aot_eager")),
    "torch-lazy": torch_variant(lazy),
    "keras-sequential": keras_sequential,
    "keras-eager": functools.partial(keras_sequential, compile=False),
    "keras-functional": keras_functional,
    "keras-subclass": keras_subclass,
    "keras-layer": keras_layer,
    "tf-legacy": functools.partial(keras_sequential, library="tf_keras"),
    "tf-module": tf_module,
    "tf-saved": saved_model,
    "jax-function": jax_function,
    "flax-nnx": flax_nnx,
    "flax-linen": flax_linen,
    "equinox": equinox,
    "paddle": paddle_layer,
    "thinc": thinc_model,
}
NOISY = [name for name in GUESTS if name not in ("torch-export", "keras-layer", "tf-saved")]
WITH_STATISTICS = [name for name in NOISY if name not in ("tf-module", "jax-function", "equinox", "thinc")]
ONE_OF_EACH = ["torch", "keras-sequential", "flax-nnx", "paddle", "thinc"]


def build(name, noisy=False, device="cpu", seed=0, call=True, **options):
    """A wrapped guest with distinct random parameters."""
    if name.startswith("keras"):
        need(BACKEND)
    if device != "cpu" and name == "paddle":
        pytest.skip("Paddle runs on the host")
    guest = GUESTS[name](noisy)
    guest.model = br.wrap(guest.raw, **guest.options | options).to(device)
    if call:
        guest.model(data(2, 4))
        randomize(guest.model, seed)
    return guest


def randomize(model, seed=0):
    for index, (name, weight) in enumerate(model.weights().items()):
        if weight.is_parameter:
            weight.write(weight.fit(name, 0.6 * data(*weight.shape, seed=100 * seed + index), "a test"))


def snapshot(tree):
    return br.to_numpy(tree, copy=True)


def train(model, optimizer, steps, start=0):
    for step in range(start, start + steps):
        y, backward = model.forward(data(6, 4, seed=step))
        backward(y - data(*y.shape, seed=step), inputs=False)
        optimizer.step()
