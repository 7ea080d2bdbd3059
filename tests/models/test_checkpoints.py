import contextlib
import io
import os
import pickle
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import bridges as br
from bridges.testing import assert_trees_close
from tests import native
from tests.guests import BACKEND, GUESTS, NOISY, ONE_OF_EACH, build, data, snapshot, train
from tests.models.test_optimizers import interrupt, with_own_sgd
from tests.native import need

torch = need("torch")


def assert_resumes(make, make_again):
    model = make()
    optimizer, file = br.AdamW(model, lr=0.05, average_decay=0.5), io.BytesIO()
    train(model, optimizer, 2)
    br.save(model, file, optimizer=optimizer)
    train(model, optimizer, 2, start=2)

    resumed = make_again()
    again = br.AdamW(resumed, lr=0.05, average_decay=0.5)
    br.load(resumed, io.BytesIO(file.getvalue()), optimizer=again)
    train(resumed, again, 2, start=2)
    assert again.steps == 4
    found, expected = (
        (m.parameters(), m.state(), o.averages) for m, o in ((resumed, again), (model, optimizer))
    )
    assert_trees_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", GUESTS)
def test_training_resumes_exactly_also_in_a_model_that_is_not_built(name, device):
    noisy = name in NOISY and name != "tf-module" and name != "tf-legacy"  # TensorFlow's global generator
    assert_resumes(
        lambda: build(name, noisy, device).model, lambda: build(name, noisy, device, call=False).model
    )


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_stages_own_optimizer_resumes(name):
    assert_resumes(*[lambda: with_own_sgd(name, 0.05, momentum=0.9)] * 2)


def mixed(call):
    return br.chain(
        build("keras-subclass", True, call=call).model, torch.nn.Dropout(0.2), torch.nn.Linear(3, 3)
    )


def test_training_resumes_exactly_in_a_new_process(tmp_path):
    model = mixed(call=True)
    optimizer = br.Adam(model, lr=0.05)
    train(model, optimizer, 2)
    br.save(model, tmp_path / "half", optimizer=optimizer)
    train(model, optimizer, 2, start=2)
    native.run_python(f"""
        from tests.models.test_checkpoints import *
        model = mixed(call=False)
        optimizer = br.Adam(model, lr=0.05)
        br.load(model, {str(tmp_path / "half")!r}, optimizer=optimizer)
        train(model, optimizer, 2, start=2)
        br.save(model, {str(tmp_path / "end")!r})
    """)
    resumed = mixed(call=True)
    br.load(resumed, tmp_path / "end")
    assert_trees_close(resumed.parameters(), model.parameters(), rtol=0, atol=0)


def test_a_shared_stage_is_saved_once_and_wrappers_keep_its_names(tmp_path):
    shared = torch.nn.Linear(2, 2)
    br.save(br.chain(shared, shared), tmp_path / "new folder" / "é model")
    assert set(safetensors.numpy.load_file(tmp_path / "new folder" / "é model")) == {
        "weights/0.weight",
        "weights/0.bias",
    }
    other = torch.nn.Linear(2, 2)
    br.load(br.chain(br.frozen(br.residual(other))), tmp_path / "new folder" / "é model")
    assert torch.equal(other.weight, shared.weight)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "complex128", "float8_e4m3fn", "bool"])
def test_dtypes_and_layouts(dtype):
    def make(values):
        module = torch.nn.Module()
        module.register_buffer("table", native.make("torch", values).T)
        module.register_buffer("scalar", native.make("torch", values[0, 1]))
        return module

    values, file = np.arange(6).reshape(2, 3).astype(dtype), io.BytesIO()
    br.save(make(values), file)
    loaded = make(np.zeros_like(values))
    br.load(loaded, io.BytesIO(file.getvalue()))
    assert_trees_close((loaded.table, loaded.scalar), (values.T, values[0, 1]), rtol=0, atol=0)


def test_a_save_that_is_killed_leaves_the_old_file_whole(tmp_path):
    path, module = tmp_path / "model", torch.nn.Linear(2, 2)
    br.save(module, path)
    old = path.read_bytes()
    done = native.run_python(
        f"""
        import resource, signal, torch, bridges as br
        module = br.wrap(torch.nn.Linear(500, 500))
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))
        br.save(module, {str(path)!r})
        """,
        check=False,
    )
    assert done.returncode < 0
    assert path.read_bytes() == old


def saved(model, **options):
    file = io.BytesIO()
    br.save(model, file, **options)
    return file.getvalue()


def two_layers(width=2, bias=True):
    return torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, width, bias=bias))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: saved(two_layers())[:-3], "cut off in the entry 'weights/1.weight'"),
        (lambda: saved(two_layers())[:40], "cut off or damaged in its header"),
        (lambda: b"", "cut off"),
        (lambda: pickle.dumps({"weights": [1.0] * 9}), "not a checkpoint"),
        (lambda: safetensors.numpy.save({"a": np.ones(1)}), "not one from bridges.save"),
        (lambda: safetensors.numpy.save({}, {"bridges": "2"}), "format version 2"),
        (lambda: safetensors.numpy.save({}, {"bridges": "3"}), "format version 3.*Upgrade"),
        (lambda: saved(two_layers()) + b" ", "goes on after"),
        (lambda: saved(two_layers()).replace(b'"bridges":"2"', b'"bridges":"1"'), "damaged"),
        (lambda: saved(two_layers(width=3)), r"'1.weight' has shape \(3, 2\), but the model needs \(2, 2\)"),
        (lambda: saved(two_layers(bias=False)), "no entry '1.bias'"),
        (lambda: saved(two_layers().append(torch.nn.PReLU())), "the entry '2.weight', but the model"),
    ],
)
def test_a_bad_file_is_named_and_changes_nothing(make, message):
    model = br.wrap(two_layers())
    before = snapshot(model.parameters())
    with pytest.raises(br.CheckpointError, match=message):
        br.load(model, io.BytesIO(make()))
    assert_trees_close(model.parameters(), before, rtol=0, atol=0)


def test_the_wrong_optimizer_or_kind_of_file():
    model = br.wrap(two_layers())
    for content, message in (
        (saved(model), "no optimizer"),
        (saved(model, optimizer=br.SGD(model)), "of SGD"),
    ):
        with pytest.raises(br.CheckpointError, match=message):
            br.load(model, io.BytesIO(content), optimizer=br.Adam(model))
    with pytest.raises(br.ArgumentError, match="binary mode"):
        br.save(model, io.StringIO())


def test_a_misfit_for_an_unbuilt_keras_model_is_raised_by_its_first_call():
    model = build("keras-subclass", call=False).model
    br.load(model, io.BytesIO(saved(build("keras-subclass").model)))
    with pytest.raises(br.CheckpointError, match=r"'blocks.0.kernel' has shape"):
        model(data(2, 7))


def test_an_unbuilt_model_with_no_wrapper_loads_at_once_or_raises():
    source, lazy = torch.nn.Linear(2, 2), torch.nn.LazyLinear(2)
    br.load(lazy, io.BytesIO(saved(source)))
    assert_trees_close(lazy.state_dict(), source.state_dict(), rtol=0, atol=0)
    with pytest.raises(br.CheckpointError, match="Call it once"):
        br.load(build("keras-layer", call=False).raw, io.BytesIO(saved(build("keras-layer").model)))


def fixture_model():
    return br.chain(build("keras-sequential", noisy=True).model, head=torch.nn.Linear(3, 3))


@pytest.mark.parametrize("version", [1, 2])
def test_the_files_of_each_version_open_whole(version, device):
    fixture = Path(__file__).parent / f"version-{version}.safetensors"
    model = fixture_model().to(device)
    optimizer = br.Adam(model, lr=0.05, average_decay=0.5)
    br.load(model, fixture, optimizer=optimizer)
    again, stored = (
        safetensors.numpy.load(saved(model, optimizer=optimizer)),
        safetensors.numpy.load_file(fixture),
    )
    assert optimizer.steps == 2
    lasting = [name for name in stored if not name.startswith("random/")]
    assert_trees_close(
        {name: again[name] for name in lasting}, {name: stored[name] for name in lasting}, rtol=0, atol=0
    )
    assert_trees_close(
        model(np.ones((1, 4), "float32")), np.array([[0.010212, -0.412573, -0.650188]])
    )  # as when it was saved


def test_every_flipped_bit_is_refused():
    model, target = br.wrap(torch.nn.Linear(1, 1).bfloat16()), br.wrap(torch.nn.Linear(1, 1))
    content, before = saved(model), snapshot(target.parameters())
    for bit in range(8 * len(content)):
        damaged = bytearray(content)
        damaged[bit // 8] ^= 1 << bit % 8
        with pytest.raises(br.CheckpointError):
            br.load(target, io.BytesIO(damaged))
    assert_trees_close(target.parameters(), before, rtol=0, atol=0)


class Trickle(io.RawIOBase):
    """A stream that cannot seek, and takes or gives a few bytes at a time until it is full."""

    def __init__(self, room=10**6):
        self.content, self.room = bytearray(), room

    def write(self, data):
        taken = data[: min(7, self.room - len(self.content))]
        self.content += taken
        return len(taken)

    def read(self, size):
        given, self.content = self.content[: min(7, size)], self.content[min(7, size) :]
        return bytes(given)


def test_streams_that_cannot_seek_or_take_only_a_part(tmp_path):
    first, second, stream = two_layers(), two_layers(), Trickle()
    br.save(first, stream)
    br.load(second, stream)
    assert_trees_close(second.state_dict(), first.state_dict(), rtol=0, atol=0)
    with pytest.raises(OSError, match="only a part"):
        br.save(first, Trickle(room=100))
    with (tmp_path / "log").open("ab") as file:
        br.save(first, file)
    assert (tmp_path / "log").read_bytes() == saved(first)


def test_a_full_disk_raises_and_leaves_the_old_file(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(28, "No space left on device")

    (tmp_path / "model").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="No space"):
        br.save(two_layers(), tmp_path / "model")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_one_tensor_at_a_time_is_in_memory(tmp_path, device):
    model = br.wrap(torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(16)))).to(
        device
    )  # 1 MB each
    br.load(model, io.BytesIO(saved(model)))
    tracemalloc.start()
    with (tmp_path / "model").open("w+b") as file:
        br.save(model, file)
        file.seek(0)
        br.load(model, file)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * 2**20


def trained_with_its_own_optimizer(steps):
    layer = torch.nn.Linear(3, 3)
    own = br.wrap(layer, optimizer=torch.optim.Adam(layer.parameters()))
    model = br.chain(torch.nn.Linear(4, 3), torch.nn.Dropout(), own)
    optimizer = br.Adam(model, average_decay=0.5)
    train(model, optimizer, steps)
    return model, optimizer


def test_ctrl_c_leaves_a_load_whole():
    (source, theirs), (model, optimizer) = map(trained_with_its_own_optimizer, (1, 2))
    new = saved(source, optimizer=theirs)
    torch.rand(1)
    old, outcomes = saved(model, optimizer=optimizer), set()
    for moment in range(1, 2000, 67):
        with contextlib.suppress(KeyboardInterrupt):
            interrupt(lambda: br.load(model, io.BytesIO(new), optimizer=optimizer), moment)
        outcomes.add(saved(model, optimizer=optimizer))
        br.load(model, io.BytesIO(old), optimizer=optimizer)
    assert outcomes == {old, new}


def test_a_misfit_in_a_later_stages_own_optimizer_changes_nothing():
    def make(last):
        layers = torch.nn.Linear(4, 3), torch.nn.Linear(3, 3)
        kinds = torch.optim.Adam, last
        model = br.chain(*(br.wrap(m, optimizer=kind(m.parameters())) for m, kind in zip(layers, kinds)))
        train(model, optimizer := br.SGD(model), 1)
        return model, optimizer

    source, theirs = make(torch.optim.Adam)
    content = saved(source, optimizer=theirs)
    model, optimizer = make(torch.optim.RMSprop)
    before = saved(model, optimizer=optimizer)
    with pytest.raises(br.CheckpointError, match="RMSprop"):
        br.load(model, io.BytesIO(content), optimizer=optimizer)
    assert saved(model, optimizer=optimizer) == before


def test_a_save_never_sees_half_of_a_step():
    model = br.wrap(torch.nn.ParameterList(torch.zeros(1) for _ in range(4)))
    optimizer = br.SGD(
        model, lr=1, groups={f"{index}": {"weight_decay": index * 1e-30} for index in range(4)}
    )

    def keep_stepping():
        for _ in range(300):
            for parameter in model.model:
                parameter.grad = torch.ones(1)
            optimizer.step()

    thread = threading.Thread(target=keep_stepping)
    thread.start()
    while thread.is_alive():
        assert len({float(array[0]) for array in safetensors.numpy.load(saved(model)).values()}) == 1
    assert model.model[0].item() == -300


def hosting_keras_model():
    keras = need("keras")
    body = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 2))
    body[0].requires_grad_(False)
    return br.wrap(
        keras.Sequential([keras.Input((2,)), br.as_keras(body), br.as_keras(keras.layers.Dense(2))])
    )


@pytest.mark.skipif(BACKEND != "torch", reason="only this backend had other names in version 1")
def test_version_1_of_a_keras_model_with_hosted_layers_opens_whole():
    model = hosting_keras_model()
    br.load(model, Path(__file__).parent / "version-1-hosted.safetensors")
    assert_trees_close(
        model(np.ones((1, 2), "float32")), np.array([[-0.7607496, -0.18932675]])
    )  # as when it was saved
