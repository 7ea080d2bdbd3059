"""The GPU benchmark. Its rows are pytest items, so that one that hangs or aborts costs no other its run.

A dry run has the same rows on the CPU, with tiny models and with NumPy in place of CuPy.
"""

import importlib
import importlib.util
import itertools
import os
from functools import partial
from operator import attrgetter

import numpy as np
import pytest

import bridges as br
from benchmarks import architectures, loops
from benchmarks.measure import Case, time_case

DRY_RUN = "BRIDGES_DRY_RUN"
FULL = [architectures.resnet("ResNet-50", (64, 3, 224, 224)), architectures.gpt_2((8, 512))]
TINY = [
    architectures.resnet("ResNet-50", (4, 3, 32, 32), embedding_size=4, hidden_sizes=[8], depths=[1]),
    architectures.gpt_2((2, 8), vocab_size=64, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0),
]


def plain_arrays(device):
    return "numpy" if device == "cpu" else "cupy"


def bare_import(target):
    module = importlib.import_module(target)
    if target == "tensorflow":
        return lambda x: module.experimental.dlpack.from_dlpack(x.__dlpack__())
    return module.dlpack.from_dlpack if target == "jax" else module.from_dlpack


def crossing_case(source, target, size, device):
    def crossing(convert):
        return partial(convert, br.convert(np.ones(size, "float32"), source, device=device, copy=True))

    return Case(
        f"{source} -> {target}, {4 * size:,} B",
        "from_dlpack",
        lambda: crossing(getattr(br, f"to_{target}")),
        lambda: crossing(bare_import(target)),
        target=1 if "jax" in (source, target) else None,
        seconds=0.02,
        needs=(source, target),
    )


def model_cases(architecture, device):
    def set_up(host, training, framework):
        x = br.convert(architecture.batch(), framework, device=device, copy=True)
        return loops.after_one_call(training(host(architecture.make().to(device)), x))

    backend = os.environ.get("KERAS_BACKEND", "tensorflow")
    for place, host, training, needs in (
        ("wrapped", br.wrap, loops.wrapped_training, [plain_arrays(device)]),
        ("in torch", br.as_torch, loops.torch_training, ["torch"]),
        ("in JAX", br.as_jax, loops.jax_training, ["jax"]),
        (f"in Keras on {backend}", br.as_keras, loops.keras_training, [backend, "keras"]),
    ):
        yield Case(
            f"{architecture.name} step, {place}",
            "native",
            partial(set_up, host, training, needs[0]),
            partial(set_up, lambda module: module, loops.torch_training, "torch"),
            target=0.95,
            tolerance=1e-4 if device == "cpu" else 2e-2,  # cuDNN may pick other TF32 kernels for each side.
            needs=("torch", "transformers", *needs),
        )


def torch_under_jit_case(size, device):
    def set_up(is_ours):
        from benchmarks.networks import batch, torch_mlp
        from benchmarks.steps import jax_gradients
        from benchmarks.torch_in_jax_peer import torch_in_jax

        module, x = torch_mlp(size).to(device), br.to_jax(batch(size), device=device)
        if is_ours:
            function = br.as_jax(module)
            return jax_gradients(function, function.params, x)
        return jax_gradients(*torch_in_jax(module, x), x)

    sides = partial(set_up, True), partial(set_up, False)
    needs = "torch", "jax", "optax", "wrap_torch2jax"
    return Case(f"torch under jit, {size}", "wrap-torch2jax", *sides, target=1.5, needs=needs)


def cases(device):
    is_dry = device == "cpu"
    # Bare DLPack cannot take a GPU tensor out of TensorFlow, which refuses the consumer's stream.
    pairs = [*itertools.permutations([plain_arrays(device), "torch", "jax"], 2), ("jax", "tensorflow")]
    for pair, size in itertools.product(pairs, (64,) if is_dry else (64, 2**24)):
        yield crossing_case(*pair, size, device)
    for architecture in TINY if is_dry else FULL:
        yield from model_cases(architecture, device)
    # These come last, since the peer first compiles its C++.
    for size in ("small",) if is_dry else ("small", "medium", "large"):
        yield torch_under_jit_case(size, device)


@pytest.mark.parametrize(
    "case", list(cases("cpu" if os.environ.get(DRY_RUN) else "cuda:0")), ids=attrgetter("name")
)
def test_speed(case, record_property):
    if missing := [name for name in case.needs if importlib.util.find_spec(name) is None]:
        pytest.skip(f"{missing[0]} is not installed")
    record_property("timing", tuple(time_case(case)))  # A worker can send on only built-in types.
