"""A host's own files hold all of its guest, and not only the weights."""

import numpy as np
import pytest

import bridges as br
from bridges.testing import assert_trees_close
from tests.guests import BACKEND, data
from tests.native import need

need(BACKEND)
keras, torch = need("keras"), need("torch")
X = data(8, 4)


class Scaled(torch.nn.Linear):
    scale = 1

    def get_extra_state(self):
        return self.scale

    def set_extra_state(self, state):
        self.scale = state

    def forward(self, x):
        return super().forward(x) * self.scale


def adapted(scale, spread):
    """Return a pipeline with statistics and extra state that depend on `scale`, and boundaries on `spread`."""
    normalization, buckets = keras.layers.Normalization(), keras.layers.Discretization(num_bins=5)
    normalization.adapt(X * scale + scale)
    buckets.adapt(X * spread)
    head = Scaled(4, 2)
    head.scale = scale
    to_float = br.wrap(lambda x: x.float(), framework="torch")
    model = br.chain(normalization, buckets, to_float, head)
    model(X)
    return model


def through_torch(source, target, folder):
    saved, loaded = (torch.nn.Sequential(br.as_torch(model)) for model in (source, target))
    torch.save(saved.state_dict(), folder / "model.pt")
    loaded.load_state_dict(torch.load(folder / "model.pt", weights_only=True))


def through_keras(source, target, folder):
    saved, loaded = (keras.Sequential([keras.Input((4,)), br.as_keras(model)]) for model in (source, target))
    saved.save_weights(folder / "model.weights.h5")
    loaded.load_weights(folder / "model.weights.h5")


def through_thinc(source, target, folder):
    need("thinc")
    br.as_thinc(target).from_bytes(br.as_thinc(source).to_bytes())


@pytest.mark.parametrize("transfer", [through_torch, through_keras, through_thinc])
def test_a_hosts_file_holds_what_keras_adapted_and_torchs_extra_state(transfer, tmp_path):
    # Keras's weight files never hold a layer's boundaries, whether it is hosted or not.
    source, target = adapted(3, 3), adapted(1, 3 if transfer is through_keras else 1)
    assert not np.allclose(source(X), target(X))
    transfer(source, target, tmp_path)
    assert_trees_close(target(X), source(X))


def test_jax_assigns_the_statistics_that_keras_adapted():
    need("jax")
    source, target = adapted(3, 1), adapted(1, 1)
    target.stages()["3"].guest.model.scale = 3
    fn = br.as_jax(source)
    br.as_jax(target).assign(fn.params, fn.state)
    assert_trees_close(target(X), source(X))


def test_a_state_dict_with_a_part_that_the_keras_guest_lacks_is_refused():
    state = br.as_torch(br.chain(keras.layers.Discretization([0.0]), Scaled(4, 2))).state_dict()
    with pytest.raises(br.CheckpointError, match="no such part"):
        br.as_torch(br.chain(keras.layers.ReLU(), Scaled(4, 2))).load_state_dict(state)
