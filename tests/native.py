"""Makes and reads arrays with each framework's own functions, as a reference that is independent of ours."""

import gc
import importlib
import importlib.util
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import ml_dtypes  # noqa: F401 (gives NumPy the names bfloat16 and float8_*)
import numpy as np
import psutil
import pytest
from packaging.version import Version

ROOT = Path(__file__).parent.parent
ON_HOST = ["numpy", "torch", "tensorflow", "jax", "paddle"]
ON_GPU = ["cupy", "torch", "tensorflow", "jax"]
MUTABLE = ["numpy", "torch", "paddle", "cupy"]


def need(module):
    """Import a module. A missing one fails the test, unless the run is declared to be partial."""
    is_optional = module == "cupy" or os.environ.get("BRIDGES_SKIP_MISSING")
    if is_optional and importlib.util.find_spec(module.partition(".")[0]) is None:
        pytest.skip(f"{module} is not installed", allow_module_level=True)
    return importlib.import_module(module)


def need_release(module, release, feature):
    """Skip the test before this release of a framework, because the oldest one itself lacks the feature."""
    installed = need(module).__version__
    if Version(installed).release < Version(release).release:
        pytest.skip(f"{module} {installed} lacks {feature}")


def need_use_counts():
    """Without them we cannot know that a torch tensor's memory is unshared, and make a copy to be safe."""
    if not hasattr(need("torch")._C, "_storage_Use_Count"):
        need_release("torch", "2.7", "a count of a storage's users in its builds for the CPU")


def with_x64():
    jax = need("jax")
    return (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64()


def pairs():
    """Every (source, target, device), with the GPU ones marked."""
    return [(a, b, "cpu") for a in ON_HOST for b in ON_HOST] + [
        pytest.param(a, b, "cuda:0", marks=pytest.mark.cuda) for a in ON_GPU for b in ON_GPU
    ]


def places():
    """Every (framework, device), with the GPU ones marked."""
    return [(name, "cpu") for name in ON_HOST] + [
        pytest.param(name, "cuda:0", marks=pytest.mark.cuda) for name in ON_GPU
    ]


def make(framework, values, device="cpu"):
    """A new, aligned array of the framework."""
    module, values = need(framework), np.array(values, order="C")
    if framework == "numpy":
        block = np.empty(values.nbytes + 64, "uint8")
        out = np.ndarray(values.shape, values.dtype, block, -block.ctypes.data % 64)
        out[...] = values
        return out
    if framework == "cupy":
        return module.asarray(values)
    if framework == "jax":
        target = module.devices("cpu" if device == "cpu" else "cuda")[0]
        return module.numpy.copy(module.device_put(values, target))
    if framework == "tensorflow":
        with module.device("CPU:0" if device == "cpu" else "GPU:0"):
            return module.identity(module.constant(values))
    dtype = getattr(module, values.dtype.name)
    if values.dtype.kind == "V" or values.dtype.name.startswith("float8"):
        values = values.astype("float32")
    if framework == "torch":
        return module.tensor(values).to(device, dtype)
    return module.to_tensor(values).astype(dtype)


def framework_of(x):
    root = type(x).__module__.partition(".")[0]
    return "jax" if root == "jaxlib" else root


def dtype_of(x):
    name = x.dtype.name if framework_of(x) == "tensorflow" else str(x.dtype).rpartition(".")[2]
    return x.dtype if isinstance(x.dtype, np.dtype) else np.dtype(name)


def device_of(x):
    framework = framework_of(x)
    if framework in ("numpy", "paddle", "cupy"):
        return "cuda:0" if framework == "cupy" else "cpu"
    name = x.backing_device if framework == "tensorflow" else str(x.device)
    return "cpu" if "cpu" in name.lower() else "cuda:0"


def read(x):
    """A copy of the values."""
    framework, dtype = framework_of(x), dtype_of(x)
    is_small_float = dtype.name.startswith(("bfloat", "float8"))
    if framework == "torch":
        x = x.detach().cpu().resolve_conj().resolve_neg()
        x = (x.float() if is_small_float else x).numpy()
    elif framework == "paddle":
        x = (x.astype("float32") if is_small_float else x).numpy()
    elif framework == "cupy":
        x = x.get()
    elif framework == "tensorflow":
        x = x.numpy()
    return np.array(x).astype(dtype)


def compute(x):
    """Run a vectorised kernel on `x`, which is when misalignment shows, and return the same values."""
    framework, dtype = framework_of(x), dtype_of(x)
    if dtype.name.startswith("float8") or (framework == "paddle" and dtype.itemsize < 4):
        return x
    if dtype.kind == "b":
        return x & x
    return (
        x
        if framework == "torch" and dtype.kind == "u"
        else x * make(framework, np.ones((), dtype), device_of(x))
    )


def address(x):
    framework = framework_of(x)
    if framework == "tensorflow":
        from bridges.arrays.dlpack import start_of

        x = need("tensorflow").convert_to_tensor(x)
        if device_of(x) != "cpu":
            return start_of(x.__dlpack__())
        return need("tensorflow").reshape(x, [-1]).__array__().ctypes.data
    if framework == "numpy":
        return x.ctypes.data
    if framework == "cupy":
        return x.data.ptr
    return x.unsafe_buffer_pointer() if framework == "jax" else x.data_ptr()


def resident():
    gc.collect()
    return psutil.Process().memory_info().rss


def run_python(code, *, env=None, check=True):
    """Run code in a new process, and return the finished process."""
    path = os.pathsep.join(filter(None, [str(ROOT), (env or {}).get("PYTHONPATH"), os.getenv("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env=os.environ | (env or {}) | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert not check or done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done
