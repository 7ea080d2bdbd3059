"""A compiled host keeps the guest's pass for backward, and runs it again only where that is gone."""

import gc
import weakref

import numpy as np
import pytest

import bridges as br
from bridges.hosts import saved
from bridges.testing import assert_trees_close
from tests.guests import BACKEND, data
from tests.native import need

jax, torch = need("jax"), need("torch")
X = data(6, 4)
MAX_PASSES = 4


@pytest.fixture(autouse=True)
def _small_budget(monkeypatch):
    monkeypatch.setattr(saved, "BUDGET", MAX_PASSES * saved.MIN_PASS_BYTES)


class Counting(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.passes = []

    def forward(self, x):
        self.passes.append(None)
        y = super().forward(x).tanh()
        if y.requires_grad:
            marker = y.grad_fn.metadata["marker"] = torch.ones(1)
            self.passes[-1] = weakref.ref(marker)
        return y

    def held(self):
        gc.collect()
        return sum(marker is not None and marker() is not None for marker in self.passes)


def twin(params, x):
    return jax.numpy.tanh(x @ params["weight"].T + params["bias"])


def repeated(function, times):
    def loss(params):
        x = X
        for _ in range(times):
            x = function(params, x)
        return (x**2).sum()

    return loss


@pytest.mark.parametrize("compile", [jax.jit, lambda function: function], ids=["jit", "eager"])
@pytest.mark.parametrize("times", [1, MAX_PASSES, MAX_PASSES + 3])
def test_jax_runs_again_only_the_passes_that_made_room(times, compile):
    module = Counting()
    fn = br.as_jax(module)
    params = jax.tree.map(lambda p: 2 * p, fn.params)
    gradient = compile(jax.grad(repeated(fn, times)))
    jax.block_until_ready(gradient(params))
    module.passes.clear()
    assert_trees_close(gradient(params), jax.grad(repeated(twin, times))(params))
    assert len(module.passes) == times + max(0, times - MAX_PASSES)
    assert module.held() == 0

    own = {name: p.requires_grad_() for name, p in br.to_torch(params, copy=True).items()}
    repeated(lambda p, x: torch.func.functional_call(module, p, torch.as_tensor(x)), times)(own).backward()
    assert_trees_close(gradient(params), {name: p.grad for name, p in own.items()})


def test_passes_that_no_backward_takes_are_bounded_or_freed():
    module = Counting()
    fn = br.as_jax(module)
    jax.block_until_ready(jax.vjp(fn, fn.params, X)[0])
    assert module.held() == 0
    forward = jax.jit(lambda params: jax.vjp(fn, params, X)[0])
    jax.block_until_ready([forward(fn.params) for _ in range(3 * MAX_PASSES)])
    assert module.held() <= MAX_PASSES


def test_a_pass_is_not_resumed_on_other_memory_or_after_a_write():
    fn = br.as_jax(Counting())
    params = fn.params
    expected = jax.vjp(twin, params, X)[1](X)
    # The residuals of a compiled forward are copies, and the arrays that it ran on are overwritten.
    doubled = jax.jit(lambda params: jax.vjp(fn, jax.tree.map(lambda p: 2 * p, params), X))
    pull = doubled(jax.tree.map(lambda p: p / 2, params))[1]
    moved = jax.tree.map(jax.numpy.copy, pull)
    del pull
    jax.block_until_ready([jax.numpy.full((4, 4), np.nan) for _ in range(50)])
    assert_trees_close(moved(X), expected)

    y, pull = jax.block_until_ready(jax.vjp(fn, params, X))
    fn.assign(jax.tree.map(jax.numpy.zeros_like, params))
    assert_trees_close(pull(X), expected)


def test_rematerialization_and_scan_give_the_twins_gradient():
    fn = br.as_jax(Counting())
    stacked = jax.tree.map(lambda p: jax.numpy.stack([p * (1 + i / 4) for i in range(7)]), fn.params)

    def gradient(function):
        def loss(stacked):
            return jax.lax.scan(lambda x, params: (function(params, x), None), X, stacked)[0].sum()

        return jax.jit(jax.grad(loss))(stacked)

    assert_trees_close((gradient(fn), gradient(jax.checkpoint(fn))), (gradient(twin),) * 2)


def test_keras_runs_each_batch_of_fit_once_and_predict_keeps_nothing():
    need(BACKEND)
    keras, module = need("keras"), Counting()
    model = keras.Sequential([keras.Input((4,)), br.as_keras(module)])
    model.compile("sgd", "mse")
    model.fit(X, X, batch_size=2, verbose=0)
    model.predict(X, verbose=0)
    module.passes.clear()
    model.fit(X, X, batch_size=2, verbose=0)
    assert len(module.passes) == 3
    model.predict(X, verbose=0)
    assert module.held() == 0


def test_an_output_that_cannot_cross_is_refused():
    fn = br.as_jax(br.wrap(lambda x: (x, x.to_sparse()), framework="torch"))
    with pytest.raises(br.UnsupportedArrayError, match="cannot leave torch"):
        fn({}, X)


class Drifting(torch.nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


def test_a_scan_on_constant_parameters_keeps_its_passes():
    fn = br.as_jax(Drifting(4, 4))
    params = fn.params

    def loss(x):
        return jax.lax.scan(lambda x, _: (fn(params, x), None), x, length=3)[0].sum()

    assert_trees_close(jax.jit(jax.grad(loss))(X), np.full_like(X, 1 * 2 * 3))


def test_jax_checkpoint_refuses_a_repeat_that_differs():
    fn = br.as_jax(Drifting(4, 4))
    with pytest.raises(br.BackwardError, match="gave other outputs"):
        jax.grad(lambda x: (jax.checkpoint(fn)(fn.params, x) ** 2).sum())(X)
