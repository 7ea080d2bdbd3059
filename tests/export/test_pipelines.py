"""What an exported file takes and gives, whichever frameworks its stages are in."""

import collections

import numpy as np
import pytest

import bridges as br
from tests.export.served import assert_serves, in_tensorflow, shapes_of
from tests.guests import data
from tests.native import need

tf = need("tensorflow")


def times(matrix):
    return in_tensorflow(lambda x: tf.tanh(x @ matrix))


def test_three_frameworks_under_every_combinator(path, device):
    nn, nnx = need("torch.nn"), need("flax.nnx")
    encoder = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
    twice = times(data(4, 4))
    model = br.chain(
        br.with_device(encoder, device),
        br.fork(br.add(twice, times(data(4, 1))), br.frozen(nnx.Linear(4, 4, rngs=nnx.Rngs(0)))),
        br.parallel(br.residual(twice), br.permute(1, 0)),
        br.fork(
            joined=br.concatenate(br.select(0), br.chain(br.select(1), br.permute(-1, 0))),
            product=br.unpack(in_tensorflow(lambda a, b: a @ b)),
        ),
    )
    br.export(model, path, data(1, 4).astype("float64"))
    assert encoder.training
    assert encoder[2].num_batches_tracked == 0
    assert shapes_of(path) == {"input": ["batch", 4], "joined": ["batch", 8], "product": ["batch", "batch"]}
    x = data(6, 4).astype("float64")
    assert_serves(path, {"input": x}, **model(x))


def test_names_follow_arguments_and_keys_and_other_arguments_are_fixed(path):
    pair = collections.namedtuple("Pair", "low high")

    def function(x, batch, scale, *, table, unused):
        return {"x": x, "pair": pair(x * scale, batch["ids"][1] + 1), "rows": [table, table], "none": None}

    ids, table = np.arange(2), data(3, 1)
    br.export(in_tensorflow(function), path, data(2, 4), {"ids": [ids, ids]}, 2.0, table=table, unused=ids)
    assert shapes_of(path)["table"] == [3, 1]
    x, ids = data(7, 4), np.arange(7)
    inputs = {"x": x, "ids_0": ids, "ids_1": ids, "table": table, "unused": ids}
    assert_serves(path, inputs, x_1=x, pair_low=2 * x, pair_high=ids + 1, rows_0=table, rows_1=table)


def test_open_axes_reach_the_axes_that_depend_on_them(path):
    model = br.chain(
        in_tensorflow(lambda images: images["a"][:, ::2] + tf.reduce_sum(images["b"])),
        br.wrap(lambda x: x.reshape(x.shape[0] * x.shape[1], -1).sum(0), framework="jax"),
    )
    br.export(model, path, br.OpenAxes({"a": data(2, 4, 4), "b": br.OpenAxes(data(2, 3))}, None, "h", "w"))
    assert shapes_of(path) == {"a": [2, "h", "w"], "b": [2, 3], "output": ["w"]}
    images = {"a": data(2, 13, 6), "b": data(2, 3)}
    assert_serves(path, images, output=model(images))


def test_integers_change_width_between_frameworks(path):
    model = br.concatenate(br.wrap(lambda ids: ids + 1, framework="jax"), in_tensorflow(lambda ids: ids * 2))
    ids = np.arange(12).reshape(6, 2)
    br.export(model, path, ids[:2])
    assert_serves(path, {"ids": ids}, output=model(ids))


def test_large_weights_go_to_external_data_and_are_stored_once(path, monkeypatch):
    monkeypatch.setattr(need("bridges.export.files"), "MAX_EMBEDDED_BYTES", 1000)
    for seed in range(2):
        stage = times(data(64, 64, seed=seed))
        br.export(br.chain(stage, stage), path, data(2, 64))
    moved = path.parent.rename(path.parent.with_name(path.parent.name + "_moved"))
    assert sorted(file.name for file in moved.iterdir()) == ["model.onnx", "model.onnx.data"]
    assert (moved / "model.onnx.data").stat().st_size == 64 * 64 * 4
    assert_serves(moved / "model.onnx", {"x": data(3, 64)}, output=stage(stage(data(3, 64))))


def test_export_stays_a_function_once_its_package_is_loaded():
    need("bridges.export.verifying")
    assert callable(br.export)


class Counting(tf.Module):
    def __init__(self):
        self.count = tf.Variable(0.0, trainable=False)

    def __call__(self, x):
        return x + self.count.assign_add(1.0)


REFUSED = {
    "Python code": lambda: br.custom(lambda x: (x, lambda dy: dy)),
    "Thinc model": lambda: need("thinc.api").Linear(4, 4).initialize(),
    "Paddle model": lambda: need("paddle").nn.Linear(4, 4),
    "pinned to training": lambda: in_tensorflow(tf.tanh, training=True),
    "changes its state 'count'": Counting,
    "cannot be exported from tensorflow": lambda: in_tensorflow(lambda x: x.numpy()),
    "faithfully.*in place of": lambda: in_tensorflow(lambda x: x + tf.random.normal(tf.shape(x))),
    "faithfully.*shapes .*5, 4": lambda: in_tensorflow(lambda x: x if x.shape[0] == 5 else -x),
    "faithfully.*shapes .*1, 4": lambda: in_tensorflow(lambda x: x if x.shape[0] == 1 else -x),
    "faithfully.*shapes .*9, 4": lambda: br.wrap(lambda x: x if x.shape[0] > 8 else -x, framework="torch"),
}


@pytest.mark.parametrize("message", REFUSED, ids=lambda message: message.replace(" ", "_")[:30])
def test_a_failure_names_the_stage_and_keeps_the_old_file(path, message):
    path.write_bytes(b"old")
    model = br.chain(first=times(data(4, 4)), culprit=REFUSED[message](), last=times(data(4, 4)))
    state = br.to_numpy(model.state(), copy=True)
    with pytest.raises(br.ExportError, match=f"stage culprit .*{message}"):
        br.export(model, path, data(2, 4))
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == b"old"
    np.testing.assert_equal(br.to_numpy(model.state()), state)


def test_with_padded_is_refused(path):
    model = br.chain(padded=br.with_padded(need("torch.nn").Linear(4, 4)))
    with pytest.raises(br.ExportError, match=r"stage padded .*with_padded"):
        br.export(model, path, [data(2, 4), data(3, 4)])


def test_a_size_that_passes_between_stages_is_not_baked_in(path):
    model = br.chain(
        in_tensorflow(lambda x: (x, x.shape[0]), compile=False), br.unpack(in_tensorflow(lambda x, n: x / n))
    )
    with pytest.raises(br.ExportError, match=r"stage 1 .*changes from call to call"):
        br.export(model, path, data(2, 4))


def test_a_model_with_no_batch_axis_is_told_to_fix_it(path):
    model, x = in_tensorflow(lambda x: x * data(4)), data(4, seed=1)
    with pytest.raises(br.ExportError, match=r"'batch' cannot be left open.*OpenAxes"):
        br.export(model, path, x)
    br.export(model, path, br.OpenAxes(x))
    assert_serves(path, {"x": x}, output=x * data(4))


def test_bad_arguments(path):
    model, x = in_tensorflow(lambda *x: x), data(2, 3)
    for message, call in {
        "name of a file": lambda: br.export(model, x),
        "the folder": lambda: br.export(model, path.parent, x),
        "at least one array": lambda: br.export(model, path, [[1.0, 2.0]]),
        r"args\[1\] cannot be an input": lambda: br.export(model, path, x, np.array(["a", "b"])),
        "is empty": lambda: br.export(model, path, x[:0]),
        "size 2, but size 3": lambda: br.export(model, path, br.OpenAxes(x, "n", "n")),
        "a name or None": lambda: br.OpenAxes(x, 0),
        "returns no array": lambda: br.export(in_tensorflow(lambda x: None), path, x),
    }.items():
        with pytest.raises(br.BridgesError, match=message):
            call()
    assert not list(path.parent.iterdir())


def test_a_missing_exporter_gives_the_install_command(path, monkeypatch):
    modules = need("sys").modules
    monkeypatch.delitem(modules, "bridges.frameworks.tensorflow.export", raising=False)
    monkeypatch.setitem(modules, "tf2onnx", None)
    with pytest.raises(br.MissingFrameworkError, match=r'tf2onnx.*pip install "framework-bridges\[onnx\]"'):
        br.export(times(data(4, 4)), path, data(2, 4))
