"""`make cuda`: the CUDA tests and then the GPU benchmark, with the installed frameworks, in 8 minutes at most."""

import argparse
import importlib.util
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.cuda.rows import DRY_RUN
from benchmarks.cuda.runs import ROOT, PytestRun
from benchmarks.cuda.summary import format_overview, format_report
from bridges.clashes import installed_versions

# These count from the start, so the benchmark also gets the time that the tests leave.
END_OF_TESTS, END_OF_BENCHMARK = 270, 460
TEST_SECONDS, ROW_SECONDS = 60, 90
NEEDED = {"xdist": "pytest-xdist", "hypothesis": "hypothesis", "psutil": "psutil", "optree": "optree"}
REPORTED = r"(numpy|cupy.*|torch|tensorflow(-cpu)?|keras|jax|flax|transformers|wrap-torch2jax)"


def is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def list_gpus() -> str:
    try:
        query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        return subprocess.run(query, capture_output=True, text=True, timeout=15, check=True).stdout.strip()
    except (OSError, subprocess.SubprocessError) as error:
        sys.exit(f"Found no GPU ({error}). `make cuda DRY=1` tries the benchmark on the CPU.")


def describe_machine(is_dry: bool) -> str:
    device = "A dry run on the CPU, which says nothing about a GPU" if is_dry else list_gpus()
    versions = [
        " ".join(pair) for pair in sorted(installed_versions().items()) if re.fullmatch(REPORTED, pair[0])
    ]
    return f"{device}. Python {platform.python_version()}, {', '.join(versions)}."


def main() -> int:
    started = time.monotonic()
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cuda", description=__doc__)
    parser.add_argument("--report", type=Path, default=ROOT / "build" / "cuda.md")
    parser.add_argument("--only", default="", help="pick tests and rows, as pytest's -k does")
    parser.add_argument("--dry-run", action="store_true", help="run only the benchmark, tiny and on the CPU")
    options = parser.parse_args()
    if missing := [package for module, package in NEEDED.items() if not is_installed(module)]:
        parser.error(f"some packages are missing. Run: pip install {' '.join(missing)}")
    machine = describe_machine(options.dry_run)
    options.report.parent.mkdir(parents=True, exist_ok=True)

    backends = list(filter(is_installed, ["tensorflow", "torch", "jax"])) or ["numpy"]
    environment = {
        "KERAS_BACKEND": backends[0],
        "BRIDGES_SKIP_MISSING": "1",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
        DRY_RUN: "1" if options.dry_run else "",
    } | ({"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"} if options.dry_run else {})
    results = {}
    # The runs have sessions of their own, so only this process can end them when it is told to end.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        runs = {}

        def start(name, arguments, workers, seconds, **changes):
            print(f"Starting the {name}.", flush=True)
            runs[name] = PytestRun(Path(folder, name), arguments, workers, seconds, environment | changes)

        def finish(deadline):
            for name in list(runs):
                results[name] = runs[name].finish(deadline)
                del runs[name]
            options.report.write_text(format_report(machine, results))

        try:
            if not options.dry_run:
                cores, tests = min(16, os.cpu_count() or 1), ["tests", "-m", "cuda", "-k"]
                start("tests", [*tests, options.only], max(1, cores * 5 // 8), TEST_SECONDS)
                # A process has one Keras backend, so the tests that involve Keras run again on the others.
                for backend in backends[1:] if is_installed("keras") else ():
                    arguments = [*tests, f"keras and ({options.only or 'keras'})"]
                    name = f"tests with Keras on {backend}"
                    start(name, arguments, max(1, cores // 4), TEST_SECONDS, KERAS_BACKEND=backend)
                finish(started + END_OF_TESTS)
            start("benchmark", ["benchmarks/cuda/rows.py", "-k", options.only], 1, ROW_SECONDS)
            finish(started + END_OF_BENCHMARK)
        finally:
            finish(started)
    print(format_overview(machine, results), end="\n\n")
    print(f"The whole report is in {options.report}.")
    return int(any(entry.outcome not in ("passed", "skipped") for run in results.values() for entry in run))


if __name__ == "__main__":
    sys.exit(main())
