"""The package as users install it, each time into a new environment. These download: `make installs`."""

import itertools
import os
import shutil
import subprocess
import sys

import pytest

from tests.native import ROOT

pytestmark = [pytest.mark.installs, pytest.mark.timeout(3600)]
PINS = dict(
    line.split("==") for line in (ROOT / "requirements-dev.txt").read_text().splitlines() if "==" in line
)
# The pinned torch, since the newest one brings gigabytes of CUDA libraries. The last test takes that one.
TORCH = f"torch=={PINS['torch']}"


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-4000:]
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run("git", "clone", ROOT, "source", cwd=folder)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "./source", cwd=folder)
    return next(folder.glob("*.whl"))


@pytest.fixture
def python(tmp_path):
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    yield lambda *arguments: run(tmp_path / "env/bin/python", *arguments, cwd=tmp_path)
    shutil.rmtree(tmp_path / "env")


def first_program(python, *frameworks):
    assert "site-packages" in python(ROOT / "tests/installed.py", *frameworks)


def test_with_no_framework(python, wheel):
    python("-m", "pip", "install", wheel)
    first_program(python)
    assert "not installed" in python("-m", "bridges")
    with pytest.raises(AssertionError, match=r"pip install .framework-bridges\[torch\]"):
        python("-c", "import bridges, numpy; bridges.to_torch(numpy.ones(2))")


@pytest.mark.parametrize("framework", ["torch", "tensorflow", "jax", "paddle", "thinc"])
def test_with_one_framework(framework, python, wheel):
    python("-m", "pip", "install", f"{wheel}[{framework}]", *([TORCH] if framework == "torch" else []))
    first_program(python, framework)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_digits_example(source, python, wheel):
    location = wheel.as_uri() if source == "wheel" else f"git+file://localhost{ROOT}"
    python(
        "-m",
        "pip",
        "install",
        f"framework-bridges[torch,tensorflow] @ {location}",
        TORCH,
        "scikit-learn",
        "tqdm",
    )
    assert float(python(ROOT / "examples/digits.py").rpartition(" ")[2].rstrip("%\n")) >= 97


def test_the_newest_wheels_in_each_import_order(python, wheel):
    python("-m", "pip", "install", f"{wheel}[torch,tensorflow,jax]")
    for order in itertools.permutations(["torch", "tensorflow", "jax"]):
        first_program(python, *order)
