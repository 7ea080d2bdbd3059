"""Crossings and a training step on a GPU: `python -m benchmarks.cuda`."""

import itertools
from collections.abc import Iterator
from functools import partial

import cupy
import jax
import numpy as np
import torch

import bridges as br
from benchmarks.networks import SIZES, batch, torch_mlp, torch_step, wrapped_step
from benchmarks.timing import Row, compare, print_table

BARE = {"cupy": cupy.from_dlpack, "torch": torch.from_dlpack, "jax": jax.dlpack.from_dlpack}


def finished(step):
    step()
    torch.cuda.synchronize()


def run() -> Iterator[Row]:
    for (source, target), size in itertools.product(itertools.permutations(BARE, 2), (64, 2**28)):
        x = br.convert(torch.ones(size, device="cuda"), source, copy=True)
        ours, bare = partial(getattr(br, f"to_{target}"), x), partial(BARE[target], x)
        np.testing.assert_array_equal(br.to_numpy(ours()[:64]), br.to_numpy(bare()[:64]))
        yield f"{source} -> {target}, {4 * size:,} B", "from_dlpack", *compare(ours, bare).cells()
    for size in SIZES:
        x = batch(size)
        ours = wrapped_step(torch_mlp(size).cuda(), cupy.asarray(x))
        theirs = torch_step(torch_mlp(size).cuda(), torch.tensor(x).cuda())
        np.testing.assert_allclose(br.to_numpy(ours()), br.to_numpy(theirs()), atol=1e-4)
        result = compare(partial(finished, ours), partial(finished, theirs), seconds=0.1)
        yield f"torch step on CuPy data, {size}", "native, fused", *result.cells()


if __name__ == "__main__":
    br.share_gpu_memory()
    print_table(torch.cuda.get_device_name(), run())
