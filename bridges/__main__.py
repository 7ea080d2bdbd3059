"""`python -m bridges`: what is installed, which devices it finds, and whether each pair works.

Every check runs in a process of its own, so that a crash is a line in the report.
"""

import importlib.util
import itertools
import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from bridges.arrays.registry import all_frameworks
from bridges.clashes import gpu_advice, installed_versions, known_clashes
from bridges.text import format_table

_DESCRIBE = """
import importlib, sys
from bridges.arrays.registry import framework_named
framework = framework_named(sys.argv[1])
arrays = framework.load("arrays").ARRAYS if framework.has("arrays") else None
devices = ["cpu", "mps", *(f"cuda:{index}" for index in range(16))]
found = filter(arrays.reaches, devices) if arrays and not arrays.is_holder else []
print(getattr(importlib.import_module(framework.modules[0]), "__version__", "?"), *found)
"""
_CROSS = """
import sys, numpy as np, bridges as br
br.share_gpu_memory()
first, second, *devices = sys.argv[1:]
for device in devices:
    x = br.convert(np.arange(64, dtype="float32"), first, device=device, copy=True)
    y = br.convert(x, second, copy=False)
    back = br.convert(y + y, first)
    assert br.to_numpy(back + x).tolist() == list(range(0, 192, 3)), "wrong values on " + device
print("ok")
"""


def _run(code: str, *arguments: str) -> str:
    """Return the last line that the code prints, or "failed" and why."""
    try:
        done = subprocess.run(
            [sys.executable, "-c", code, *arguments], capture_output=True, text=True, timeout=300
        )
    except subprocess.TimeoutExpired:
        return "failed: no answer in 300 s"
    if done.returncode == 0:
        return done.stdout.strip().splitlines()[-1]
    last = done.stderr.strip().rpartition("\n")[2]
    return f"failed: signal {-done.returncode}" if done.returncode < 0 else f"failed: {last}"


def main() -> int:
    versions = installed_versions()
    print(
        f"bridges {versions.get('framework-bridges', '(not installed)')}, Python {platform.python_version()}"
    )
    print(platform.platform(), end="\n\n")
    installed = [each.name for each in all_frameworks() if importlib.util.find_spec(each.modules[0])]
    with ThreadPoolExecutor(4) as pool:
        described = dict(zip(installed, pool.map(lambda name: _run(_DESCRIBE, name), installed)))
        found = {
            name: [line] if line.startswith("failed") else line.split() for name, line in described.items()
        }
        rows = [(each.name, *found.get(each.name, ["not installed"])) for each in all_frameworks()]
        print(
            format_table(("framework", "version", "devices"), [(*row[:2], " ".join(row[2:])) for row in rows])
        )
        pairs = [
            (first, second, *common)
            for first, second in itertools.combinations(found, 2)
            if (common := [device for device in found[first][1:] if device in found[second][1:]])
        ]
        results = list(pool.map(lambda pair: _run(_CROSS, *pair), pairs))
    rows = [(f"{a} <-> {b}", " ".join(devices), result) for (a, b, *devices), result in zip(pairs, results)]
    advice = known_clashes(versions) + gpu_advice(found, os.environ.get("XLA_FLAGS", ""))
    print("", format_table(("pair", "devices", "result"), rows), *advice, sep="\n")
    return int(any(line.startswith("failed") for line in (*described.values(), *results)))


if __name__ == "__main__":
    sys.exit(main())
