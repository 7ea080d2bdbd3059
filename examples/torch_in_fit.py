"""Trains a torch module with Keras's `fit`."""

import keras
import torch
from torch import nn

import bridges as br

br.seed(0)
x = torch.randn(512, 4)
target = x[:, :1] * x[:, 1:2]
module = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 1))

model = keras.Sequential([keras.Input((4,)), br.as_keras(module)])
model.compile(keras.optimizers.Adam(0.01), "mse")
model.fit(x.numpy(), target.numpy(), batch_size=64, epochs=20, verbose=2)
print(f"error of the torch module: {nn.functional.mse_loss(module(x), target):.4f}")
