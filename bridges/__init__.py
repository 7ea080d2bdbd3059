"""Use arrays and models from several frameworks in one program.

Importing this package loads no framework and changes no global setting.
"""

from typing import Any

from bridges.arrays.convert import convert, to_cupy, to_jax, to_numpy, to_paddle, to_tensorflow, to_torch
from bridges.arrays.framework import Arrays
from bridges.arrays.gpu import gpu_available, share_gpu_memory
from bridges.arrays.memory import empty
from bridges.arrays.registry import Framework, register_framework
from bridges.arrays.registry import framework_named as _framework_named
from bridges.arrays.sequences import Padded, Ragged
from bridges.arrays.transfers import Transfer, TransferLog, record_transfers
from bridges.errors import (
    ArgumentError,
    BackwardError,
    BridgesError,
    CheckpointError,
    ConflictingWritesError,
    CopyRequiredError,
    DeviceError,
    ExportError,
    MissingFrameworkError,
    NestingError,
    NotAModelError,
    OutOfRangeError,
    UnsupportedArrayError,
    UnsupportedOperationError,
)

# The function takes the place of the subpackage of the same name, which this import has already loaded.
from bridges.export.api import export
from bridges.export.examples import OpenAxes
from bridges.hosts.announcing import announce_to_keras as _announce_to_keras
from bridges.hosts.hosting import as_jax, as_keras, as_thinc, as_torch
from bridges.models.arguments import ArgsKwargs
from bridges.models.model import Model
from bridges.models.seeds import seed
from bridges.models.shim import Shim
from bridges.models.wrap import wrap
from bridges.pipelines.branches import add, concatenate, fork, parallel, residual
from bridges.pipelines.combinators import chain, frozen, permute, select, unpack, with_cpu, with_device
from bridges.pipelines.custom import custom
from bridges.pipelines.padding import with_padded
from bridges.pipelines.profile import profile
from bridges.training.checkpoints import load, save
from bridges.training.optimizers import SGD, Adam, AdamW

_announce_to_keras()

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "ArgsKwargs",
    "ArgumentError",
    "Arrays",
    "BackwardError",
    "BridgesError",
    "CheckpointError",
    "ConflictingWritesError",
    "CopyRequiredError",
    "DeviceError",
    "ExportError",
    "Framework",
    "MissingFrameworkError",
    "Model",
    "NestingError",
    "NotAModelError",
    "OpenAxes",
    "OutOfRangeError",
    "Padded",
    "Ragged",
    "Shim",
    "Transfer",
    "TransferLog",
    "UnsupportedArrayError",
    "UnsupportedOperationError",
    "add",
    "as_jax",
    "as_keras",
    "as_thinc",
    "as_torch",
    "chain",
    "concatenate",
    "convert",
    "custom",
    "empty",
    "export",
    "fork",
    "frozen",
    "gpu_available",
    "load",
    "parallel",
    "permute",
    "profile",
    "record_transfers",
    "register_framework",
    "residual",
    "save",
    "seed",
    "select",
    "share_gpu_memory",
    "to_cupy",
    "to_jax",
    "to_numpy",
    "to_paddle",
    "to_tensorflow",
    "to_torch",
    "unpack",
    "with_cpu",
    "with_device",
    "with_padded",
    "wrap",
]  # fmt: skip

# Each of these loads its framework, so it is looked up on first use.
_SHIMS = {
    "PyTorchShim": "torch",
    "TensorFlowShim": "tensorflow",
    "JaxShim": "jax",
    "PaddleShim": "paddle",
    "ThincShim": "thinc",
}


def __getattr__(name: str) -> Any:
    if name not in _SHIMS:
        raise AttributeError(f"module 'bridges' has no attribute {name!r}")
    return getattr(_framework_named(_SHIMS[name]).load("shim"), name)
