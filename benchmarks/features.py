"""Inference, combinators, optimizers, `fit`, checkpoints and pickles, beside the same work in one framework."""

import os
import pickle
import tempfile
from functools import partial
from pathlib import Path

import jax
import keras
import tensorflow as tf
import tf_keras
import torch
from torch import nn
from torch.nn.utils import rnn

import bridges as br
from benchmarks import networks
from benchmarks.hosts import GUESTS
from benchmarks.measure import Case
from benchmarks.networks import batch, keras_mlp, normal, torch_mlp
from benchmarks.peers import thinc_wrap
from benchmarks.steps import RATE, torch_step, wrapped_step

FOLDER = tempfile.TemporaryDirectory()


def inference():
    for name in ("small", "large"):
        make, x = partial(torch_mlp, name), batch(name)
        ours = partial(lambda make, x: partial(br.wrap(make().eval()), x), make, x)
        native = partial(lambda make, x: partial(torch.no_grad(make().eval()), torch.tensor(x)), make, x)
        yield Case(f"torch inference, {name}", "native", ours, native)
    yield Case(
        "torch inference, small",
        "Thinc",
        lambda: partial(br.wrap(torch_mlp("small")), batch("small")),
        lambda: partial(thinc_wrap(torch_mlp("small")).predict, batch("small")),
    )
    for size in ("small", "large"):
        yield from compiled_inference(size, batch(size))


def compiled_inference(size, x):
    def wrapped_keras():
        return partial(br.wrap(keras_mlp(size, keras)), x)

    def native_jax():
        function, params, given = jax.jit(networks.jax_mlp), networks.jax_params(size), br.to_jax(x)
        return lambda: function(params, given).block_until_ready()

    work = f"Keras inference, {size}"
    yield Case(
        work, "native", wrapped_keras, lambda: partial(tf.function(keras_mlp(size, keras)), tf.constant(x))
    )
    yield Case(
        work, "Thinc", wrapped_keras, lambda: partial(thinc_wrap(keras_mlp(size, tf_keras)).predict, x)
    )
    yield Case(
        f"JAX inference, {size}", "native", lambda: partial(networks.wrapped_jax_mlp(size), x), native_jax
    )


# Each combinator of two stages, and the same in plain torch.
COMBINATORS = {
    "chain": (br.chain, lambda a, b, x: b(a(x))),
    "residual": (lambda a, b: br.residual(br.chain(a, b)), lambda a, b, x: x + b(a(x))),
    "add": (br.add, lambda a, b, x: a(x) + b(x)),
    "concatenate": (br.concatenate, lambda a, b, x: torch.cat([a(x), b(x)], -1)),
    "fork, parallel, unpack": (
        lambda a, b: br.chain(
            br.fork(a, b), br.parallel(nn.Tanh(), nn.Tanh()), br.unpack(br.wrap(torch.mul, framework="torch"))
        ),
        lambda a, b, x: a(x).tanh() * b(x).tanh(),
    ),
    "frozen": (lambda a, b: br.chain(br.frozen(a), b), lambda a, b, x: b(torch.no_grad(a)(x))),
    "custom": (
        lambda a, b: br.chain(a, br.custom(lambda x: (2 * x, lambda dy: 2 * dy)), b),
        lambda a, b, x: b(2 * a(x)),
    ),
}


def combinator_case(name, size):
    combine, by_hand = COMBINATORS[name]

    def native():
        stages = nn.ModuleList([torch_mlp(size), torch_mlp(size)])
        return torch_step(
            partial(by_hand, *stages), torch.tensor(batch(size)), parameters=stages.parameters()
        )

    return Case(
        f"{name}, {size}",
        "native",
        lambda: wrapped_step(combine(torch_mlp(size), torch_mlp(size)), batch(size)),
        native,
    )


def long_chain_case(count):
    def stages():
        return [torch_mlp("small") for _ in range(count)]

    return Case(
        f"chain of {count}, small",
        "native",
        lambda: wrapped_step(br.chain(*stages()), batch("small")),
        lambda: torch_step(nn.Sequential(*stages()), torch.tensor(batch("small"))),
    )


def padded_case(count):
    sequences = [normal(5 + index % 36, 64) for index in range(count)]

    def lstm():
        torch.manual_seed(0)
        return nn.LSTM(64, 64, batch_first=True)

    def ours():
        step = wrapped_step(br.chain(br.with_padded(lstm()), br.select(0)), sequences)
        return lambda: step()[0]

    def native():
        module, tensors = lstm(), br.to_torch(sequences)

        def unpacked(tensors):
            return torch.cat(rnn.unpack_sequence(module(rnn.pack_sequence(tensors, enforce_sorted=False))[0]))

        step = torch_step(unpacked, tensors, parameters=module.parameters())
        return lambda: step()[: len(sequences[0])]

    return Case(f"with_padded LSTM, {count} sequences", "native", ours, native)


def optimizer_case(name, **options):
    x = batch("medium")
    return Case(
        " ".join([name, *options]) + ", medium",
        "native",
        lambda: wrapped_step(torch_mlp("medium"), x, getattr(br, name), **options),
        lambda: torch_step(torch_mlp("medium"), torch.tensor(x), getattr(torch.optim, name), **options),
    )


def optimizer_option_case(guest, **options):
    def step(**options):
        return wrapped_step(GUESTS[guest]("medium"), batch("medium"), **options)

    return Case(f"{guest} with {', '.join(options)}, medium", "ours, without", partial(step, **options), step)


def accumulation_case(guest):
    def passes(accumulates):
        model, x = br.wrap(GUESTS[guest]("medium")), batch("medium")

        def work():
            y, backward = model.forward(x)
            if not accumulates:
                model.zero_grad()
            return backward(y)

        return work

    return Case(
        f"{guest} adding up gradients, medium", "ours, without", partial(passes, True), partial(passes, False)
    )


def step_in_torch_case(guest):
    """torch's optimizer leaves its threads spinning while the guest computes."""
    x = batch("medium")
    return Case(
        f"{guest} in torch with torch's Adam, medium",
        "ours, wrapped",
        lambda: torch_step(br.as_torch(GUESTS[guest]("medium")), torch.tensor(x)),
        lambda: wrapped_step(GUESTS[guest]("medium"), x),
    )


def optimizers():
    yield from map(accumulation_case, GUESTS)
    yield from map(step_in_torch_case, ("Keras", "JAX"))
    yield optimizer_case("SGD", momentum=0.9)
    yield optimizer_case("AdamW")
    yield optimizer_case("Adam", amsgrad=True)
    yield from (optimizer_option_case(guest, max_grad_norm=1e-3) for guest in GUESTS)
    yield from (optimizer_option_case(guest, average_decay=0.99) for guest in GUESTS)


def fitting(layer, x):
    options = tf.data.Options()
    options.autotune.enabled = False  # its thread would round each fit up to a power of two
    batches = tf.data.Dataset.from_tensors((x, x)).repeat(16).with_options(options)
    model = keras.Sequential([keras.Input(x.shape[1:]), layer])
    model.compile(keras.optimizers.Adam(RATE), "mse")
    return lambda: model.fit(batches, shuffle=False, verbose=0).history


def fit_case(size):
    return Case(
        f"16 batches of fit, torch guest, {size}",
        "all Keras",
        lambda: fitting(br.as_keras(torch_mlp(size)), batch(size)),
        lambda: fitting(keras_mlp(size, keras), batch(size)),
        target=0.95 if size == "medium" else None,
    )


def checkpoint_case(size):
    ours, theirs = Path(FOLDER.name, "ours"), Path(FOLDER.name, "theirs")

    def torch_save(module):
        with theirs.open("wb") as file:  # bridges.save also waits until the file is on the disk.
            torch.save(module.state_dict(), file)
            file.flush()
            os.fsync(file.fileno())

    def round_trip(save, load):
        module = torch_mlp(size)
        return lambda: (save(module), load(module)) and module[0].weight.detach()

    return Case(
        f"save and load, {size}",
        "torch.save with an fsync",
        partial(round_trip, lambda m: br.save(m, ours), lambda m: br.load(m, ours)),
        partial(
            round_trip,
            torch_save,
            lambda m: m.load_state_dict(torch.load(theirs)),
        ),
    )


def pickle_case(guest, size):
    """Each side gives the first weight of its copy. A JAX function's own pickle is that of its parameters."""
    make, first_weight = {
        "torch": (torch_mlp, lambda module: module[0].weight.detach()),
        "Keras": (GUESTS["Keras"], lambda model: model.weights[0].value),
        "JAX": (networks.jax_params, lambda params: params[0][0]),
    }[guest]

    def round_trip(model, first_weight):
        return lambda: first_weight(pickle.loads(pickle.dumps(model, pickle.HIGHEST_PROTOCOL)))

    return Case(
        f"pickle and unpickle, {guest}, {size}",
        "native",
        lambda: round_trip(
            br.wrap(GUESTS[guest](size)), lambda model: next(iter(model.parameters().values()))
        ),
        lambda: round_trip(make(size), first_weight),
    )


def cases():
    yield from inference()
    yield from (combinator_case(name, "small") for name in COMBINATORS)
    yield from (combinator_case(name, "large") for name in ("chain", "concatenate"))
    yield from map(long_chain_case, (10, 100))
    yield from map(padded_case, (32, 320))
    yield from optimizers()
    yield from map(fit_case, networks.USUAL)
    yield checkpoint_case("small")
    yield from (checkpoint_case(size)._replace(target=1) for size in ("large", "deep"))
    yield from (pickle_case(guest, size) for guest in GUESTS for size in ("small", "large"))
