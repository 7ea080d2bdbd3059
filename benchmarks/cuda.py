"""Crossings and a training step on a GPU, among the frameworks that are installed."""

import importlib
import importlib.util
import itertools

import numpy as np
import torch

import bridges as br
from benchmarks.timing import compare
from bridges.text import format_table

IMPORTS = {"cupy": "cupy", "torch": "torch", "jax": "jax.dlpack"}


def crossings() -> None:
    rows = []
    names = [name for name in IMPORTS if importlib.util.find_spec(name)]
    for (source, target), size in itertools.product(itertools.permutations(names, 2), (64, 2**28)):
        x = br.convert(torch.ones(size, device="cuda"), source, copy=True)
        ours, bare = getattr(br, f"to_{target}"), importlib.import_module(IMPORTS[target]).from_dlpack
        assert np.array_equal(br.to_numpy(ours(x)[:64]), br.to_numpy(bare(x)[:64]))
        result = compare(lambda: ours(x), lambda: bare(x))  # noqa: B023
        rows.append((f"{source} -> {target}", size * 4, *result.cells()))
    print(format_table(("crossing", "bytes", "ours, us", "from_dlpack, us", "speed-up"), rows))


if __name__ == "__main__":
    import cupy, jax  # noqa

    br.share_gpu_memory()
    print(torch.cuda.get_device_name())
    crossings()
