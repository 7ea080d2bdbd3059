"""`python -m benchmarks [suite ...] [--only TEXT] [--chart FILE]`"""

import argparse
import importlib
from pathlib import Path

from benchmarks.measure import peak_bytes, time_case
from benchmarks.report import draw_chart, print_timings
from bridges.text import format_bytes, format_table

SUITES = ["arrays", "training", "hosts", "features", "startup"]

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("suites", nargs="*", default=SUITES, help=f"any of {', '.join(SUITES)}")
parser.add_argument("--only", default="", help="run the rows that contain this text")
parser.add_argument("--chart", type=Path, help="draw the rows that have a target into this picture")
options = parser.parse_args()

everything, weighed = [], []
for name in options.suites:
    suite = importlib.import_module(f"benchmarks.{name}")
    cases = [case for case in suite.cases() if options.only in f"{case.work} {case.against}"]
    timings = [getattr(suite, "time_case", time_case)(case) for case in cases]
    if hasattr(suite, "summarize") and not options.only:
        timings += suite.summarize(timings)
    print_timings(name, timings)
    everything += timings
    weighed += [case for case in cases if case.weighed]

peaks = [(case, peak_bytes(case.ours), peak_bytes(case.theirs)) for case in weighed]
rows = [
    (case.work, case.against, *map(format_bytes, both), f"{both[0] / both[1]:.2f}x") for case, *both in peaks
]
if rows:
    print(format_table(("peak memory", "against", "ours", "theirs", "ratio"), rows))
if options.chart:
    draw_chart([timing for timing in everything if timing.target], options.chart)
