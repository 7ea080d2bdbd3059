"""Real models, which have hundreds of tensors, wrapped and in each host, beside their own framework."""

import functools
import itertools
from functools import partial

import bridges as br
from benchmarks import architectures, loops
from benchmarks.measure import Case

# On two cores, each of these trains on its first batch, and infers on its second, in 30 to 150 ms.
ARCHITECTURES = {
    "training": [
        architectures.bert("BERT", (8, 48), width=256, layers=4),
        architectures.resnet_18((4, 3, 64, 64)),
        architectures.mobilenet_v3((16, 96, 96, 3)),
    ],
    "inference": [
        architectures.bert("BERT", (16, 64), width=256, layers=4),
        architectures.resnet_18((16, 3, 64, 64)),
        architectures.mobilenet_v3((48, 96, 96, 3)),
    ],
}
# For each place where a model can run: what puts it there, the framework of the batch, and its loops.
PLACES = {
    "wrapped": (br.wrap, "numpy", loops.wrapped_training, loops.wrapped_inference),
    "in torch": (br.as_torch, "torch", loops.torch_training, loops.torch_inference),
    "in Keras": (br.as_keras, "tensorflow", loops.tensorflow_training, loops.tensorflow_inference),
    "in JAX": (br.as_jax, "jax", loops.jax_training, loops.jax_inference),
    "in Thinc": (br.as_thinc, "numpy", loops.thinc_training, loops.thinc_inference),
}
HOMES = {"torch": "in torch", "keras": "in Keras"}


def set_up(model, x, place, task, **options):
    _, framework, training, inference = PLACES[place]
    x = br.convert(x, framework, copy=True)
    return loops.after_one_call(training(model, x, **options)) if task == "training" else inference(model, x)


def bridged(architecture, place, task):
    return set_up(PLACES[place][0](architecture.make()), architecture.batch(), place, task)


@functools.lru_cache(maxsize=1)
def native(architecture, task, with_dx):
    """Rows share their native side, which is slow to build. It always gives its first result."""
    model, home = architecture.make(), HOMES[architecture.framework]
    work = set_up(model, architecture.batch(), home, task, with_dx=with_dx)
    first = work()
    return lambda: (work(), first)[1]


def cases():
    for task, listed in ARCHITECTURES.items():
        for architecture, place in itertools.product(listed, PLACES):
            # Thinc's `backprop` always gives the gradient of a float input.
            with_dx = (task, place) == ("training", "in Thinc") and architecture.batch().dtype.kind == "f"
            yield Case(
                f"{architecture.name} {place}, {task}",
                "native",
                partial(bridged, architecture, place, task),
                partial(native, architecture, task, with_dx),
                target=0.95,
            )
