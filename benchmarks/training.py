"""One Adam step of a wrapped model, beside Thinc's wrappers and the framework on its own.

Thinc's wrappers always compute the gradient of the input, so ours does too in the rows against them.
"""

from functools import partial

import jax
import keras
import tf_keras
import torch

from benchmarks import networks
from benchmarks.measure import Case
from benchmarks.networks import USUAL, batch, keras_mlp, normal, torch_mlp
from benchmarks.peers import thinc_step, thinc_wrap
from benchmarks.steps import jax_step, torch_step, wrapped_step
from benchmarks.tensorflow_steps import keras_step

TARGETS = {
    "torch step, small": 1.75,
    "torch step, medium": 2,
    "Keras step, small": 10,
    "Keras step, medium": 6,
    "JAX step, medium": 0.9,
    "JAX step, large": 0.95,
}


def torch_cases(name, make, x):
    def ours(with_dx=False):
        return wrapped_step(make(), x, with_dx=with_dx)

    work = f"torch step, {name}"
    yield Case(
        work, "Thinc", partial(ours, True), lambda: thinc_step(thinc_wrap(make()), x), TARGETS.get(work)
    )
    yield Case(work, "native", ours, lambda: torch_step(make(), torch.tensor(x)), weighed=name == "large")


def keras_cases(name, make, x):
    def ours(with_dx=False):
        return wrapped_step(make(keras), x, with_dx=with_dx)

    work = f"Keras step, {name}"
    yield Case(
        work,
        "Thinc",
        partial(ours, True),
        lambda: thinc_step(thinc_wrap(make(tf_keras)), x),
        TARGETS.get(work),
    )
    yield Case(work, "native", ours, lambda: keras_step(make(keras), x), weighed=name == "large")


def jax_case(size):
    def ours():
        model = networks.wrapped_jax_mlp(size)
        step = wrapped_step(model, batch(size))
        return lambda: (step(), jax.block_until_ready(model.params))[0]  # the update runs in the background

    return Case(
        f"JAX step, {size}",
        "native",
        ours,
        lambda: jax_step(networks.jax_mlp, networks.jax_params(size), jax.numpy.asarray(batch(size))),
        TARGETS.get(f"JAX step, {size}"),
        weighed=size == "large",
    )


def cases():
    for size in (*USUAL, "deep"):
        yield from torch_cases(size, partial(torch_mlp, size), batch(size))
        yield from keras_cases(size, partial(keras_mlp, size), batch(size))
        yield jax_case(size)
    # The suite of real models compares such networks with their own frameworks.
    yield next(torch_cases("convnet", networks.torch_convnet, normal(32, 3, 32, 32)))
    yield next(keras_cases("convnet", networks.keras_convnet, normal(32, 32, 32, 3)))
    yield next(torch_cases("transformer", networks.torch_transformer, normal(8, 64, 128)))
