import contextlib
import gc
import io
import itertools
import signal
import sys

import numpy as np
import pytest

import bridges as br
from bridges.testing import assert_trees_close
from tests.guests import build, data, snapshot, train
from tests.native import need
from tests.twins import Twins

torch = need("torch")


def decaying(step):
    return 0.03 * 0.8**step


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("SGD", {"lr": decaying, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
        ("SGD", {"momentum": 0.8, "nesterov": True, "maximize": True, "max_grad_norm": 0.5}),
        ("Adam", {}),
        ("Adam", {"scale": 1e-8}),
        ("Adam", {"lr": decaying, "weight_decay": 0.2, "betas": (0.8, 0.9), "max_grad_norm": 1.0}),
        ("Adam", {"amsgrad": True, "betas": (0.5, 0.6), "maximize": True}),
        ("AdamW", {}),
        ("AdamW", {"lr": decaying, "weight_decay": 0.5, "eps": 1e-2}),
    ],
)
def test_every_framework_follows_torch(name, options, device):
    twins = Twins(device)
    kinds = ["torch", "keras", "jax", "paddle", "thinc"] if device == "cpu" else ["torch", "keras", "jax"]
    stages, functions = zip(*(twins.dense(kind, 4, 4) for kind in kinds))
    twins.assert_same_training(
        br.add(*stages), lambda x: sum(f(x) for f in functions), name, **{"lr": 0.01} | options
    )


@pytest.mark.parametrize("kind", ["torch", "keras", "jax"])
def test_a_stage_that_joins_late_counts_its_own_steps(kind):
    twins, x = Twins(), data(5, 4)
    (first, f), (late, g) = twins.dense("torch", 4, 4), twins.dense(kind, 4, 4)
    both = br.chain(first, late)
    ours, theirs = br.AdamW(both, lr=0.05), torch.optim.AdamW(twins.parameters(), lr=0.05)
    for step in range(6):
        (both if step > 2 else first).forward(x)[1](x)
        (g(f(torch.tensor(x))) if step > 2 else f(torch.tensor(x))).backward(torch.tensor(x))
        for optimizer in (ours, theirs):
            optimizer.step()
            optimizer.zero_grad()
    twins.assert_same_weights()


def with_own_sgd(name, lr, momentum=0.0):
    guest = build(name)
    if name == "torch":
        own = torch.optim.SGD(guest.raw.parameters(), lr, momentum)
    elif name == "keras-sequential":
        own = need("keras").optimizers.SGD(lr, momentum)
    elif name == "flax-nnx":
        own = need("optax").sgd(lr, momentum)
    elif name == "paddle":
        own = need("paddle").optimizer.Momentum(lr, momentum, guest.raw.parameters())
    else:
        api = need("thinc.api")
        own = api.Adam(lr) if momentum else api.SGD(lr, grad_clip=0, use_averages=False)
    return br.wrap(guest.raw, optimizer=own)


@pytest.mark.parametrize("name", ["torch", "keras-sequential", "flax-nnx", "paddle", "thinc"])
def test_a_stage_can_bring_its_own_optimizer(name):
    model, twin = with_own_sgd(name, 0.1), build(name).model
    train(model, br.Adam(model, lr=5.0), 3)
    train(twin, br.SGD(twin, lr=0.1), 3)
    assert_trees_close(model.parameters(), twin.parameters())


def test_the_norm_before_clipping_is_that_over_all_frameworks():
    twins, x = Twins(), data(5, 4)
    pipeline = br.chain(*(twins.dense(kind, 4, 4)[0] for kind in ("torch", "keras", "jax")))
    pipeline.forward(x)[1](x)
    expected = sum((gradient**2).sum() for gradient in snapshot(pipeline.gradients()).values()) ** 0.5
    optimizer = br.SGD(pipeline, max_grad_norm=0.1)
    optimizer.step()
    assert optimizer.grad_norm == pytest.approx(expected, rel=1e-5)


def test_averaged_weights():
    twins = Twins()
    pipeline = br.chain(*(twins.dense(kind, 4, 4)[0] for kind in ("torch", "keras", "jax")))
    optimizer, expected = br.SGD(pipeline, lr=0.1, average_decay=0.75), None
    for step in range(3):
        train(pipeline, optimizer, 1, step)
        now = snapshot(pipeline.parameters())
        expected = {name: 0.75 * (expected or now)[name] + 0.25 * now[name] for name in now}
    with pipeline.use_params(optimizer.averages):
        assert_trees_close(pipeline.parameters(), expected)
    assert_trees_close(pipeline.parameters(), now)


@pytest.mark.parametrize(
    "options",
    [{"lr": -1}, {"lr": "fast"}, {"lr": np.nan}, {"betas": (0.9, 1)}, {"eps": -1}, {"average_decay": 1}],
)
def test_bad_options(options):
    with pytest.raises(br.ArgumentError, match=next(iter(options))):
        br.Adam(torch.nn.Linear(1, 1), **options)


def test_parameters_in_place_of_the_model():
    with pytest.raises(br.ArgumentError, match="the model itself"):
        br.Adam(torch.nn.Linear(1, 1).parameters())


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("framework", ["tensorflow", "jax"])
def test_half_precision_parameters_follow_torchs_fused_adam(framework, dtype):
    start, x = np.ones(3, dtype), np.array([0, 0.5, -2], dtype)
    model = scaling(framework, start)
    twin = br.to_torch(start, copy=True).requires_grad_()
    optimizers = br.Adam(model, lr=0.1), torch.optim.Adam([twin], lr=0.1, fused=True)
    for _ in range(3):
        model.forward(x)[1](start)
        twin.grad = br.to_torch(x, copy=True)
        for optimizer in optimizers:
            optimizer.step()
    assert_trees_close(list(model.parameters().values()), [twin], atol=0.01)


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("SGD", {"momentum": 0.9, "weight_decay": 0.3}, {"weight_decay": 0.1, "maximize": True}),
        ("AdamW", {"amsgrad": True, "weight_decay": 0.5}, {"weight_decay": 0, "betas": (0.5, 0.6)}),
    ],
)
def test_groups_follow_torchs_param_groups_with_keras_and_jax(name, first, second, device):
    twins, x = Twins(device), data(5, 4)
    stages, functions = zip(*(twins.dense(kind, 4, 4) for kind in ("torch", "keras", "jax")))
    model = br.add(*stages)
    patterns = {"[01].*": first | {"lr": decaying}, "*.bias": second, "2.1": second}
    ours, groups = getattr(br, name)(model, lr=0.05, groups=patterns), []
    for index, twin in enumerate(twins.parameters()):
        options = (first if index < 4 else {}) | (second if twin.ndim == 1 else {})
        groups.append({"params": [twin], "decays": index < 4, **options})
    theirs = getattr(torch.optim, name)(groups, lr=0.05)
    for step in range(4):
        model.forward(x)[1](x)
        sum(f(torch.tensor(x)) for f in functions).backward(torch.tensor(x))
        for group in theirs.param_groups:
            group["lr"] = decaying(step) if group["decays"] else 0.05
        for optimizer in (ours, theirs):
            optimizer.step()
            optimizer.zero_grad()
    twins.assert_same_weights()


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ({"bias": {"lr": 0}}, "'bias' matches none.*'0.bias'"),
        ({"*": {"momentum": 0.9}}, "no option 'momentum'"),
        ({"*": {"eps": -1}}, r"groups\['\*'\]: eps"),
        ({"*": {"lr": "slow"}}, "lr must be"),
        ({"*": 0.1}, "maps name patterns"),
        ([{"params": []}], "maps name patterns"),
    ],
)
def test_bad_groups(groups, message):
    with pytest.raises(br.ArgumentError, match=message):
        br.Adam(br.chain(torch.nn.Linear(1, 1), torch.nn.Tanh()), groups=groups)


def test_patterns_reach_a_stage_that_is_built_later():
    model = br.chain(head=torch.nn.LazyLinear(3))
    good, bad = (br.SGD(model, 0.1, groups={pattern: {"lr": 0}}) for pattern in ("head.bias", "head.bais"))
    with pytest.raises(br.ArgumentError, match="matches none"):
        br.SGD(model, groups={"tail.*": {"lr": 0}})
    model.forward(data(2, 4))[1](data(2, 3))
    before, gradients = snapshot((model.parameters(), model.gradients()))
    with pytest.raises(br.ArgumentError, match="matches none"):
        bad.step()
    good.step()
    before["head.weight"] -= 0.1 * gradients["head.weight"]
    assert_trees_close(model.parameters(), before)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_keras_optimizer_with_loss_scaling_takes_full_steps(dynamic):
    kinds = need("keras").optimizers
    own = kinds.SGD(0.1, loss_scale_factor=1024)
    own = kinds.LossScaleOptimizer(own, dynamic_growth_steps=2) if dynamic else own
    model, twin = build("keras-layer", optimizer=own).model, build("keras-layer").model
    train(model, br.SGD(model), 4)
    train(twin, br.SGD(twin, lr=0.1), 4)
    assert_trees_close(model.parameters(), twin.parameters())


def scaling(framework, start):
    if framework == "jax":
        return br.wrap(lambda w, x: w * x, framework="jax", params=start)
    base = torch.nn.Module if framework == "torch" else need("tensorflow").Module
    module = type("Scale", (base,), {"__call__": lambda self, x: self.w * x})()
    make = torch.nn.Parameter if framework == "torch" else need("tensorflow").Variable
    module.w = make(br.convert(start, framework, copy=True))
    return br.wrap(module)


@pytest.mark.parametrize("framework", ["torch", "tensorflow", "jax"])
def test_the_average_of_half_precision_weights_moves_and_is_saved_whole(framework):
    ones = np.ones(3, "bfloat16")
    model, file = scaling(framework, ones), io.BytesIO()
    optimizer = br.SGD(model, lr=1, average_decay=0.999)
    for dy in (0, -1, 0, 0):  # The weights go from 1 to 2.
        model.forward(ones)[1](ones * np.array(dy, "bfloat16"))
        optimizer.step()
    br.save(model, file, optimizer=optimizer)
    again = br.SGD(model, average_decay=0.999)
    br.load(model, io.BytesIO(file.getvalue()), optimizer=again)
    assert_trees_close(list(again.averages.values()), [np.full(3, 2 - 0.999**3, "float32")], rtol=1e-6)
    with model.use_params(again.averages):
        assert_trees_close(model(ones), ones)


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
def test_large_tensorflow_variables_follow_torch(name):
    start, x = data(20_000), data(20_000, seed=1)
    models = scaling("tensorflow", start), scaling("torch", start)
    for model in models:
        optimizer = getattr(br, name)(model, lr=0.1, weight_decay=0.5)
        for _ in range(3):
            model.forward(x)[1](start)
            optimizer.step()
    assert_trees_close(*(model.parameters() for model in models))


@pytest.mark.parametrize("kind", ["torch", "keras"])
def test_a_warm_step_makes_no_python_call_for_each_parameter(kind):
    def calls(depth):
        if kind == "torch":
            model = br.wrap(torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(depth))))
        else:
            model = br.wrap(need("keras").Sequential([need("keras").layers.Dense(4) for _ in range(depth)]))
        optimizer, files = br.Adam(model, max_grad_norm=1e-3, average_decay=0.5), []
        train(model, optimizer, 2)
        model.forward(data(2, 4))[1](data(2, 4))
        sys.setprofile(lambda frame, event, _: event == "call" and files.append(frame.f_code.co_filename))
        optimizer.step()
        sys.setprofile(None)
        return sum(file.startswith(br.__path__[0]) for file in files)

    gc.collect()  # Otherwise the finalisers of earlier tests might be counted.
    assert calls(1) == calls(3)


def test_ctrl_c_leaves_a_step_with_keras_and_jax_whole():
    def make():
        model = br.chain(build("keras-layer").model, scaling("jax", data(3)), scaling("torch", data(3)))
        optimizer = br.Adam(model, lr=0.1, max_grad_norm=0.1, average_decay=0.5)
        train(model, optimizer, 1)
        return model, optimizer

    (model, optimizer), (twin, reference) = make(), make()
    outcomes = set()
    for moment in range(1, 200, 9):
        for each in (model, twin):
            each.forward(data(2, 4))[1](data(2, 3))
        reference.step()
        with contextlib.suppress(KeyboardInterrupt):
            interrupt(optimizer.step, moment)
        outcomes.add(optimizer.steps == reference.steps)
        if optimizer.steps < reference.steps:
            optimizer.step()
        assert model.gradients() == {}
        found, expected = (model.parameters(), optimizer.averages), (twin.parameters(), reference.averages)
        assert_trees_close(found, expected, rtol=0, atol=0)
    assert outcomes == {False, True}


def interrupt(work, moment):
    """Send a real SIGINT when `work` makes its Python call of that number."""
    calls = itertools.count()

    def count(frame, event, argument):
        if event == "call" and next(calls) == moment:
            signal.raise_signal(signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        sys.setprofile(count)
        work()
    finally:
        sys.setprofile(None)
        signal.signal(signal.SIGINT, previous)
