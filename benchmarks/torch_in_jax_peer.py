"""wrap-torch2jax, which stands apart from the other peers because the GPU benchmark runs without them."""

import functools

import torch
from wrap_torch2jax import torch2jax

import bridges as br


def torch_in_jax(module, x):
    """Return a JAX function of the parameters and the input, and the parameters."""
    params = {name: parameter.detach() for name, parameter in module.named_parameters()}
    example = br.convert(x, next(module.parameters()), copy=True)
    function = torch2jax(functools.partial(torch.func.functional_call, module), params, example)
    return function, br.to_jax(params, copy=True)
