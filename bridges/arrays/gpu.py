"""One GPU for several frameworks."""

import os

from bridges.arrays.registry import arrays_pieces, installed_arrays, loaded_frameworks

# Read by a framework when it first uses a GPU, so they also reach one that is imported later.
_ALLOCATE_ON_DEMAND = {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


def gpu_available() -> bool:
    """Tell whether an installed framework can use a CUDA GPU. It imports them in turn until one can."""
    return any(arrays.reaches("cuda:0") for arrays in installed_arrays())


def share_gpu_memory() -> None:
    """Stop TensorFlow and JAX from reserving most of the GPU, and let CuPy allocate from torch's pool.

    Call it after the imports and before the first array. If that is too late, it raises `DeviceError`.
    """
    pieces = list(arrays_pieces(loaded_frameworks()))
    pool = next(filter(None, (arrays.gpu_pool() for arrays in pieces)), None)
    for arrays in pieces:
        arrays.share_gpu(pool)
    os.environ.update(_ALLOCATE_ON_DEMAND)
