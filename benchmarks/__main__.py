"""`python -m benchmarks [arrays] [training]`"""

import importlib
import sys

import thinc.api

from bridges.text import format_table

thinc.api.enable_tensorflow()
for name in sys.argv[1:] or ["arrays", "training"]:
    rows = importlib.import_module(f"benchmarks.{name}").run()
    print(
        format_table((name, "against", "ours, us", "theirs, us", "speed-up (quartiles)"), rows),
        end="\n\n",
        flush=True,
    )
