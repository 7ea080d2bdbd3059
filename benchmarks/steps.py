"""Training steps and gradient passes. All take half the squared output as the loss."""

import jax
import optax
import torch

import bridges as br

RATE = 1e-5


def wrapped_step(raw, x, kind=br.Adam, with_dx=False, **options):
    model = br.wrap(raw)
    optimizer = kind(model, lr=RATE, **options)

    def step():
        y, backward = model.forward(x)
        backward(y, inputs=with_dx)
        optimizer.step()
        return y

    return step


def torch_step(module, x, kind=torch.optim.Adam, parameters=None, **options):
    optimizer = kind(parameters or module.parameters(), lr=RATE, fused=True, **options)

    def step():
        y = module(x)
        y.backward(y.detach())
        optimizer.step()
        optimizer.zero_grad()
        return y.detach()

    return step


def jax_step(function, params, x):
    optimizer = optax.adam(RATE)
    carried = [params, optimizer.init(params)]

    @jax.jit(donate_argnums=(0, 1))
    def update(params, moments, x):
        y, pull = jax.vjp(lambda params: function(params, x), params)
        updates, moments = optimizer.update(pull(y)[0], moments)
        return y, optax.apply_updates(params, updates), moments

    def step():
        y, carried[0], carried[1] = jax.block_until_ready(update(*carried, x))
        return y

    return step


def torch_gradients(function, x):
    x = torch.tensor(x, requires_grad=True)
    sources = [x, *(function.parameters() if isinstance(function, torch.nn.Module) else ())]

    def pull():
        for source in sources:
            source.grad = None
        y = function(x)
        y.backward(y.detach())
        return x.grad

    return pull


def jax_gradients(function, params, x):
    @jax.jit
    def pull(params, x):
        y, vjp = jax.vjp(function, params, x)
        return vjp(y)

    x = jax.numpy.asarray(x)
    return holding(lambda: jax.block_until_ready(pull(params, x))[::-1])


def holding(pull):
    """Keeps all gradients until the next call, as torch does, and returns the first."""
    held = []

    def call():
        held.clear()
        held.extend(pull())
        return held[0]

    return call
