import pytest

import bridges as br
from bridges.testing import assert_trees_close
from tests.guests import build, data, snapshot
from tests.native import need

api = need("thinc.api")
X = data(6, 4)


@pytest.mark.parametrize("name", ["torch", "keras-subclass", "flax-linen"])
def test_bytes_copies_and_averages_inside_a_thinc_chain(name):
    def make():
        guest = build(name, noisy=True, call=False).model
        return guest, api.chain(br.as_thinc(guest), api.Linear(2, 3)).initialize(X=X)

    (guest, model), optimizer = make(), api.Adam(0.05)
    untrained, before = model.copy(), model.predict(X)
    for _ in range(3):
        y, backprop = model.begin_update(X)
        backprop(y)
        model.finish_update(optimizer)
    trained, y = snapshot(guest.parameters()), model.predict(X)
    with model.use_params(optimizer.averages):
        assert abs(model.predict(X) - y).max() > 1e-4
    assert_trees_close(guest.parameters(), trained, rtol=0, atol=0)
    assert_trees_close((make()[1].from_bytes(model.to_bytes()).predict(X), untrained.predict(X)), (y, before))
