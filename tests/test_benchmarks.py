"""`make cuda` gets few minutes on a GPU, so all that a CPU can show of it is tried here."""

import subprocess
import sys
import time
from operator import attrgetter

import pytest

from benchmarks.cuda import rows
from benchmarks.cuda.runs import PytestRun
from benchmarks.cuda.summary import format_report
from benchmarks.measure import check_case
from tests.native import ROOT, need

# The peer is no dependency of the tests, and would first compile its C++.
DRY_CASES = [case for case in rows.cases("cpu") if "wrap_torch2jax" not in case.needs]
TROUBLESOME = """
import ctypes, os, pytest

def test_before(): pass
def test_hangs_with_the_gil_held(): ctypes.PyDLL(None).sleep(600)
def test_aborts(): os.abort()
def test_breaks_the_context():
    os.environ["BROKEN"] = "1"
    raise RuntimeError("CUDA error: an illegal memory access was encountered")
def test_after(): assert "BROKEN" not in os.environ
def test_fails(): assert 1 + 1 == 3
def test_lacks_a_framework(): pytest.skip("cupy is not installed")
@pytest.mark.timeout(5)
def test_times(record_property): record_property("timing", ("a step", "native", 0.95, 0.5))
"""


@pytest.mark.parametrize("case", DRY_CASES, ids=attrgetter("work"))
def test_both_sides_of_a_gpu_row_agree_in_a_dry_run(case, monkeypatch):
    monkeypatch.setattr("benchmarks.loops.RATE", 1e-2)  # A wrong update then shows in the next loss.
    for module in case.needs:
        need(module)
    check_case(case)


def test_a_row_names_the_framework_that_it_lacks(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(pytest.skip.Exception, match="torch is not installed"):
        rows.test_speed(rows.crossing_case("numpy", "torch", 4, "cpu"), record_property=None)


def test_a_dry_run_reports_its_timings(tmp_path):
    need("torch")
    options = ["--dry-run", "--only", "numpy and torch", "--report", str(tmp_path / "report.md")]
    subprocess.run([sys.executable, "-m", "benchmarks.cuda", *options], cwd=ROOT, check=True)
    report = (tmp_path / "report.md").read_text()
    assert "| benchmark | 2 | 0 | 0 | 0 | 0 | 0 | 0 |" in report
    assert "| torch -> numpy, 256 B | from_dlpack |" in report


def start(folder, source, test_seconds):
    (folder / "test_fake.py").write_text(source)
    return PytestRun(
        folder / "journal", [str(folder), f"--rootdir={folder}", "--strict-markers"], 1, test_seconds, {}
    )


def outcomes(entries):
    return {entry.test.rpartition("test_")[2]: entry.outcome for entry in entries}


def test_a_run_survives_hangs_and_aborts_and_its_report_names_them(tmp_path):
    (tmp_path / "test_unreadable.py").write_text("import a_module_that_is_missing")
    entries = start(tmp_path, TROUBLESOME, test_seconds=2).finish(time.monotonic() + 300)
    assert outcomes(entries) == {
        "unreadable.py": "failed",
        "before": "passed",
        "hangs_with_the_gil_held": "hung",
        "aborts": "aborted",
        "breaks_the_context": "failed",
        "after": "passed",
        "fails": "failed",
        "lacks_a_framework": "skipped",
        "times": "passed",
    }
    report = format_report("A machine.", {"tests": entries})
    assert "| tests | 3 | 1 | 3 | 1 | 1 | 0 | 0 |" in report
    assert "| a step | native |  |  | 0.50x | 0.95x MISSED |" in report
    for text in ("line 5 in test_hangs_with_the_gil_held", "line 6 in test_aborts", "cupy is not installed"):
        assert text in report


def test_a_run_ends_at_its_deadline_and_keeps_what_it_has(tmp_path):
    psutil, reached = need("psutil"), tmp_path / "reached"
    source = f"""
import pathlib, time
def test_first(): pass
def test_slow(): pathlib.Path({str(reached)!r}).touch(), time.sleep(600)
def test_last(): pass
"""
    run = start(tmp_path, source, test_seconds=600)
    while not reached.exists() and run.process.poll() is None:
        time.sleep(0.05)
    (worker,) = psutil.Process(run.process.pid).children()
    assert outcomes(run.finish(time.monotonic())) == {"first": "passed", "slow": "cut off", "last": "not run"}
    psutil.wait_procs([worker], timeout=1)
    assert not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE


def test_a_run_that_cannot_start_says_why(tmp_path):
    (tmp_path / "conftest.py").write_text("import a_module_that_is_missing")
    (entry,) = start(tmp_path, "", test_seconds=600).finish(time.monotonic() + 300)
    assert entry.outcome == "failed"
    assert "a_module_that_is_missing" in entry.detail
