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
    if framework == "jax":
        model = br.wrap(lambda w, x: w * x, framework="jax", params=start)
    else:
        module = type("Scale", (need("tensorflow").Module,), {"__call__": lambda self, x: self.w * x})()
        module.w = need("tensorflow").Variable(start)
        model = br.wrap(module)
    twin = br.to_torch(start, copy=True).requires_grad_()
    optimizers = br.Adam(model, lr=0.1), torch.optim.Adam([twin], lr=0.1, fused=True)
    for _ in range(3):
        model.forward(x)[1](start)
        twin.grad = br.to_torch(x, copy=True)
        for optimizer in optimizers:
            optimizer.step()
    assert_trees_close(list(model.parameters().values()), [twin], atol=0.01)
