"""A hosted model under its host's function transforms, beside the same transform in its own framework."""

from functools import partial

import jax
import torch

import bridges as br
from benchmarks import architectures
from benchmarks.measure import Case
from benchmarks.networks import batch, jax_mlp, jax_params, torch_mlp, wrapped_jax_mlp

DEEP_BERT = architectures.bert("narrow BERT (199 tensors)", (8, 32), width=64, layers=12)


# Each of these takes `jax` or `torch.func`, which spell their transforms alike, and `function(params, x)`.
def forward_mode(transforms, function):
    return lambda params, x: transforms.jvp(partial(function, params), (x,), (x,))


def vmap(transforms, function):
    def in_eight_groups(params, x):
        return transforms.vmap(partial(function, params))(x.reshape(8, -1, x.shape[-1]))

    return in_eight_groups


def per_example_gradients(transforms, function):
    gradient = transforms.grad(lambda params, example: (function(params, example[None]) ** 2).sum() / 2)
    return transforms.vmap(gradient, (None, 0))


def gradients(transforms, function):
    return transforms.grad(lambda params, x: (function(params, x) ** 2).sum() / 2)


def under_jit(transform, function, params, x):
    compiled, x = jax.jit(transform(jax, function)), jax.numpy.asarray(x)
    return lambda: jax.block_until_ready(compiled(params, x))


def under_torch_func(transform, module, x):
    params = {name: parameter.detach() for name, parameter in module.eval().named_parameters()}
    function = partial(torch.func.functional_call, module)
    return partial(transform(torch.func, function), params, torch.tensor(x))


def hosted_under_jit(transform, module, x):
    function = br.as_jax(module)
    return under_jit(transform, function, function.params, x)


def torch_in_jax_case(name, transform, size, target=None):
    return Case(
        f"{name}, torch in JAX, {size}",
        "torch.func",
        lambda: hosted_under_jit(transform, torch_mlp(size), batch(size)),
        lambda: under_torch_func(transform, torch_mlp(size), batch(size)),
        target,
    )


def jax_in_torch_case(name, transform, size):
    return Case(
        f"{name}, JAX in torch, {size}",
        "native",
        lambda: under_torch_func(transform, br.as_torch(wrapped_jax_mlp(size)), batch(size)),
        lambda: under_jit(transform, jax_mlp, jax_params(size), batch(size)),
    )


def native_gradients(module, x):
    """Plain autograd, which is quicker than `torch.func.grad`."""
    params, x = dict(module.eval().named_parameters()), torch.tensor(x)
    names, sources = list(params), list(params.values())
    return lambda: dict(zip(names, torch.autograd.grad((module(x) ** 2).sum() / 2, sources)))


def cases():
    yield Case(
        f"gradients of a {DEEP_BERT.name} under jit",
        "native",
        lambda: hosted_under_jit(gradients, DEEP_BERT.make(), DEEP_BERT.batch()),
        lambda: native_gradients(DEEP_BERT.make(), DEEP_BERT.batch()),
        target=0.9,
    )
    for size in ("small", "medium"):
        yield torch_in_jax_case("per-example gradients", per_example_gradients, size, target=0.5)
    for name, transform in (("forward mode", forward_mode), ("vmap", vmap)):
        for size in ("small", "large"):
            yield torch_in_jax_case(name, transform, size)
            yield jax_in_torch_case(name, transform, size)
