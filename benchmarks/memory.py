"""Peak memory of the large models: `python -m benchmarks.memory`. It needs Linux and glibc."""

import ctypes
import gc
import re
from pathlib import Path

from benchmarks import hosts, training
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
    return case.work, case.against, format_bytes(ours), format_bytes(theirs), f"{ours / theirs:.2f}x"


if __name__ == "__main__":
    LIBC.mallopt(M_MMAP_THRESHOLD, 2**16)  # freed arrays go back at once, which would distort timings
    rows = [row(case) for suite in (training, hosts) for case in suite.cases() if case.weighed]
    print(format_table(("peak memory", "against", "ours", "theirs", "ratio"), rows))
