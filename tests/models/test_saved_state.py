"""A checkpoint holds what a model keeps beside its weights."""

import collections
import io
import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import bridges as br
from bridges.testing import assert_trees_close
from tests.guests import BACKEND, data
from tests.models.test_checkpoints import saved
from tests.native import need

torch = need("torch")
nn = torch.nn
pytestmark = pytest.mark.filterwarnings("ignore:.*(quantiz|Sparse|TypedStorage).*")


def transfer(first, second):
    br.load(second, io.BytesIO(saved(first)))
    return second


class Extra(nn.Linear):
    def __init__(self, extra=None):
        super().__init__(4, 2)
        self.extra = extra

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state
        if isinstance(state, str) and state == "refused":
            raise RuntimeError("no such state")


def test_extra_state_keeps_its_types():
    plain = {
        1: (2.5, None, True),
        "é": [b"\xff", {3}, 1j, float("inf"), 2**70],
        (1, 2): collections.Counter("aab"),
    }
    plain |= {"torch": [torch.bfloat16, torch.Size([2]), torch.device("cpu")], "scalar": np.float32(2)}
    arrays = [torch.rand(2).bfloat16(), np.arange(3), np.array(["a", "bc"])]
    found = transfer(Extra([plain, arrays]), Extra()).extra
    assert repr(found) == repr([plain, arrays])


def test_state_that_needs_pickle_is_refused(tmp_path):
    with pytest.raises(br.CheckpointError, match=r"stage Extra.*\['f'\] is a function.*pickle"):
        br.save(Extra({"f": transfer}), tmp_path / "model")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (lambda: nn.Sequential(Extra(1), Extra("refused")), "no such state"),
        (lambda: nn.Sequential(Extra(1), nn.Linear(4, 2)), "_extra_state"),
        (lambda: nn.Sequential(nn.Linear(4, 2), nn.Linear(4, 2)), "has no state"),
        (lambda: nn.Sequential(Extra(1), Extra(2), nn.PReLU()), "'2.weight', but the model"),
    ],
)
def test_a_load_that_the_model_refuses_changes_nothing(source, message):
    model = br.wrap(nn.Sequential(Extra(3), Extra(4)))
    before = saved(model)
    with pytest.raises(br.CheckpointError, match=message):
        transfer(source(), model)
    assert saved(model) == before


def with_sparse_buffers():
    module = nn.Linear(4, 2)
    for name, layout in ("coo", torch.sparse_coo), ("csr", torch.sparse_csr), ("csc", torch.sparse_csc):
        module.register_buffer(name, torch.randn(9, 9).relu().to_sparse(layout=layout))
    return module, lambda: [buffer.to_dense() for buffer in module.buffers()]


def quantized(layer, config):
    quantization, x = torch.ao.quantization, torch.tensor(data(3, 1, 4))
    module = quantization.quantize_dynamic(nn.Sequential(layer), {type(layer): getattr(quantization, config)})
    return module, lambda: module(x)


def with_hooks():
    module = nn.Linear(4, 2)
    module.scale, module.total = torch.rand(()), module.bias.sum().item()
    module.register_state_dict_post_hook(lambda m, state, *_: state.update(scale=m.scale))
    module.register_load_state_dict_pre_hook(lambda m, state, *_: setattr(m, "scale", state.pop("scale")))
    module.register_load_state_dict_post_hook(lambda m, _: setattr(m, "total", m.bias.sum().item()))
    return module, lambda: (module.scale, np.array(module.total), module.weight)


def observing():
    module = torch.ao.quantization.PerChannelMinMaxObserver()
    module(torch.rand(next(SIZES), 3))  # Its buffers take the size of the data.
    return module, lambda: module.max_val


SIZES = iter(range(2, 99))


@pytest.mark.parametrize(
    "make",
    [
        with_sparse_buffers,
        with_hooks,
        observing,
        lambda: quantized(nn.Linear(4, 2), "per_channel_dynamic_qconfig"),
        lambda: quantized(nn.Linear(4, 2), "float16_dynamic_qconfig"),
        lambda: quantized(nn.LSTM(4, 2), "default_dynamic_qconfig"),
    ],
)
def test_all_of_torchs_state_dict(make):
    (first, expected), (second, found) = make(), make()
    transfer(br.chain(nn.Tanh(), first), br.chain(nn.Tanh(), second))
    assert_trees_close(found(), expected(), rtol=0, atol=0)


WORDS = np.array([["a b\nc"], ["b"], ["b"], ["é"]])
NUMBERS = np.array([[10], [20], [20], [35]])
ADAPTED = {
    "normalization": (lambda kinds: kinds.Normalization(), NUMBERS.astype("float32")),
    "discretization": (lambda kinds: kinds.Discretization(num_bins=3), NUMBERS.astype("float32")),
    "integers": (lambda kinds: kinds.IntegerLookup(mask_token=0, num_oov_indices=2), NUMBERS),
    "strings": (lambda kinds: kinds.StringLookup(output_mode="multi_hot"), WORDS),
    "text": (lambda kinds: kinds.TextVectorization(9, output_mode="tf_idf", pad_to_max_tokens=True), WORDS),
}


@pytest.mark.parametrize("kind", ADAPTED)
@pytest.mark.parametrize("library", ["keras", "tf_keras"])
def test_what_adapt_has_found(library, kind):
    (make, x), kinds = ADAPTED[kind], need(library).layers
    first, second = make(kinds), make(kinds)
    first.adapt(x)
    expected = first(x)
    if not second.built:
        second.build_from_config({"input_shape": x.shape})
    assert_trees_close(transfer(first, second)(x), expected, rtol=0, atol=0)


def keras_normalizing(adapt):
    keras = need("keras")
    model = keras.Sequential([keras.Input((1,)), keras.layers.Normalization()])
    if adapt:
        model.layers[0].adapt(NUMBERS)
    return model


def test_a_keras_normalization_from_version_1_reaches_predict():
    first, second = keras_normalizing(True), keras_normalizing(False)
    metadata = {"bridges": "1", "description": "{}", "dtypes": "{}"}
    second.predict(NUMBERS, verbose=0)
    br.load(second, io.BytesIO(safetensors.numpy.save(safetensors.numpy.load(saved(first)), metadata)))
    assert_trees_close(second.predict(NUMBERS, verbose=0), first(NUMBERS))


def test_a_keras_vocabulary_decides_the_shapes_of_weights_that_come_later():
    keras = need("keras")
    if BACKEND != "tensorflow":
        pytest.skip("lookups compute with TensorFlow")
    first, second = (
        br.wrap(keras.Sequential([keras.layers.IntegerLookup(output_mode="count"), keras.layers.Dense(2)]))
        for _ in range(2)
    )
    first.model.layers[0].adapt(NUMBERS)
    expected = first(NUMBERS)
    assert_trees_close(transfer(first, second)(NUMBERS), expected)


def test_a_keras_text_model_that_was_never_called():
    keras = need("keras")
    if BACKEND != "tensorflow":
        pytest.skip("lookups compute with TensorFlow")

    def make():
        layers = keras.layers.TextVectorization(9, output_sequence_length=2), keras.layers.Embedding(9, 2)
        return br.wrap(keras.Sequential([keras.Input((1,), dtype="string"), *layers]))

    first, x = make(), need("tensorflow").constant(WORDS)
    first.model.layers[0].adapt(WORDS)
    assert_trees_close(transfer(first, make()).model(x), first.model(x))


def test_a_keras_layers_own_variables_and_assets():
    keras = need("keras")

    class Own(keras.layers.Dense):
        def save_own_variables(self, store):
            super().save_own_variables(store)
            store["shift"] = self.shift

        def load_own_variables(self, store):
            self.shift = float(store.pop("shift")[()])
            super().load_own_variables(store)

        def save_assets(self, folder):
            Path(folder, "labels.json").write_text(json.dumps(self.labels))

        def load_assets(self, folder):
            self.labels = json.loads(Path(folder, "labels.json").read_text())

    first, second = Own(2), Own(2)
    for index, layer in enumerate((first, second)):
        layer.shift, layer.labels = index + 0.5, f"label {index}"
        layer.build((None, 4))
    transfer(first, second)
    assert (second.shift, second.labels) == (0.5, "label 0")
    assert_trees_close(second.get_weights(), first.get_weights(), rtol=0, atol=0)


def test_the_guests_of_torch_and_keras_hosts():
    keras = need("keras")
    first, second = (nn.Sequential(br.as_torch(keras_normalizing(adapt))) for adapt in (True, False))
    x = torch.tensor(NUMBERS).float()
    assert_trees_close(transfer(first, second)(x), first(x))
    guests = Extra(1), Extra(2)
    first, second = (keras.Sequential([keras.Input((4,)), br.as_keras(guest)]) for guest in guests)
    assert_trees_close(transfer(first, second)(data(2, 4)), first(data(2, 4)))
    assert_trees_close(guests[1].state_dict(), guests[0].state_dict())
    # Files of version 1 have these names.
    assert list(br.wrap(first).parameters()) == ["0.mirrors.weight", "0.mirrors.bias"]


def test_tensorflows_tables_and_text():
    tf = need("tensorflow")

    def make(word, fixed=1):
        module = type("Tables", (tf.Module,), {"__call__": lambda self, x: x})()
        module.w, module.text = tf.Variable(float(len(word))), tf.Variable(word)
        module.tables = [
            tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1),
            tf.lookup.experimental.DenseHashTable(tf.string, tf.int64, -1, "", "gone", 8),
        ]
        for table in module.tables:
            table.insert([word], tf.constant([7], tf.int64))
        module.fixed = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a"], [fixed]), 0)
        return module

    def contents(module):
        found = [table.lookup(tf.constant(["new", "older"])).numpy().tolist() for table in module.tables]
        return module.w.numpy(), module.text.numpy(), found

    assert contents(transfer(make("new"), make("older"))) == (3, b"new", [[7, -1]] * 2)
    other = make("older", fixed=2)
    with pytest.raises(br.CheckpointError, match="StaticHashTable"):
        transfer(make("new"), other)
    assert contents(other) == (5, b"older", [[-1, 7]] * 2)


def test_thincs_attributes():
    api = need("thinc.api")
    first, second = (api.HashEmbed(2, 50, seed=seed).initialize() for seed in (1, 2))
    x = np.arange(5, dtype="uint64")
    assert_trees_close(transfer(first, second).predict(x), first.predict(x))


def test_the_keras_guest_of_a_thinc_host():
    first, second = (br.as_thinc(keras_normalizing(adapt)) for adapt in (True, False))
    x = NUMBERS.astype("float32")
    assert_trees_close(transfer(first, second).predict(x), first.predict(x))


def test_all_of_paddles_state_dict():
    class Counting(need("paddle").nn.Linear):
        def state_dict(self, *args, **kwargs):
            return super().state_dict(*args, **kwargs) | {"count": self.count}

        def set_state_dict(self, state):
            self.count = state["count"]

    first, second = Counting(2, 2), Counting(2, 2)
    first.count, second.count = 1, 2
    assert transfer(first, second).count == 1


def test_an_nnx_variable_that_holds_no_array():
    nnx = need("flax.nnx")
    first, second = (nnx.Linear(2, 2, rngs=nnx.Rngs(seed)) for seed in (1, 2))
    first.seen, second.seen = nnx.Variable(5), nnx.Variable(0)
    assert transfer(first, second).seen + 0 == 5
