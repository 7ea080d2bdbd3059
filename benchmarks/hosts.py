"""Forward and backward of a hosted model, beside the other bridges and the guest on its own."""

from functools import partial

import keras
import thinc.api
import torch

import bridges as br
from benchmarks import peers
from benchmarks.measure import Case
from benchmarks.networks import (
    SIZES,
    USUAL,
    batch,
    jax_mlp,
    jax_params,
    keras_mlp,
    torch_mlp,
    wrapped_jax_mlp,
)
from benchmarks.steps import jax_gradients, torch_gradients
from benchmarks.tensorflow_steps import keras_gradients
from benchmarks.torch_in_jax_peer import torch_in_jax

CLOSE_TO_NATIVE = 1 / 1.1
# Keras on TensorFlow and JAX cannot share their parameters with a guest.
HOST_COPIES = dict.fromkeys(["Keras", "JAX"], 4 * SIZES["large"][1] ** 2 * SIZES["large"][2])


def in_jax(model, x):
    function = br.as_jax(model)
    return jax_gradients(function, function.params, x)


def in_thinc(model, x):
    layer = thinc.api.chain(br.as_thinc(model), thinc.api.noop())

    def pull():
        y, backprop = layer.begin_update(x)
        return backprop(y)

    return pull


def unhosted(model, x):
    def pull():
        y, backward = model.forward(x)
        model.zero_grad()
        return backward(y)

    return pull


GUESTS = {"torch": torch_mlp, "Keras": partial(keras_mlp, keras=keras), "JAX": wrapped_jax_mlp}
HOSTS = {
    "torch": lambda model, x: torch_gradients(br.as_torch(model), x),
    "Keras": lambda model, x: keras_gradients(br.as_keras(model), x),
    "JAX": in_jax,
    "Thinc": in_thinc,
}
NATIVE = {
    "torch": lambda size, x: torch_gradients(torch_mlp(size), x),
    "Keras": lambda size, x: keras_gradients(keras_mlp(size, keras), x),
    "JAX": lambda size, x: jax_gradients(jax_mlp, jax_params(size), x),
}
# The guest, the host, the peer, how it is set up, and the targets.
PEERS = [
    (
        "Keras",
        "torch",
        "by hand",
        lambda size, x: torch_gradients(peers.keras_in_torch_by_hand(keras_mlp(size, keras)), x),
        {"small": 4, "medium": 3},
    ),
    (
        "JAX",
        "torch",
        "torch-jax-interop",
        lambda size, x: torch_gradients(peers.jax_in_torch(jax_mlp, jax_params(size)), x),
        {"small": 5, "medium": 2},
    ),
    (
        "torch",
        "JAX",
        "wrap-torch2jax",
        lambda size, x: jax_gradients(*torch_in_jax(torch_mlp(size), x), x),
        {"small": 2, "medium": 1.5},
    ),
]


def hosted(guest, host, size):
    return HOSTS[host](GUESTS[guest](size), batch(size))


def mixed_chain():
    return unhosted(br.chain(*(make("large") for make in GUESTS.values())), batch("large"))


def stages_one_by_one():
    """The work of the chain, with the batch as each stage's input. Its result is that of an all-torch chain."""
    expected = torch_gradients(torch.nn.Sequential(*(torch_mlp("large") for _ in GUESTS)), batch("large"))()
    stages = [native("large", batch("large")) for native in NATIVE.values()]
    return lambda: [stage() for stage in stages] and expected


def cases():
    for guest, host, peer, theirs, targets in PEERS:
        for size in USUAL:
            sides = partial(hosted, guest, host, size), partial(theirs, size, batch(size))
            yield Case(f"{guest} in {host}, {size}", peer, *sides, targets.get(size))
    for guest, native in NATIVE.items():
        for host in (host for host in HOSTS if host != guest):
            for size, target in (("small", None), ("large", CLOSE_TO_NATIVE)):
                sides = partial(hosted, guest, host, size), partial(native, size, batch(size))
                memory = {"weighed": bool(target), "host_copy": HOST_COPIES.get(host, 0)}
                yield Case(f"{guest} in {host}, {size}", "native", *sides, target, **memory)
    yield Case(
        "mixed chain, large", "native", mixed_chain, stages_one_by_one, CLOSE_TO_NATIVE, 0.2, weighed=True
    )
