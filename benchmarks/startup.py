"""The import, and the first training step of a model. Each is timed in a new process."""

import os
import subprocess
import sys
import tempfile

from benchmarks.measure import Case, summarize_rounds

ROUNDS = 5
TIMED = """
import time
{}
started = time.perf_counter()
{}
print(time.perf_counter() - started)
"""
TORCH = "import torch; from benchmarks.networks import *; from benchmarks.steps import *; x = batch('medium')"
KERAS = (
    f"{TORCH}; import keras; from benchmarks.tensorflow_steps import *; model = keras_mlp('medium', keras)"
)
BYTECODE = tempfile.TemporaryDirectory()


def seconds(set_up, timed):
    # An installed package has its bytecode cached.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": BYTECODE.name}
    command = [sys.executable, "-c", TIMED.format(set_up, timed)]
    return float(subprocess.run(command, env=environment, capture_output=True, check=True).stdout)


def cases():
    yield Case("import bridges", "import numpy", ("", "import bridges"), ("", "import numpy"))
    for name, set_up, ours, native in (
        ("torch", f"{TORCH}; model = torch_mlp('medium')", "model", "torch_step(model, torch.tensor(x))"),
        ("Keras", KERAS, "model", "keras_step(model, x)"),
        (
            "JAX",
            f"{TORCH}; p = jax_params('medium')",
            "br.wrap(jax_mlp, framework='jax', params=p)",
            "jax_step(jax_mlp, p, x)",
        ),
    ):
        yield Case(
            f"first step, {name}, medium",
            "native",
            (set_up, f"wrapped_step({ours}, x)()"),
            (set_up, f"{native}()"),
        )


def time_case(case):
    rounds = [[seconds(*side) for side in (case.ours, case.theirs)] for _ in range(1 + ROUNDS)]
    return summarize_rounds(case, rounds[1:])  # the first writes the bytecode
