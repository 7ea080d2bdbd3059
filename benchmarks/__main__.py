"""`python -m benchmarks [arrays] [training] [hosts]`"""

import importlib
import os
import sys

import thinc.api

from benchmarks.timing import print_table

# Thinc needs `tf.keras` to be Keras 2, and `enable_tensorflow` sets its flag where Thinc no longer looks.
os.environ["TF_USE_LEGACY_KERAS"] = "1"
thinc.api.enable_tensorflow()
for module in (thinc.util, thinc.shims.tensorflow, thinc.layers.tensorflowwrapper):
    module.tf, module.has_tensorflow = thinc.compat.tensorflow, True

for name in sys.argv[1:] or ["arrays", "training", "hosts"]:
    print_table(name, importlib.import_module(f"benchmarks.{name}").run())
