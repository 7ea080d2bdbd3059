"""Peak memory of the large models: `python -m benchmarks.memory`. It needs Linux and glibc."""

import argparse
import ctypes
import gc
import re
from pathlib import Path

from benchmarks import hosts, training
from benchmarks.report import append_markdown
from bridges.text import format_bytes, format_table

LIBC = ctypes.CDLL("libc.so.6")
M_MMAP_THRESHOLD = -3
alive = []  # memory that one measurement frees must not count for the next


def status(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def resident():
    gc.collect()
    LIBC.malloc_trim(0)
    return status("VmRSS")


def peak_bytes(set_up):
    """What the model and three calls add to the resident memory at most."""
    alive.append(set_up())
    alive[-1]()  # loads and compiles what a second set-up can use again
    before, work = resident(), set_up()
    alive.append(work)
    work()
    resident()
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    for _ in range(3):
        work()
    return status("VmHWM") - before


def row(case):
    ours, theirs = peak_bytes(case.ours), peak_bytes(case.theirs)
    limit = 1.1 + case.host_copy / theirs
    verdict = f"at most {limit:.2f}x {'met' if ours / theirs <= limit else 'MISSED'}"
    return case.work, case.against, format_bytes(ours), format_bytes(theirs), f"{ours / theirs:.2f}x", verdict


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.memory")
    parser.add_argument("--only", default="", help="a regular expression that picks rows by 'work / against'")
    parser.add_argument("--markdown", type=Path, help="append the table to this file")
    options = parser.parse_args()
    LIBC.mallopt(M_MMAP_THRESHOLD, 2**16)  # Freed arrays go back at once, which would distort timings.
    cases = [case for suite in (training, hosts) for case in suite.cases() if case.weighed]
    header = "peak memory", "against", "ours", "theirs", "ratio", "target"
    rows = [row(case) for case in cases if re.search(options.only, case.name)]
    print(format_table(header, rows))
    append_markdown(options.markdown, header, rows)
