"""Pipelines over several frameworks, against twins written in plain torch."""

import importlib.util
import os

import numpy as np
import pytest

import bridges as br
from bridges.testing import assert_trees_close, check_model
from tests import native
from tests.guests import BACKEND, data
from tests.native import need
from tests.twins import Twins

torch = need("torch")
X = data(5, 4)
KINDS = [
    k
    for k in ("torch", "keras", "jax")
    if not os.getenv("BRIDGES_SKIP_MISSING") or importlib.util.find_spec(k)
]


def test_a_torch_keras_torch_chain_equals_its_all_torch_twin(device):
    twins = Twins(device)
    (first, f), (second, g), (third, h) = (twins.dense(kind, 4, 4) for kind in ("torch", "keras", "torch"))
    twins.assert_same_gradients(br.chain(first, second, third), lambda x: h(g(f(x))), X)


def grow(twins, random, depth, made):
    """A random pipeline from 4 features to 4, and its twin."""
    choice = random.integers(10) if depth else random.integers(2)
    if choice == 0 and made:
        return made[random.integers(len(made))]  # used twice
    if choice <= 1:
        made.append(twins.dense(random.choice(KINDS), 4, 4))
        return made[-1]
    a, f = grow(twins, random, depth - 1, made)
    if choice == 2:
        return br.residual(a), lambda x: x + f(x)
    if choice == 3:
        return br.frozen(a), lambda x: twins.frozen(f, x)
    if choice == 4:
        stage, own = twins.dense(random.choice(KINDS), 4, 4, device="cpu")
        return br.chain(a, br.with_cpu(stage)), lambda x: own(f(x))
    b, g = grow(twins, random, depth - 1, made)
    if choice == 5:
        return br.add(a, b), lambda x: f(x) + g(x)
    if choice == 6:
        narrow, h = twins.dense(random.choice(KINDS), 8, 4)
        return br.chain(br.concatenate(a, b), narrow), lambda x: h(torch.cat([f(x), g(x)], -1))
    if choice == 7:
        product = br.wrap(lambda p, q: p * q, framework=random.choice(["torch", "jax"]))
        return br.chain(br.fork(a, b), br.parallel(b, a), br.unpack(product)), lambda x: g(f(x)) * f(g(x))
    if choice == 8:
        double = br.custom(lambda x: (x * 2, lambda dy: dy * 2))
        return br.chain(
            br.fork(p=a, q=double), br.add(br.select("p"), br.chain(br.select(-1), b))
        ), lambda x: f(x) + g(2 * x)
    return br.chain(a, b), lambda x: g(f(x))


@pytest.mark.parametrize("seed", range(24))
def test_random_pipelines_follow_their_twins_for_ten_steps(seed, device):
    random, twins = np.random.default_rng(seed), Twins(device)
    (body, f), (head, g) = grow(twins, random, 3, []), twins.dense(random.choice(KINDS), 4, 4)
    pipeline = br.chain(body, head)
    twins.assert_same_gradients(pipeline, lambda x: g(f(x)), X)
    name, options = [("SGD", {"momentum": 0.9}), ("Adam", {}), ("AdamW", {})][seed % 3]
    twins.assert_same_training(pipeline, lambda x: g(f(x)), name, lr=0.01, **options)


def test_the_contract_holds_for_a_pipeline(device):
    twins = Twins(device)
    a, b, c = (twins.dense(kind, 4, 4)[0] for kind in KINDS)
    check_model(br.chain(br.residual(a), br.concatenate(b, c, a)), native.make("torch", X, device))


@pytest.mark.parametrize("first", ["torch", "tensorflow", "jax", "paddle"])
def test_add_broadcasts_and_promotes(first):
    need(first)
    pick = [
        br.chain(br.select(i), br.wrap(lambda x: x * 1, framework=f)) for i, f in enumerate((first, "torch"))
    ]
    y, backward = br.add(*pick).forward(X[:1], X.astype("float16")[:, :1])
    dy = data(5, 4, seed=1)
    assert_trees_close(
        (y, backward(dy)), (X[:1] + X[:, :1], (dy.sum(0)[None], dy.sum(1)[:, None])), atol=3e-3
    )


def test_a_branch_that_works_in_place_does_not_harm_the_others():
    double, relu = br.wrap(lambda x: x * 2, framework="torch"), torch.nn.ReLU(inplace=True)
    pipeline = br.chain(double, br.residual(relu))
    y, backward = pipeline.forward(X)
    assert_trees_close((y, pipeline(X), backward(X)), (2 * X + 2 * X.clip(0),) * 2 + (2 * X + 2 * X.clip(0),))


def test_frozen_stages_at_the_front_do_no_backward_work():
    front, calls = torch.nn.Linear(4, 4), []
    front.register_full_backward_hook(lambda *_: calls.append(1))
    pipeline = br.chain(br.frozen(front), Twins().dense("jax", 4, 4)[0])
    pipeline.forward(X)[1](X, inputs=False)
    assert (calls, len(pipeline.gradients())) == ([], 2)
    pipeline.forward(X)[1](X)
    assert calls == [1]


def test_data_goes_straight_from_one_framework_to_the_next(device):
    native.need_use_counts()
    twins = Twins(device)
    pipeline = br.chain(
        twins.dense("torch", 4, 4)[0], twins.dense("jax", 4, 4)[0], twins.dense("torch", 4, 4)[0]
    )
    with br.record_transfers() as log:
        y, backward = pipeline.forward(native.make("torch", X, device))
        backward(y)
    crossings = [(entry.source, entry.target, entry.copied) for entry in log if entry.source != entry.target]
    assert crossings == [("torch", "jax", False), ("jax", "torch", False)] * 2
    assert {place for entry in log for place in (entry.source_device, entry.target_device)} == {device}


@pytest.mark.cuda
def test_with_cpu_returns_outputs_and_gradients_to_the_gpu():
    inner, outer = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
    pipeline, x = br.chain(outer, br.with_cpu(inner)).to("cuda"), native.make("cupy", X, "cuda:0")
    y, backward = pipeline.forward(x)
    assert [native.device_of(a) for a in (outer.weight, inner.weight, y, backward(y))] == [
        "cuda:0",
        "cpu",
        "cuda:0",
        "cuda:0",
    ]
    assert_trees_close(y, inner(outer(torch.tensor(X).cuda()).cpu()))


def test_custom_converts_around_a_model():
    twins = Twins()
    inner, f = twins.dense("torch", 4, 4)
    inner = br.wrap(inner)

    def around(x):
        y, backward = inner.forward(x[::-1] * 3)
        return y[::-1], lambda dy: backward(dy[::-1])[::-1] * 3

    stage = br.custom(around, uses=[inner], framework="numpy")
    twins.assert_same_gradients(stage, lambda x: f(x * 3), X)
    twins.assert_same_training(stage, lambda x: f(x * 3), "SGD", lr=0.01)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: br.chain(), "at least one"),
        (lambda: br.select("logits"), "cannot find 'logits': its input is no container"),
        (lambda: br.unpack(torch.nn.Tanh()), "needs one tuple"),
        (lambda: br.parallel(torch.nn.Tanh(), torch.nn.Tanh()), "one input for each"),
        (
            lambda: br.residual(torch.nn.Linear(4, 3)),
            r"residual: cannot add arrays of shapes \[\(5, 3\), \(5, 4\)\]",
        ),
        (lambda: br.residual(torch.nn.GRU(4, 4)), "same structure"),
        (lambda: br.concatenate(torch.nn.Linear(4, 3), torch.nn.Tanh(), axis=0), "cannot join"),
        (lambda: br.custom(lambda x: x), r"must return \(y, backward\)"),
        (lambda: br.custom(lambda x: (x, lambda dy: dy.T)), "dx has shape"),
    ],
)
def test_misuse(make, message):
    with pytest.raises(br.ArgumentError, match=message):
        make().forward(X)[1](X)


def test_an_error_keeps_its_traceback_and_names_the_stage():
    def broken(x):
        raise KeyError("oops")

    with pytest.raises(KeyError) as raised:
        br.chain(torch.nn.Tanh(), head=br.chain(torch.nn.Tanh(), br.wrap(broken, framework="torch")))(X)
    assert raised.value.__notes__ == ["bridges: raised in the forward pass of stage head.1 (broken)"]
    assert raised.traceback[-1].name == "broken"


def test_summary_repr_and_profile():
    norm = torch.nn.BatchNorm1d(4)
    pipeline = br.chain(norm, head=br.frozen(Twins().dense("keras", 4, 2)[0]))
    assert [line.split() for line in pipeline.summary().splitlines()[1:]] == [
        ["chain", "18", "8"],
        ["0", "BatchNorm1d", "torch", "cpu", "8", "8"],
        ["head", "frozen", "10", "0"],
        ["head", "Dense", BACKEND, "cpu", "10", "0"],
    ]
    assert (
        repr(pipeline)
        == f"chain(<BatchNorm1d: torch, cpu, 8 parameters>, frozen(<Dense: {BACKEND}, cpu, 10 parameters>))"
    )
    report = br.profile(pipeline, X)
    assert [(stage.name, stage.shape) for stage in report.stages] == [
        ("0 (BatchNorm1d)", (5, 4)),
        ("head (Dense)", (5, 2)),
    ]
    assert all(stage.forward > 0 and stage.backward > 0 for stage in report.stages)
    assert "copied: the stage keeps it" in str(report)
    assert (norm.num_batches_tracked, pipeline.gradients()) == (0, {})


def test_stages_appear_in_the_torch_profiler():
    pipeline = br.chain(encoder=torch.nn.Linear(4, 4), head=Twins().dense("jax", 4, 4)[0])
    with torch.profiler.profile() as trace:
        pipeline.forward(X)[1](X)
    assert {"encoder (Linear) forward", "head (dense) backward"} <= {event.name for event in trace.events()}


def test_permute_between_channels_first_and_last_copies_nothing_that_lies_right():
    torch, keras = need("torch"), need("keras")
    conv, dense, x = (
        torch.nn.Conv2d(3, 4, 1).to(memory_format=torch.channels_last),
        keras.layers.Dense(2),
        data(2, 5, 6, 3),
    )
    pipeline = br.chain(br.permute(0, 3, 1, 2), conv, br.permute(0, 2, 3, 1), dense)
    pipeline(x)
    with br.record_transfers() as log:
        y = pipeline(x)
    assert not [entry for entry in log.copies if entry.source == "torch" and "contiguous" in entry.reason]
    given, kernel = torch.tensor(x, requires_grad=True), br.to_torch(dense.kernel, copy=True)
    expected = conv(given.permute(0, 3, 1, 2)).permute(0, 2, 3, 1) @ kernel
    dx = pipeline.forward(x)[1](y)
    assert_trees_close((y, dx), (expected, torch.autograd.grad(expected, given, torch.tensor(y))[0]))
    with pytest.raises(br.ArgumentError, match=r"needs one array with 4 axes, but got shape \(2, 2\)"):
        pipeline(data(2, 2))
    with pytest.raises(br.ArgumentError, match="each axis once"):
        br.permute(0, 0, 1)
