"""One Adam step of a wrapped model, beside Thinc's wrappers and the framework on its own."""

from collections.abc import Iterator

import keras
import numpy as np
import tensorflow as tf
import tf_keras
import thinc.api
import torch

import bridges as br
from benchmarks.networks import SIZES, batch, keras_mlp, torch_mlp, torch_step, wrapped_step
from benchmarks.timing import Row, compare


def thinc_step(model, x):
    optimizer = thinc.api.Adam(1e-5, grad_clip=0, use_averages=False)

    def step():
        y, backward = model.begin_update(x)
        backward(
            br.to_numpy(y - x, copy=True) if model.name == "tensorflow" else y - x
        )  # it needs aligned arrays
        model.finish_update(optimizer)
        return y

    return step


def keras_step(model, x):
    optimizer = keras.optimizers.Adam(1e-5)

    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            y = model(x, training=True)
        optimizer.apply(tape.gradient(y, model.trainable_weights, y - x), model.trainable_weights)
        return y

    return lambda: step(x)


def run() -> Iterator[Row]:
    for size in SIZES:
        x = br.to_numpy(batch(size), copy=True)
        for kind, raw, peer, theirs in (
            ("torch", torch_mlp(size), "Thinc", thinc_step(thinc.api.PyTorchWrapper(torch_mlp(size)), x)),
            ("torch", torch_mlp(size), "native, fused", torch_step(torch_mlp(size), torch.tensor(x))),
            (
                "Keras",
                keras_mlp(size, keras),
                "Thinc",
                thinc_step(thinc.api.TensorFlowWrapper(keras_mlp(size, tf_keras)), x),
            ),
            (
                "Keras",
                keras_mlp(size, keras),
                "native, traced",
                keras_step(keras_mlp(size, keras), tf.constant(x)),
            ),
        ):
            ours = wrapped_step(raw, x)
            np.testing.assert_allclose(ours(), theirs(), atol=1e-4)
            yield f"{kind} step, {size}", peer, *compare(ours, theirs, seconds=0.1).cells()
