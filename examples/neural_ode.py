"""Trains a neural ODE whose vector field is a torch model. diffrax solves it, and optax trains it."""

import diffrax
import jax
import jax.numpy as jnp
import optax
import torch
from torch import nn

import bridges as br

br.seed(0)
field = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 2))
fn, optimizer = br.as_jax(field), optax.adam(0.03)

# The data are points that turn about the origin.
times = jnp.linspace(0, 1, 5)
starts = jax.random.normal(jax.random.key(0), (64, 2))
turned = (starts[:, 0] + 1j * starts[:, 1]) * jnp.exp(1j * times[:, None])
paths = jnp.stack([turned.real, turned.imag], -1)


def loss(params):
    term = diffrax.ODETerm(lambda t, y, params: fn(params, y))
    saved = diffrax.SaveAt(ts=times)
    solution = diffrax.diffeqsolve(
        term, diffrax.Heun(), 0, 1, 0.125, starts, params, saveat=saved, max_steps=8
    )
    return ((solution.ys - paths) ** 2).mean()


@jax.jit
def step(params, moments):
    error, gradients = jax.value_and_grad(loss)(params)
    updates, moments = optimizer.update(gradients, moments)
    return optax.apply_updates(params, updates), moments, error


params, moments = fn.params, optimizer.init(fn.params)
for _ in range(80):
    params, moments, error = step(params, moments)
fn.assign(params)
print(f"error of the paths: {error:.4f}")
print(f"the torch model's velocity at (1, 0), which should be near (0, 1): {field(torch.eye(2)[0]).detach()}")
