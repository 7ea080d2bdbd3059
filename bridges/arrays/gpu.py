"""One GPU for several frameworks."""

import importlib.util
import os

from bridges.arrays.framework import Arrays
from bridges.arrays.registry import Framework, all_frameworks, loaded_frameworks

# Read by a framework when it first uses a GPU, so they also reach one that is imported later.
_ALLOCATE_ON_DEMAND = {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


def arrays_pieces(frameworks: list[Framework]) -> list[Arrays]:
    return [framework.load("arrays").ARRAYS for framework in frameworks if framework.has("arrays")]


def gpu_available() -> bool:
    """Whether an installed framework can use a CUDA GPU. It imports them in turn until one can."""
    installed = [each for each in all_frameworks() if importlib.util.find_spec(each.modules[0])]
    loaded = loaded_frameworks()
    return any(
        arrays.reaches("cuda:0")
        for framework in sorted(installed, key=lambda each: each not in loaded)
        for arrays in arrays_pieces([framework])
    )


def share_gpu_memory() -> None:
    """Stop TensorFlow and JAX from reserving most of the GPU, and let CuPy allocate from torch's pool.

    Call it after the imports and before the first array. If that is too late, it raises `DeviceError`.
    """
    pieces = arrays_pieces(loaded_frameworks())
    pool = next(filter(None, (arrays.gpu_pool() for arrays in pieces)), None)
    for arrays in pieces:
        arrays.share_gpu(pool)
    os.environ.update(_ALLOCATE_ON_DEMAND)
