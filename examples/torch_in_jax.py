"""Trains a torch module under `jax.jit`, with optax."""

import jax
import optax
import torch
from torch import nn

import bridges as br

br.seed(0)
x = torch.randn(512, 4)
target = x[:, :1] * x[:, 1:2]
module = nn.Sequential(nn.Linear(4, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.05), nn.Linear(64, 1))
fn, optimizer = br.as_jax(module), optax.adam(0.01)


@jax.jit
def step(params, state, moments, key, x, target):
    def loss(params):
        y, new_state = fn.train(params, state, key, x)
        return ((y - target) ** 2).mean(), new_state

    gradients, state = jax.grad(loss, has_aux=True)(params)
    updates, moments = optimizer.update(gradients, moments)
    return optax.apply_updates(params, updates), state, moments


params, state, moments = fn.params, fn.state, optimizer.init(fn.params)
for key in jax.random.split(jax.random.key(0), 200):
    params, state, moments = step(params, state, moments, key, *br.to_jax((x, target)))
fn.assign(params, state)
print(f"error of the torch module: {nn.functional.mse_loss(module.eval()(x), target):.4f}")
