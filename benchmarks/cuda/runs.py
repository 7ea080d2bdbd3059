"""Runs of pytest that end by a deadline, whatever their tests do."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import pytest

from benchmarks.cuda import journal

ROOT = Path(__file__).parents[2]


class PytestRun:
    """Starts pytest at once. It keeps its journal and its output in `folder`, which must be new."""

    def __init__(
        self,
        folder: Path,
        arguments: Sequence[str],
        workers: int,
        test_seconds: float,
        environment: Mapping[str, str],
    ) -> None:
        self.folder = folder
        folder.mkdir()
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--continue-on-collection-errors"]
        command += ["-p", "xdist.plugin", "-n", str(workers), "--max-worker-restart=999", "--maxschedchunk=1"]
        command += ["-p", journal.__name__, "-p", "no:faulthandler", "-p", "no:cacheprovider"]
        # Whatever other plug-ins the environment has stay out, since one could be slow or broken.
        own = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", journal.FOLDER: str(folder)}
        with (folder / "output").open("w") as output:
            self.process = subprocess.Popen(
                [*command, *arguments],
                cwd=ROOT,
                env={**os.environ, **environment, **own, journal.TEST_SECONDS: str(test_seconds)},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # Its workers and their children can then be ended with it.
            )

    def finish(self, deadline: float) -> list[journal.Entry]:
        """Wait until `deadline` on the monotonic clock at most, and return every test's outcome."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(max(0, deadline - time.monotonic()))
        status = self.process.returncode
        self.stop()
        entries = journal.read_journal(self.folder, was_cut_off=status is None)
        has_problems = any(entry.outcome in ("failed", "hung", "aborted", "cut off") for entry in entries)
        is_in_order = status in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)
        if not is_in_order and not (has_problems and status in (None, pytest.ExitCode.TESTS_FAILED)):
            output = (self.folder / "output").read_text(errors="replace")
            entries.append(journal.Entry("pytest itself", "cut off" if status is None else "failed", output))
        return entries

    def stop(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):  # A process may be stuck inside the driver.
            self.process.wait(2)
