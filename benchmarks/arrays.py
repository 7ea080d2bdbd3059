"""Conversions, beside bare `from_dlpack` and Thinc's converters."""

import itertools
import statistics
from collections.abc import Iterator
from functools import partial

import jax
import numpy as np
import tensorflow as tf
import thinc.api
import torch

import bridges as br
from benchmarks.timing import Row, compare

BARE = {
    "numpy": np.from_dlpack,
    "torch": torch.from_dlpack,
    "tensorflow": lambda x: tf.experimental.dlpack.from_dlpack(x.__dlpack__()),
    "jax": jax.dlpack.from_dlpack,
}
THINC = {
    ("numpy", "torch"): thinc.api.xp2torch,
    ("torch", "numpy"): thinc.api.torch2xp,
    ("numpy", "tensorflow"): thinc.api.xp2tensorflow,
    ("tensorflow", "numpy"): thinc.api.tensorflow2xp,
    ("torch", "tensorflow"): lambda x: thinc.api.xp2tensorflow(thinc.api.torch2xp(x)),
    ("tensorflow", "torch"): lambda x: thinc.api.xp2torch(thinc.api.tensorflow2xp(x)),
}


def array(framework, shape=(8, 8)):
    return br.convert(np.ones(shape, "float32"), framework, copy=True)


def crossings(peer, converters) -> Iterator[Row]:
    speedups = []
    for (source, target), theirs in converters.items():
        x, ours = array(source), getattr(br, f"to_{target}")
        np.testing.assert_array_equal(ours(x), theirs(x))
        result = compare(partial(ours, x), partial(theirs, x))
        speedups.append(result.speedup)
        yield f"{source} -> {target}", peer, *result.cells()
    yield "geometric mean", peer, "", "", f"{statistics.geometric_mean(speedups):.2f}x"


def run() -> Iterator[Row]:
    yield from crossings("from_dlpack", {pair: BARE[pair[1]] for pair in itertools.permutations(BARE, 2)})
    yield from crossings("Thinc", THINC)
    for source, target in (("numpy", "torch"), ("torch", "tensorflow"), ("tensorflow", "jax")):
        large, small = (partial(br.convert, array(source, size), target) for size in (2**28, 64))
        yield f"{source} -> {target}, 1 GB", "ours, 256 B", *compare(large, small).cells()
    for count in (1_000, 10_000):
        batch = [{"x": array("numpy")} for _ in range(count)]
        by_hand = partial(lambda batch: [{"x": torch.from_dlpack(item["x"])} for item in batch], batch)
        yield (
            f"{count:,} dicts -> torch",
            "from_dlpack in a loop",
            *compare(partial(br.to_torch, batch), by_hand).cells(),
        )
    for size in (8, 2048):
        x = array("numpy", (size, size))[::-1]
        copying = compare(partial(br.to_tensorflow, x), partial(tf.convert_to_tensor, x))
        yield f"reversed {size}x{size} -> tensorflow", "tf.convert_to_tensor", *copying.cells()
