"""The steps in TensorFlow. They stand apart because the GPU benchmark uses `steps` without it."""

import keras
import tensorflow as tf

from benchmarks.steps import RATE, holding


def keras_step(model, x):
    optimizer, x = keras.optimizers.Adam(RATE), tf.constant(x)

    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            y = model(x, training=True)
        optimizer.apply(tape.gradient(y, model.trainable_weights, y), model.trainable_weights)
        return y

    return lambda: step(x)


def keras_gradients(model, x):
    @tf.function
    def pull(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = model(x, training=True)
        return tape.gradient(y, [x, *model.trainable_weights], y)

    x = tf.constant(x)
    return holding(lambda: pull(x))
