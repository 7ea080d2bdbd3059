"""A user's first program, for whichever frameworks it is given: `python installed.py [framework ...]`.

It imports them in that order, and needs nothing from this checkout.
"""

import importlib
import sys

import numpy as np

import bridges as br
from bridges.testing import check_model

names = sys.argv[1:]
modules = {name: importlib.import_module(name) for name in names}
x = np.random.default_rng(0).normal(size=(8, 4)).astype("float32")


def stage(name, module):
    if name == "torch":
        linear = module.nn.Linear(4, 4)
        return br.wrap(linear, optimizer=module.optim.Adam(linear.parameters(), 0.01))  # which loads triton
    if name == "tensorflow":
        return br.wrap(module.keras.layers.Dense(4))
    if name == "jax":
        return br.wrap(lambda matrix, x: x @ matrix, framework="jax", params=x[:4] / 2)
    if name == "paddle":
        return br.wrap(module.nn.Linear(4, 4))
    return br.wrap(importlib.import_module("thinc.api").Linear(4, 4).initialize())


pipeline = br.chain(
    br.custom(lambda x: (2 * x, lambda dy: 2 * dy)), *(stage(*item) for item in modules.items())
)
check_model(pipeline, x)
optimizer, before = br.Adam(pipeline, 0.01), abs(pipeline(x)).mean()
for _ in range(20):
    y, backward = pipeline.forward(x)
    backward(y)
    optimizer.step()
assert not names or abs(pipeline(x)).mean() < before
print(br.__file__)
