import gc
import sys

import pytest

import bridges as br
from tests.guests import ONE_OF_EACH, build, data
from tests.native import resident


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_10_000_steps_and_dropped_passes_leave_memory_flat(name):
    model = build(name).model
    optimizer, x, dy = br.Adam(model), data(256, 4), data(256, 3)

    def run(steps):
        for _ in range(steps):
            model.forward(x)
            model.forward(x)[1](dy)
            optimizer.step()

    run(300)
    memory, blocks = resident(), sys.getallocatedblocks()
    gc.disable()  # a pass must not need the collector to be freed
    try:
        run(10_000)
        uncollected = sys.getallocatedblocks() - blocks
    finally:
        gc.enable()
    assert resident() - memory < 10e6  # the inputs alone add up to 80 MB
    assert uncollected < 20_000
