import numpy as np
import pytest

import bridges as br
from bridges.testing import assert_trees_close
from tests import native
from tests.guests import BACKEND, data, snapshot
from tests.native import need

torch = need("torch")
nn = torch.nn
LENGTHS = [2, 4, 1, 4]  # the longest is as long as there are features and sequences
SEQUENCES = [data(length, 4, seed=index) for index, length in enumerate(LENGTHS)]


@pytest.mark.parametrize(("framework", "device"), native.places())
def test_moves_between_the_forms_are_lossless(framework, device):
    sequences = [*SEQUENCES, data(0, 4)]
    given = [native.make(framework, sequence, device) for sequence in sequences]
    ragged, padded = br.Ragged.from_list(given), br.Padded.from_list(given)
    assert tuple(padded.data.shape) == (5, 4, 4)
    assert native.read(padded.mask).sum(1).tolist() == native.read(padded.lengths).tolist() == [*LENGTHS, 0]
    assert not native.read(padded.data)[~native.read(padded.mask)].any()
    for batch in (ragged, padded, ragged.to_padded(), padded.to_ragged(), br.to_numpy(padded)):
        assert_trees_close(batch.to_list(), sequences, rtol=0, atol=0)
    assert {native.framework_of(x) for x in (*padded.to_list(), padded.mask)} == {framework}


class MaskedMean(nn.Linear):
    def forward(self, x, mask):
        return (super().forward(x) * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


class LastStep(nn.Linear):
    def forward(self, x, lengths):
        return super().forward(x)[torch.arange(len(x)), lengths - 1]


class Convolution(nn.Conv1d):
    def forward(self, x):
        return super().forward(x.mT + 1).mT


def keras_stage(make):
    need(BACKEND)
    keras = need("keras")
    return keras.Sequential([keras.Input((None, 4)), *make(keras.layers)])


def bilstm(layers, **options):
    return layers.Bidirectional(layers.LSTM(2, **options))


# name: the stage, how many calls it takes, and the keywords for one sequence alone
STAGES = {
    "torch lstm": (
        lambda: br.chain(nn.LSTM(4, 2, batch_first=True, bidirectional=True), br.select(0)),
        1,
        None,
    ),
    "torch transformer": (lambda: nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True), 1, None),
    "torch mask": (lambda: MaskedMean(4, 4), 1, lambda n: {"mask": np.ones((1, n), bool)}),
    "torch lengths": (lambda: LastStep(4, 4), 1, lambda n: {"lengths": np.array([n])}),
    "torch convolution": (lambda: Convolution(4, 4, 3, padding=1), 3, None),
    "keras lstm": (lambda: keras_stage(lambda layers: [bilstm(layers, return_sequences=True)]), 1, None),
    "keras pooled": (lambda: keras_stage(lambda layers: [layers.Dense(3), bilstm(layers)]), 1, None),
    "keras convolution": (
        lambda: keras_stage(lambda layers: [layers.Dense(3), layers.Conv1D(4, 3, padding="same")]),
        3,
        None,
    ),
    "torch and keras": (
        lambda: br.chain(nn.Linear(4, 4), keras_stage(lambda layers: [bilstm(layers)])),
        1,
        None,
    ),
}


@pytest.mark.parametrize("name", STAGES)
def test_padding_changes_neither_result_nor_gradient(name, device, monkeypatch):
    make, calls, keywords = STAGES[name]
    stage = br.wrap(make()).to(device)
    alone = [stage.forward(x[None], **(keywords(len(x)) if keywords else {})) for x in SEQUENCES]
    expected = [y[0] for y, _ in alone]
    gradients = [backward(y) for y, backward in alone]
    expected_dx = [(dx.args[0] if keywords else dx)[0] for dx in gradients]
    expected_gradients = snapshot(stage.gradients())
    model = br.with_padded(stage)
    littered = br.Padded(np.full((4, 6, 4), np.nan, "float32"), np.array(LENGTHS))
    littered.data[littered.mask] = np.concatenate(SEQUENCES)

    def as_list(batch):
        return type(batch)(batch.data, LENGTHS).to_list() if hasattr(batch, "lengths") else list(batch)

    for batch in (SEQUENCES, br.Ragged.from_list(SEQUENCES), littered):
        stage.zero_grad()
        y, backward = model.forward(batch)
        dx = backward(y)
        assert type(dx) is type(batch)
        assert type(y) is (type(batch) if expected[0].ndim == 2 else np.ndarray)
        assert_trees_close(
            (as_list(y), as_list(dx), stage.gradients()),
            (expected, expected_dx, expected_gradients),
            atol=1e-4,
        )
    counted, run = [], stage.run
    monkeypatch.setattr(stage, "run", lambda *args: counted.append(1) or run(*args))
    assert_trees_close(as_list(model(SEQUENCES)), expected, atol=1e-4)
    assert len(counted) == calls


@pytest.mark.parametrize("batch_first", [True, False])
def test_a_bare_lstm_returns_its_steps_and_its_state(batch_first):
    lstm = nn.LSTM(4, 4, num_layers=2, bidirectional=True, batch_first=batch_first)
    steps, (h, c) = br.with_padded(lstm)([*SEQUENCES, data(0, 4)])
    for index, x in enumerate(SEQUENCES):
        assert_trees_close((steps[index], (h[:, index], c[:, index])), lstm(torch.tensor(x)))
    assert steps[-1].shape == (0, 8)


def test_token_ids_and_a_residual_over_ragged_data():
    embedding, linear = nn.Embedding(9, 4), nn.Linear(4, 4)
    model = br.chain(br.with_padded(embedding), br.residual(br.with_padded(linear)))
    y = model(br.Ragged(np.array([3, 1, 2]), np.array([1, 2])))
    vectors = embedding(torch.tensor([3, 1, 2]))
    assert_trees_close(y, br.Ragged(vectors + linear(vectors), np.array([1, 2])))


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ([], "at least one"),
        (data(2, 3, 4), r"bridges.Padded\(x, lengths\)"),
        ([data(2, 4), data(2, 3)], "cannot join"),
        (br.Ragged(data(3, 4), np.array([1, 1])), "add up to 2"),
        (br.Padded(data(1, 3, 4), np.array([5])), "up to 5 steps"),
        (br.Padded(data(1, 3, 4), np.array([1.5])), "whole number"),
    ],
)
def test_bad_batches(batch, message):
    with pytest.raises(br.ArgumentError, match=message):
        br.with_padded(nn.Tanh())(batch)


@pytest.mark.parametrize("form", ["ragged", "padded"])
def test_thincs_own_containers(form):
    api = need("thinc.api")
    ops, lstm = api.NumpyOps(), nn.LSTM(4, 3, batch_first=True, bidirectional=True)

    def pack(arrays):
        if form == "padded":
            return ops.list2padded(arrays)
        return api.Ragged(np.concatenate(arrays), np.array(LENGTHS, "int32"))

    def unpack(batch, like):
        if form == "padded":
            return ops.padded2list(api.Padded(batch.data, like.size_at_t, like.lengths, like.indices))
        return np.split(batch.data, np.cumsum(LENGTHS)[:-1])

    xs = [torch.tensor(x, requires_grad=True) for x in SEQUENCES]
    expected = [lstm(x)[0] for x in xs]
    dys = [data(length, 6, seed=9) for length in LENGTHS]
    torch.autograd.backward(expected, [torch.tensor(dy) for dy in dys])

    batch = pack(SEQUENCES)
    (y, (last, _)), backward = br.with_padded(lstm).forward(batch)
    assert type(y) is type(batch)
    assert_trees_close(unpack(y, batch), expected)
    assert_trees_close(last[0], torch.stack([steps[-1, :3] for steps in expected]))
    assert_trees_close(unpack(backward((pack(dys), None)), batch), [x.grad for x in xs])
