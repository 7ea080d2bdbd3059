"""Hosted and wrapped models that meet a trap on a GPU. Their CPU forms keep the tests themselves right."""

import sys

import numpy as np
import pytest

import bridges as br
from bridges.testing import assert_trees_close
from tests import native
from tests.guests import data
from tests.native import need

torch = need("torch")
X = data(3, 4)


def linear(device):
    """Return a torch layer, and the gradient of the sum of its outputs by `X`."""
    module = torch.nn.Linear(4, 2).to(device)
    return module, np.ones((3, 2)) @ native.read(module.weight)


@pytest.mark.parametrize("is_mixed", [False, True])
def test_nothing_compiles_inside_a_callback_of_jax(is_mixed, device):
    """XLA's autotuner waits for a lock that the running program holds. It tunes float16 products."""
    jax = need("jax")
    jnp = jax.numpy
    w, x = (native.make("jax", (data(*s) / 20).astype("float16"), device) for s in ((96, 128), (64, 96)))
    guest = br.wrap(lambda p, x: jnp.tanh(x @ p["w"]), framework="jax", params={"w": w})
    fn = br.as_jax(br.chain(torch.nn.Tanh(), guest, torch.nn.Tanh()).to(device) if is_mixed else guest)
    around = jnp.tanh if is_mixed else jnp.asarray
    found = jax.jit(jax.grad(lambda params: fn(params, x).sum()))(fn.params)
    expected = jax.grad(lambda w: around(jnp.tanh(around(x) @ w)).sum())(w)
    assert_trees_close(jax.tree.leaves(found), [expected], rtol=0.02, atol=0.02)


def test_bfloat16_under_jax_needs_no_cupy(device, monkeypatch):
    jax = need("jax")
    monkeypatch.setitem(sys.modules, "cupy", None)
    module = linear(device)[0].bfloat16()
    fn, x = br.as_jax(module), X.astype("bfloat16")
    y = jax.jit(fn)(fn.params, native.make("jax", x, device))
    assert (y.dtype, native.device_of(y)) == (x.dtype, device)
    assert_trees_close(y, module(native.make("torch", x, device)))


def test_torch_inside_jax_inside_torch(device):
    """torch has one autograd thread for each GPU, which the outer backward holds while the inner one runs."""
    need("jax")
    module, expected = linear(device)
    inner, x = br.as_jax(module), native.make("torch", X, device).requires_grad_()
    br.as_torch(br.wrap(inner, framework="jax", params=inner.params))(x).sum().backward()
    assert_trees_close(x.grad, expected)


def test_a_recurrent_layer_has_a_gradient_in_the_eval_mode_of_jax(device):
    """cuDNN refuses backward in eval mode."""
    jax = need("jax")
    lstm, x = torch.nn.LSTM(4, 3, 2, dropout=0.5).eval(), torch.tensor(X, requires_grad=True)
    [expected] = torch.autograd.grad(lstm(x)[0].sum(), x)
    fn = br.as_jax(lstm.to(device))
    gradient = jax.jit(jax.grad(lambda x, params: fn(params, x)[0].sum()))
    assert_trees_close(gradient(native.make("jax", X, device), fn.params), expected)


def test_a_wrapped_jax_model_runs_on_its_own_memory_and_then_on_imported_memory(device):
    """XLA's command buffers cannot replay a recorded copy on memory from another allocator."""
    need("jax")
    model = br.wrap(lambda w, x: ((x @ w @ w).sum() + x, x), framework="jax", params=data(4, 4)).to(device)
    expected = (X @ data(4, 4) @ data(4, 4)).sum() + X, X
    for framework in ("jax", "jax", "jax", "torch", "torch", "jax"):
        assert_trees_close(model(native.make(framework, X, device)), expected)


def test_a_guest_under_jit_never_moves_its_data(device):
    jax = need("jax")
    module, expected = linear(device)
    fn, x = br.as_jax(module), native.make("jax", X, device)
    gradient, params = jax.jit(jax.grad(lambda x, params: fn(params, x).sum())), fn.params
    gradient(x, params).block_until_ready()
    with br.record_transfers() as log:
        dx = gradient(x, params).block_until_ready()
    assert {place for entry in log for place in (entry.source_device, entry.target_device)} <= {device}
    assert_trees_close(dx, expected)


@pytest.mark.cuda
def test_a_guest_under_jit_waits_for_the_work_that_torch_has_queued():
    jax = need("jax")
    shift = torch.zeros(4, device="cuda")
    fn = br.as_jax(br.wrap(lambda x: x + shift, framework="torch"))
    compiled, x = jax.jit(fn), native.make("jax", X, "cuda:0")
    for count in range(4):
        assert_trees_close(compiled(fn.params, x), X + count)
        torch.cuda._sleep(200_000_000)
        shift.add_(1)
