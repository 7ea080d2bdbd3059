import io
import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import bridges as br
from bridges.testing import assert_trees_close
from tests import native
from tests.guests import GUESTS, NOISY, ONE_OF_EACH, build, data, snapshot, train
from tests.models.test_optimizers import with_own_sgd
from tests.native import need

torch = need("torch")
FIXTURE = Path(__file__).parent / "version-1.safetensors"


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


def fixture_model():
    return br.chain(build("keras-sequential", noisy=True).model, head=torch.nn.Linear(3, 3))


def test_version_1_opens_whole():
    model = fixture_model()
    optimizer = br.Adam(model, lr=0.05, average_decay=0.5)
    br.load(model, FIXTURE, optimizer=optimizer)
    again, stored = (
        safetensors.numpy.load(saved(model, optimizer=optimizer)),
        safetensors.numpy.load_file(FIXTURE),
    )
    assert optimizer.steps == 2
    lasting = [name for name in stored if not name.startswith("random/")]
    assert_trees_close(
        {name: again[name] for name in lasting}, {name: stored[name] for name in lasting}, rtol=0, atol=0
    )
    assert_trees_close(
        model(np.ones((1, 4), "float32")), np.array([[0.010212, -0.412573, -0.650188]])
    )  # as when it was saved
