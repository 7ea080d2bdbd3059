"""A pytest plug-in that writes down each test as it starts and ends, so that nothing is lost with a process.

It also ends a worker whose test hangs. pytest-xdist then starts a new worker for the other tests.
"""

import faulthandler
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import pytest

FOLDER, TEST_SECONDS = "BRIDGES_JOURNAL", "BRIDGES_TEST_SECONDS"
# CUDA refuses all further work in a process that has met one of these errors.
FATAL_TO_CUDA = re.compile(
    r"illegal (memory access|instruction)|device-side assert|launch failure|CUDA_ERROR_(ILLEGAL|LAUNCH_FAILED)"
)


class Entry(NamedTuple):
    test: str
    outcome: str  # passed, skipped, failed, hung, aborted, cut off or not run
    detail: str = ""
    timing: list[object] | None = None


def _own_file(suffix: str) -> Path:
    return Path(os.environ[FOLDER], f"{os.getpid()}.{suffix}")


def _write(*entries: Entry) -> None:
    with _own_file("jsonl").open("a") as file:
        file.writelines(json.dumps(entry) + "\n" for entry in entries)


def _entry(report: pytest.TestReport | pytest.CollectReport) -> Entry:
    if report.skipped and isinstance(report.longrepr, tuple):
        return Entry(report.nodeid, "skipped", report.longrepr[2].removeprefix("Skipped: "))
    timing = dict(getattr(report, "user_properties", ())).get("timing")
    return Entry(report.nodeid, report.outcome, report.longreprtext, timing)


def pytest_configure(config):
    config.addinivalue_line("markers", "timeout: belongs to pytest-timeout, whose work this plug-in does")


def pytest_collectreport(report):
    if not report.passed:
        _write(_entry(report))


def pytest_collection_finish(session):
    _write(*(Entry(item.nodeid, "not run") for item in session.items))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    _write(Entry(item.nodeid, "started"))
    with _own_file("stacks").open("w") as stacks:
        # faulthandler has a thread in C, so it also ends a test that hangs with the GIL held.
        faulthandler.enable(stacks)
        faulthandler.dump_traceback_later(float(os.environ[TEST_SECONDS]), file=stacks, exit=True)
        try:
            return (yield)
        finally:
            faulthandler.cancel_dump_traceback_later()
            faulthandler.disable()
            _write(Entry(item.nodeid, "ended"))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    report = yield
    if report.when == "call" or not report.passed:
        _write(_entry(report))
    if report.failed and FATAL_TO_CUDA.search(report.longreprtext):
        os._exit(1)
    return report


def read_journal(folder: Path, was_cut_off: bool) -> list[Entry]:
    """Return the outcome of every test that the processes of one pytest run collected."""
    entries: dict[str, Entry] = {}
    for path in sorted(folder.glob("*.jsonl")):
        for entry in _entries_of(path, was_cut_off):
            if entry.outcome != "not run" or entry.test not in entries:
                entries[entry.test] = entry
    return list(entries.values())


def _entries_of(path: Path, was_cut_off: bool) -> Iterator[Entry]:
    running = None
    for line in path.read_text().split("\n")[:-1]:  # A process that was killed may have left half a line.
        entry = Entry(*json.loads(line))
        if entry.outcome in ("started", "ended", "failed"):
            running = entry.test if entry.outcome == "started" else None
        if entry.outcome not in ("started", "ended"):
            yield entry
    if running:
        stacks = "".join(file.read_text() for file in path.parent.glob(f"{path.stem}.stacks"))
        if stacks.startswith("Timeout"):
            yield Entry(running, "hung", stacks)
        else:
            yield Entry(running, "cut off" if was_cut_off and not stacks else "aborted", stacks)
