"""The import, and the first training step of a model. Each is timed in a new process."""

import compileall
import subprocess
import sys

import bridges
from benchmarks.measure import Case, summarize_rounds

ROUNDS = 3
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


def seconds(set_up, timed):
    command = [sys.executable, "-c", TIMED.format(set_up, timed)]
    return float(subprocess.run(command, capture_output=True, check=True).stdout)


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


def check_case(case):
    return [seconds(*side) for side in (case.ours, case.theirs)]


def time_case(case):
    compileall.compile_dir(bridges.__path__[0], quiet=1)  # An installed package has its bytecode cached.
    return summarize_rounds(case, [check_case(case) for _ in range(ROUNDS)])
