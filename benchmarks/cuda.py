"""Crossings and a training step on a GPU: `python -m benchmarks.cuda`."""

import itertools
from functools import partial

import cupy
import jax
import torch

import bridges as br
from benchmarks.measure import Case, time_case
from benchmarks.networks import USUAL, batch, torch_mlp
from benchmarks.report import print_timings
from benchmarks.steps import torch_step, wrapped_step

BARE = {"cupy": cupy.from_dlpack, "torch": torch.from_dlpack, "jax": jax.dlpack.from_dlpack}


def finished(step):
    return lambda: (step(), torch.cuda.synchronize())[0]


def crossing(convert, source, size):
    return partial(convert, br.convert(torch.ones(size, device="cuda"), source, copy=True))


def cases():
    for (source, target), size in itertools.product(itertools.permutations(BARE, 2), (64, 2**24)):
        sides = (
            partial(crossing, convert, source, size)
            for convert in (getattr(br, f"to_{target}"), BARE[target])
        )
        yield Case(f"{source} -> {target}, {4 * size:,} B", "from_dlpack", *sides, seconds=0.02)
    for size in USUAL:
        yield Case(
            f"torch step on CuPy data, {size}",
            "native",
            lambda size=size: finished(wrapped_step(torch_mlp(size).cuda(), cupy.asarray(batch(size)))),
            lambda size=size: finished(torch_step(torch_mlp(size).cuda(), torch.tensor(batch(size)).cuda())),
            target=1 / 1.05,
        )


if __name__ == "__main__":
    br.share_gpu_memory()
    print_timings(torch.cuda.get_device_name(), list(map(time_case, cases())))
