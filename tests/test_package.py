import ast
import graphlib
import re

import pytest

import bridges as br
from bridges.clashes import known_clashes
from tests.native import ROOT, need, run_python

FRAMEWORKS = {
    "torch",
    "tensorflow",
    "keras",
    "tf_keras",
    "jax",
    "jaxlib",
    "flax",
    "optax",
    "equinox",
    "transformers",
    "cupy",
    "paddle",
    "thinc",
}
OWN_MODULES = {"tensorflow": {"tf_keras"}, "jax": {"jaxlib", "equinox", "flax", "optax"}}


def test_import_loads_no_framework_and_changes_no_setting():
    run_python(f"""
        import os, sys, threading
        environment = dict(os.environ)
        import bridges as br, bridges.testing, numpy as np
        br.seed(0)
        br.custom(lambda x: (x, lambda dy: dy)).forward(br.to_numpy({{"x": np.ones(2)}}))
        assert not {FRAMEWORKS!r} & sys.modules.keys()
        assert "ml_dtypes" not in sys.modules
        assert br.to_numpy(np.ones(2), dtype="bfloat16").dtype.name == "bfloat16"
        assert dict(os.environ) == environment and threading.active_count() == 1
    """)


def test_torchs_small_floats_cross_before_anything_has_loaded_them():
    need("torch")
    run_python("""
        import sys, torch, bridges as br
        br.wrap(torch.nn.Linear(2, 2)).forward(br.to_numpy(torch.ones(2)))
        assert "ml_dtypes" not in sys.modules
        assert br.to_numpy(torch.ones(2).bfloat16()).tolist() == [1, 1]
    """)


def imported_by(path):
    """The modules that a file imports when it runs, at its top or inside a function."""
    pending = [ast.parse(path.read_text())]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Import):
            yield from (name.name for name in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{name.name}" for name in node.names)
        elif not (isinstance(node, ast.If) and getattr(node.test, "id", "") == "TYPE_CHECKING"):
            pending += ast.iter_child_nodes(node)


SOURCES = sorted((ROOT / "bridges").rglob("*.py"))
# A folder may import those of lower levels, and the single files beside `__init__.py` are below them all.
LEVELS = {"arrays": 1, "autodiff": 2, "models": 3, "frameworks": 5}
LEVELS |= dict.fromkeys(["pipelines", "training", "hosts", "export"], 4)
LEVELS |= dict.fromkeys(["__init__.py", "__main__.py", "testing.py"], 4.5)


def test_imports_point_one_way():
    for path in SOURCES:
        folder, *rest = path.relative_to(ROOT / "bridges").parts
        allowed = {rest[0], *OWN_MODULES.get(rest[0], ())} if folder == "frameworks" else set()
        for module in imported_by(path):
            root, target, *_ = *module.split("."), ""
            assert root not in FRAMEWORKS - allowed, f"{path} imports {module}"
            if root == "bridges" and target != folder:
                assert LEVELS.get(target, 0) <= LEVELS.get(folder, 0), f"{path} imports {module}"


def test_imports_make_no_circle():
    names = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in SOURCES}
    graph = {
        name: {
            part
            for module in imported_by(path)
            for part in (module, module.rpartition(".")[0])
            if part in names
        }
        for name, path in names.items()
    }
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(names)


def test_a_method_is_taken_for_its_model_in_one_place():
    assert [path.name for path in SOURCES if '"__self__", model' in path.read_text()] == ["guest.py"]


@pytest.mark.parametrize("example", ["digits", "tagger"])
def test_examples_learn(example):
    output = run_python(f"import runpy; runpy.run_path({str(ROOT / 'examples' / example)!r} + '.py')").stdout
    assert float(re.search(r"held-out accuracy: ([\d.]+)%", output)[1]) >= 97


def test_the_report_tries_each_pair():
    output = run_python("""
        import bridges.__main__ as report
        everything = report.all_frameworks()
        report.all_frameworks = lambda: [each for each in everything if each.name in ("numpy", "jax")]
        raise SystemExit(report.main())
    """).stdout
    assert re.search(r"numpy <-> jax +cpu +ok", output)


def test_known_clashes():
    assert "triton" in known_clashes({"triton": "3.6", "tensorflow": "2.21.0"})[0]
    assert known_clashes({"triton": "3.6", "tensorflow": "2.22.1", "numpy": "2.5.5"}) == []
    assert "jax<0.12.2" in known_clashes({"jax": "0.12.2", "flax": "0.12.12"})[0]
    assert known_clashes({"jax": "0.12.2"}) == known_clashes({"jax": "0.12.1", "flax": "0.12.12"}) == []
    assert "numpy<2.6" in known_clashes({"tensorflow-cpu": "2.22.1", "numpy": "2.6.0"})[0]


def test_a_framework_that_fails_to_import_gets_the_remedy(tmp_path, monkeypatch):
    (tmp_path / "clashing").mkdir()
    (tmp_path / "clashing/arrays.py").write_text("raise AttributeError('_tf_api_names')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(
        "bridges.clashes.installed_versions", lambda: {"tensorflow": "2.22.1", "numpy": "2.6.0"}
    )
    with pytest.raises(AttributeError, match=r"numpy<2\.6"):
        br.Framework("clashing", "clashing", ("clashing",), "clashing").load("arrays")


@pytest.mark.parametrize("example", ["keras_in_lightning", "torch_in_fit", "torch_in_jax"])
def test_hosted_examples_train_the_original_model(example):
    output = run_python(f"import runpy; runpy.run_path({str(ROOT / 'examples' / example)!r} + '.py')").stdout
    assert float(re.search(r"error of the .*: ([\d.]+)", output)[1]) < 0.1  # it starts near 1
