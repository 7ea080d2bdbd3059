import pickle

import numpy as np
import pytest

import bridges as br
from bridges.testing import assert_trees_close
from tests.guests import GUESTS, NOISY, ONE_OF_EACH, build, data, snapshot, train
from tests.models.test_optimizers import with_own_sgd
from tests.native import need

torch = need("torch")
REFUSED = ["tf-saved", "torch-export"]


def round_trip(thing):
    return pickle.loads(pickle.dumps(thing))


@pytest.mark.parametrize("name", [name for name in GUESTS if name not in REFUSED])
def test_every_guest_comes_back_with_its_weights_state_and_generators(name, device):
    model, x = build(name, name in NOISY, device).model, data(2, 4)
    twin = round_trip(model)
    found, expected = ({key: w.read() for key, w in each.weights().items()} for each in (twin, model))
    assert_trees_close(found, expected, rtol=0, atol=0)
    assert set(twin.weights().values()).isdisjoint(model.weights().values())
    assert_trees_close(twin(x), model(x))


@pytest.mark.parametrize("name", REFUSED)
def test_what_its_framework_cannot_serialise_is_refused(name):
    with pytest.raises(br.UnsupportedOperationError, match=r"cannot be pickled.*bridges\.save"):
        pickle.dumps(build(name, call=False).model)


def test_a_paddle_optimizer_is_refused():
    with pytest.raises(br.UnsupportedOperationError, match="Paddle optimizer"):
        pickle.dumps(with_own_sgd("paddle", 0.1))


def test_the_options_of_wrap_are_kept():
    options = {"training": False, "no_grad": 0, "mixed_precision": "float16", "copy": False}
    model, x = br.wrap(build("torch", True).raw, name="encoder", **options), data(6, 4)
    model.loss_scale.scale = 8.0
    twin = round_trip(model)
    y, backward = twin.forward(x)
    assert (twin.name, twin.loss_scale.scale, twin.trusting, backward(y)) == ("encoder", 8, True, None)
    assert_trees_close(y, model(x), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["torch", "keras-layer", "flax-nnx"])
def test_a_model_that_is_used_twice_stays_one(name):
    guest = build(name)
    model = br.add(br.frozen(guest.model), guest.model, guest.raw, br.wrap(guest.raw.__call__))
    twin = round_trip(model)
    assert list(twin.parameters()) == list(model.parameters())


def test_keras_keeps_what_is_frozen_and_the_users_functions():
    keras = need("keras")
    guest = build("keras-subclass")
    guest.raw.blocks[0].trainable = guest.raw.blocks[1].bias.trainable = False
    model = br.chain(guest.model, keras.layers.Dense(2, activation=lambda x: x * x))
    twin, x = round_trip(model), data(2, 4)  # The last stage has no weights yet.
    twin.forward(x)[1](data(2, 2))
    assert list(twin.gradients()) == ["0.blocks.1.kernel", "1.kernel", "1.bias"]
    assert (twin(x) >= 0).all()


def test_a_keras_subclass_with_no_config_keeps_its_attributes():
    keras = need("keras")

    class Scale(keras.Layer):
        def __init__(self, inner):
            super().__init__()
            self.inner, self.factor = inner, 1.0

        def call(self, x):
            return self.inner(x) * self.factor

    scale, x = Scale(keras.layers.Dense(4)), keras.Input((4,))
    raw = keras.Model(x, scale(scale(x) + x))
    raw.compile("sgd", "mse", metrics=["mae"])
    scale.factor = 3.0
    model = br.wrap(raw)
    twin = round_trip(model)
    for each in (model, twin):
        train(each, br.SGD(each, 0.01), 2)
    assert_trees_close(twin.model(data(2, 4)), raw(data(2, 4)))


def test_keras_stages_that_share_a_layer_are_refused():
    keras = need("keras")
    shared = build("keras-layer").raw
    with pytest.raises(br.UnsupportedOperationError, match="shares weights"):
        pickle.dumps(br.add(shared, keras.Sequential([keras.Input((4,)), shared])))
    assert_trees_close(round_trip(br.wrap(shared)).parameters(), br.wrap(shared).parameters())


def test_a_jax_function_keeps_its_state():
    def counting(params, x, state):
        return params * x + state, state + 1

    model = br.wrap(counting, framework="jax", params=data(4), state=np.zeros((), "float32"))
    model.forward(data(4))
    assert_trees_close(round_trip(model)(data(4)), data(4) ** 2 + 1)


@pytest.mark.parametrize("name", [name for name in ONE_OF_EACH if name != "paddle"])
def test_an_optimizer_goes_on_where_it_was(name, device):
    model = br.chain(with_own_sgd(name, 0.05, momentum=0.9), torch.nn.Linear(3, 3)).to(device)
    optimizer = br.Adam(model, lr=0.05, average_decay=0.5, groups={"1.bias": {"amsgrad": True}})
    train(model, optimizer, 2)
    twin, again = round_trip((model, optimizer))
    train(model, optimizer, 2, start=2)
    expected = snapshot((model.parameters(), optimizer.averages))
    train(twin, again, 2, start=2)
    assert again.steps == 4
    assert_trees_close((twin.parameters(), again.averages), expected)
