import numpy as np

import bridges as br
from bridges.testing import assert_trees_close, check_gradients
from tests.guests import data, randomize
from tests.native import need

api = need("thinc.api")


def test_an_uninitialized_model_of_ragged_token_ids():
    net = api.chain(api.with_array(api.Embed(4, 9)), api.reduce_mean(), api.Linear(2))
    model = br.wrap(net)
    batch = api.Ragged(np.array([1, 2, 2, 5], "int32"), np.array([3, 1], "int32"))
    model(batch)
    randomize(model)
    y, backward = model.forward(batch)
    assert backward(y).data is None
    ours = br.to_numpy(list(model.gradients().values()), copy=True)
    expected, backprop = net(batch, is_train=True)
    backprop(expected)
    theirs = [node.get_grad(name) for node in net.walk() for name in node.param_names]
    assert_trees_close((y, ours), (expected, theirs))


def test_lists_in_and_out():
    model = br.wrap(api.with_array(api.Mish(3, 4)))
    sequences = [data(2, 4), data(3, 4)]
    model(sequences)
    check_gradients(model, sequences)
