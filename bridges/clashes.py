"""Combinations of installed packages that are known not to work."""

import re
from collections.abc import Mapping, Sequence


def installed_versions() -> dict[str, str]:
    import importlib.metadata  # It is slow to import, and rarely needed.

    return {
        str(each.name).lower().replace("_", "-"): each.version for each in importlib.metadata.distributions()
    }


def release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def known_clashes(versions: dict[str, str]) -> list[str]:
    """Return what is known to go wrong among the installed distributions, and the remedy."""
    clashes = []
    tensorflow = versions.get("tensorflow") or versions.get("tensorflow-cpu")
    if tensorflow and release(tensorflow) <= (2, 22, 1) and release(versions.get("numpy", "0")) >= (2, 6):
        clashes.append(
            f'TensorFlow {tensorflow} cannot be imported with NumPy 2.6 or newer. Run: pip install "numpy<2.6"'
        )
    jax, flax = release(versions.get("jax", "0")), release(versions.get("flax", "0"))
    if jax >= (0, 12, 2) and (0,) < flax <= (0, 12, 12):
        clashes.append(
            f'Flax {versions["flax"]} cannot import NNX with JAX 0.12.2 or newer. Run: pip install "jax<0.12.2" "jaxlib<0.12.2"'
        )
    if "triton" in versions and versions.get("tensorflow", "").startswith(("2.20", "2.21")):
        clashes.append("Loading triton after TensorFlow 2.20 or 2.21 can crash. Upgrade TensorFlow to 2.22.")
    if {"nvidia-nccl-cu12", "nvidia-nccl-cu13"} <= versions.keys():
        clashes.append(
            "NCCL for CUDA 12 and 13 overwrite each other. Install all frameworks for one CUDA version."
        )
    if {"tensorflow", "tensorflow-cpu"} <= versions.keys():
        clashes.append(
            "tensorflow and tensorflow-cpu overwrite each other. Uninstall both, then install one."
        )
    if sum(name.startswith("cupy") for name in versions) > 1:
        clashes.append("Several builds of CuPy overwrite each other. Uninstall all, then install one.")
    return clashes


def gpu_advice(devices: Mapping[str, Sequence[str]], xla_flags: str) -> list[str]:
    """Return what to do about known failures on a GPU, given the devices that each framework finds."""
    if "xla_gpu_enable_command_buffer" in xla_flags or "cuda:0" not in devices.get("jax", ()):
        return []
    return [
        'If a jitted function of your own fails on a converted array with "Failed to set memcpy D2D node '
        "params\", turn off XLA's command buffers: start Python with XLA_FLAGS=--xla_gpu_enable_command_buffer= "
        'or give jax.jit compiler_options={"xla_gpu_enable_command_buffer": ""}.'
    ]
