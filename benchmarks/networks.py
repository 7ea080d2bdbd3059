"""Tanh MLPs, as batch x width x layers, and their training steps."""

import numpy as np
import torch

import bridges as br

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


def wrapped_step(raw, x):
    model = br.wrap(raw)
    optimizer = br.Adam(model, lr=1e-5)

    def step():
        y, backward = model.forward(x)
        backward(y - x, inputs=False)
        optimizer.step()
        return y

    return step


def torch_step(module, x):
    optimizer = torch.optim.Adam(module.parameters(), lr=1e-5, fused=True)

    def step():
        y = module(x)
        y.backward(y.detach() - x)
        optimizer.step()
        optimizer.zero_grad()
        return y.detach()

    return step
