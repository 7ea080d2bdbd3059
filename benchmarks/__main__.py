"""`python -m benchmarks [suite ...] [--only TEXT] [--chart FILE]`"""

import argparse
import importlib
from pathlib import Path

from benchmarks.measure import time_case
from benchmarks.report import draw_chart, print_timings

SUITES = ["arrays", "training", "hosts", "features", "export", "startup"]

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("suites", nargs="*", default=SUITES, help=f"any of {', '.join(SUITES)}")
parser.add_argument("--only", default="", help="run the rows that contain this text")
parser.add_argument("--chart", type=Path, help="draw the rows that have a target into this picture")
options = parser.parse_args()

everything = []
for name in options.suites:
    suite = importlib.import_module(f"benchmarks.{name}")
    cases = [case for case in suite.cases() if options.only in f"{case.work} {case.against}"]
    timings = [getattr(suite, "time_case", time_case)(case) for case in cases]
    if hasattr(suite, "summarize") and not options.only:
        timings += suite.summarize(timings)
    print_timings(name, timings)
    everything += timings
if options.chart:
    draw_chart([timing for timing in everything if timing.target], options.chart)
