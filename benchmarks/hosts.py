"""Forward and backward of a hosted model, beside hand-written glue and the guest on its own."""

from collections.abc import Iterator
from functools import partial

import jax
import keras
import numpy as np
import tensorflow as tf
import torch

import bridges as br
from benchmarks.networks import SIZES, batch, keras_mlp, matrices, torch_mlp
from benchmarks.timing import Row, compare


class OverATape(torch.autograd.Function):
    @staticmethod
    def forward(ctx, model, x):
        x = tf.experimental.dlpack.from_dlpack(x.detach().__dlpack__())
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = model(x, training=True)
        ctx.pull = partial(tape.gradient, y, [x, *model.trainable_weights])
        return torch.from_dlpack(y)

    @staticmethod
    def backward(ctx, dy):
        return None, torch.from_dlpack(
            ctx.pull(tf.experimental.dlpack.from_dlpack(dy.contiguous().__dlpack__()))[0]
        )


def in_torch(function, x):
    x = torch.tensor(x, requires_grad=True)
    sources = [x, *(function.parameters() if isinstance(function, torch.nn.Module) else ())]
    return lambda: torch.autograd.grad(function(x), sources, x.detach())[0]


def in_jax(function, params, x):
    x = jax.numpy.asarray(x)
    pull = jax.jit(lambda params, x: jax.vjp(function, params, x)[1](x))
    return lambda: jax.block_until_ready(pull(params, x))[1]


def in_tensorflow(model, x):
    @tf.function
    def pull(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = model(x, training=True)
        return tape.gradient(y, [x, *model.trainable_weights], x)

    x = tf.constant(x)
    return lambda: pull(x)[0]


def jax_mlp(params, x):
    for matrix, bias in params:
        x = jax.numpy.tanh(x @ matrix + bias)
    return x


def run() -> Iterator[Row]:
    for size in SIZES:
        x, params = batch(size), br.to_jax([(m, 0 * m[0]) for m in matrices(size)], copy=True)
        keras_in_torch = in_torch(br.as_torch(keras_mlp(size, keras)), x)
        jax_in_torch = in_torch(br.as_torch(br.wrap(jax_mlp, framework="jax", params=params)), x)
        hosted, native_torch = br.as_jax(torch_mlp(size)), in_torch(torch_mlp(size), x)
        for work, ours, peer, theirs in (
            (
                "Keras in torch",
                keras_in_torch,
                "by hand",
                in_torch(partial(OverATape.apply, keras_mlp(size, keras)), x),
            ),
            ("Keras in torch", keras_in_torch, "native, traced", in_tensorflow(keras_mlp(size, keras), x)),
            ("JAX in torch", jax_in_torch, "native, jitted", in_jax(jax_mlp, params, x)),
            ("torch in JAX", in_jax(hosted, hosted.params, x), "native", native_torch),
            ("torch in Keras", in_tensorflow(br.as_keras(torch_mlp(size)), x), "native", native_torch),
        ):
            np.testing.assert_allclose(ours(), theirs(), atol=1e-3)
            yield f"{work}, {size}", peer, *compare(ours, theirs, seconds=0.05).cells()
