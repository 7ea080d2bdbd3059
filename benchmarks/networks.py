"""Tanh MLPs, as batch x width x layers."""

import numpy as np
import torch

SIZES = {"small": (32, 64, 3), "medium": (64, 256, 12), "large": (256, 1024, 3)}


def batch(size):
    return np.random.default_rng(0).normal(size=SIZES[size][:2]).astype("float32")


def matrices(size):
    _, width, depth = SIZES[size]
    return list(np.random.default_rng(1).normal(0, width**-0.5, (depth, width, width)).astype("float32"))


def torch_mlp(size):
    layers = []
    for matrix in matrices(size):
        layers += [torch.nn.Linear(*matrix.shape), torch.nn.Tanh()]
        layers[-2].load_state_dict({"weight": torch.tensor(matrix.T), "bias": torch.zeros(len(matrix))})
    return torch.nn.Sequential(*layers)


def keras_mlp(size, keras):
    _, width, depth = SIZES[size]
    model = keras.Sequential(
        [keras.Input((width,)), *(keras.layers.Dense(width, "tanh") for _ in range(depth))]
    )
    model.set_weights([array for matrix in matrices(size) for array in (matrix, np.zeros(width))])
    return model
