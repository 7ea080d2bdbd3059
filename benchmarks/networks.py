"""The models that are timed, with the same weights in every framework."""

import jax
import numpy as np
import torch
from torch import nn

import bridges as br

# Tanh MLPs, as batch x width x layers. The last has ten times the usual depth.
SIZES = {
    "small": (32, 64, 3),
    "medium": (64, 256, 12),
    "large": (256, 1024, 3),
    "deep": (64, 256, 120),
}
USUAL = ("small", "medium", "large")


def normal(*shape):
    return br.to_numpy(np.random.default_rng(0).normal(size=shape), dtype="float32")


def batch(size):
    return normal(*SIZES[size][:2])


def matrices(size):
    _, width, depth = SIZES[size]
    return list(np.random.default_rng(1).normal(0, width**-0.5, (depth, width, width)).astype("float32"))


def torch_mlp(size):
    layers = []
    for matrix in matrices(size):
        layers += [nn.Linear(*matrix.shape), nn.Tanh()]
        layers[-2].load_state_dict({"weight": torch.tensor(matrix.T), "bias": torch.zeros(len(matrix))})
    return nn.Sequential(*layers)


def keras_mlp(size, keras):
    _, width, depth = SIZES[size]
    model = keras.Sequential(
        [keras.Input((width,)), *(keras.layers.Dense(width, "tanh") for _ in range(depth))]
    )
    model.set_weights([array for matrix in matrices(size) for array in (matrix, np.zeros(width))])
    return model


def jax_mlp(params, x):
    for matrix, bias in params:
        x = jax.numpy.tanh(x @ matrix + bias)
    return x


def jax_params(size):
    return br.to_jax([(matrix, 0 * matrix[0]) for matrix in matrices(size)], copy=True)


def wrapped_jax_mlp(size):
    return br.wrap(jax_mlp, framework="jax", params=jax_params(size))


def torch_convnet():
    """For images of shape (3, 32, 32)."""
    torch.manual_seed(0)
    blocks = [
        layer
        for before, after in ((3, 32), (32, 64), (64, 128))
        for layer in (
            nn.Conv2d(before, after, 3, padding=1),
            nn.BatchNorm2d(after),
            nn.ReLU(),
            nn.MaxPool2d(2),
        )
    ]
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(2048, 10))


def keras_convnet(keras):
    """For images of shape (32, 32, 3)."""
    layers = keras.layers
    blocks = [
        layer
        for width in (32, 64, 128)
        for layer in (
            layers.Conv2D(width, 3, padding="same"),
            layers.BatchNormalization(),
            layers.ReLU(),
            layers.MaxPool2D(),
        )
    ]
    model = keras.Sequential([keras.Input((32, 32, 3)), *blocks, layers.Flatten(), layers.Dense(10)])
    for variable in model.trainable_weights:
        variable.assign(0.05 * normal(*variable.shape))
    return model


def torch_transformer():
    """For sequences of width 128."""
    torch.manual_seed(0)
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(128, 4, 512, dropout=0, batch_first=True), 4)
