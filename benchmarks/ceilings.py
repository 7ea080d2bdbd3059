"""How far a target can be reached: the same work with no bridge, or with one that checks nothing, beside the peer."""

from functools import partial

import keras

from benchmarks import glue, hosts, training
from benchmarks.features import fitting
from benchmarks.measure import Case
from benchmarks.networks import batch, jax_params, keras_mlp, torch_mlp
from benchmarks.steps import jax_gradients, torch_gradients

BARE = {
    "JAX": lambda size, x: torch_gradients(glue.BareJaxMlp(jax_params(size)), x),
    "torch": lambda size, x: jax_gradients(*glue.bare_torch_in_jax(torch_mlp(size)), x),
}


def cases():
    rows = {case.name: case for suite in (training, hosts) for case in suite.cases()}
    for case in rows.values():
        if case.target and case.against == "Thinc":
            yield case._replace(
                work=f"native {case.work}", ours=rows[f"{case.work} / native"].theirs, target=None
            )
    for guest, host, peer, theirs, targets in hosts.PEERS:
        for size in targets:
            work = f"bare glue for {guest} in {host}" if guest in BARE else f"native {guest}, not in {host}"
            sides = (partial(side, size, batch(size)) for side in ((hosts.NATIVE | BARE)[guest], theirs))
            yield Case(f"{work}, {size}", peer, *sides)
    yield Case(
        "16 batches of fit, bare callbacks to torch, medium",
        "all Keras",
        lambda: fitting(glue.BareLayer(torch_mlp("medium")), batch("medium")),
        lambda: fitting(keras_mlp("medium", keras), batch("medium")),
    )
