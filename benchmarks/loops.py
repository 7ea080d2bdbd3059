"""A training step and an inference call, as the users of each host write them, on any device.

A step takes half the squared output as its loss, and returns it as a number, which also waits for a
GPU. It updates with plain SGD: the hosts' own Adams differ in speed, and that is no cost of the bridge.
Each loop imports its own framework, since the GPU benchmark runs with any of them missing.
"""

import numpy as np

import bridges as br

RATE = 1e-6


def loss_of(y):
    return float(np.square(br.to_numpy(y)).sum()) / 2


def wrapped_training(raw, x):
    model = br.wrap(raw)
    optimizer = br.SGD(model, lr=RATE)

    def step():
        y, backward = model.forward(x)
        backward(y, inputs=False)
        optimizer.step()
        return loss_of(y)

    return step


def wrapped_inference(raw, x):
    model = br.wrap(raw)
    return lambda: model(x)


def torch_training(module, x, with_dx=False):
    import torch

    optimizer = torch.optim.SGD(module.train().parameters(), RATE, fused=True)

    def step():
        y = module(x.detach().requires_grad_() if with_dx else x)
        y.backward(y.detach())
        optimizer.step()
        optimizer.zero_grad()
        return loss_of(y.detach())

    return step


def torch_inference(module, x):
    import torch

    module.eval()
    return torch.no_grad()(lambda: module(x))


def jax_training(function, x):
    import jax

    def update(params, state, key, x):
        key, subkey = jax.random.split(key)
        y, pull, state = jax.vjp(
            lambda params: function.train(params, state, subkey, x), params, has_aux=True
        )
        return y, jax.tree.map(lambda value, gradient: value - RATE * gradient, params, *pull(y)), state, key

    update = jax.jit(update, donate_argnums=(0, 1))
    carried = [*jax.tree.map(jax.numpy.copy, (function.params, function.state)), jax.random.key(0)]

    def step():
        y, *carried[:] = jax.block_until_ready(update(*carried, x))
        return loss_of(y)

    return step


def jax_inference(function, x):
    import jax

    compiled, params = jax.jit(function), function.params
    return lambda: compiled(params, x).block_until_ready()


def tensorflow_training(model, x, with_dx=False):
    import keras
    import tensorflow as tf

    optimizer = keras.optimizers.SGD(RATE)

    @tf.function
    def update(x):
        with tf.GradientTape() as tape:
            inputs = [x] if with_dx else []
            tape.watch(inputs)
            y = model(x, training=True)
        gradients, dx = tape.gradient(y, (model.trainable_weights, inputs), y)
        optimizer.apply(gradients, model.trainable_weights)
        return y, dx

    return lambda: loss_of(update(x)[0])


def tensorflow_inference(model, x):
    import tensorflow as tf

    compiled = tf.function(lambda x: model(x, training=False))
    return lambda: compiled(x)


def keras_training(layer, x):
    """This is the step of `fit`, which every backend has."""
    import keras

    model = keras.Sequential([keras.Input(tuple(x.shape[1:]), dtype=keras.ops.dtype(x)), layer])
    model.compile(keras.optimizers.SGD(RATE), lambda _, y: keras.ops.sum(y * y) / 2)
    labels = keras.ops.zeros(x.shape[0])

    def step():
        model.reset_metrics()
        return model.train_on_batch(x, labels)

    return step


def thinc_training(layer, x):
    import thinc.api

    optimizer = thinc.api.SGD(RATE, grad_clip=0, use_averages=False)

    def step():
        y, backprop = layer.begin_update(x)
        backprop(y)
        layer.finish_update(optimizer)
        return loss_of(y)

    return step


def thinc_inference(layer, x):
    return lambda: layer.predict(x)


def after_one_call(work):
    """Make the first call now, so that the results that are compared depend on one update."""
    work()
    return work
