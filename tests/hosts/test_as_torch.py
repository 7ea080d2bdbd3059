import copy
import time

import numpy as np
import pytest

import bridges as br
from bridges.testing import assert_trees_close
from tests import native
from tests.guests import BACKEND, build, data, snapshot
from tests.native import need
from tests.twins import Twins

torch = need("torch")
X, DY = torch.tensor(data(6, 4)), torch.tensor(data(6, 3))
foreign = pytest.mark.parametrize("name", ["keras-sequential", "flax-nnx", "paddle"])


def step(module, optimizer):
    optimizer.zero_grad()
    module(X).backward(DY)
    optimizer.step()


def mixed():
    twins = Twins()
    (a, f), (b, g), (c, h) = (twins.dense(kind, 4, 4) for kind in ("keras", "torch", "jax"))
    return br.as_torch(br.chain(br.residual(a), br.add(b, c))), lambda x: g(x + f(x)) + h(x + f(x)), twins


@foreign
def test_parameters_are_shared_and_not_copied_at_each_step(name, device):
    guest = build(name, device=device)
    module = br.as_torch(guest.model)
    optimizer = torch.optim.Adam(module.parameters(), fused=True)
    addresses = [p.data_ptr() for p in module.parameters()]
    for _ in range(3):
        step(module, optimizer)
    assert [native.address(p) for p in guest.model.parameters().values()] == addresses
    y = module(X)
    step(module, optimizer)
    is_direct = name.startswith("keras") and BACKEND == "torch"  # torch then raises its own error.
    with pytest.raises(RuntimeError if is_direct else br.BackwardError, match=r"changed since|inplace"):
        y.backward(DY)


def test_parameters_stay_put_when_a_thread_of_the_guest_lets_go_of_them_late(monkeypatch):
    guest = build("flax-nnx")
    module = br.as_torch(guest.model)
    addresses = [p.data_ptr() for p in module.parameters()]
    held = guest.model.parameters()
    monkeypatch.setattr(time, "sleep", lambda seconds: held.clear())
    module(X)
    assert not held
    assert [p.data_ptr() for p in module.parameters()] == addresses


def test_keras_weights_stay_linked_and_a_target_network_stays_put():
    online, target = build("keras-sequential"), build("keras-sequential", seed=1)
    module = br.as_torch(online.model)
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    online.raw.set_weights(target.raw.get_weights())
    assert_trees_close(module.state_dict(), target.model.parameters())
    for _ in range(2):
        optimizer.zero_grad()
        module(X).backward(DY)
        for ours, theirs in zip(online.raw.weights, target.raw.weights):
            theirs.assign(ours)
        before = snapshot(online.model.parameters())
        optimizer.step()
        assert_trees_close(target.model.parameters(), before, rtol=0, atol=0)
        assert_trees_close(
            online.model.parameters(),
            {n: before[n] - 0.1 * p.grad.numpy() for n, p in module.named_parameters()},
        )


def test_arrays_that_jax_handed_out_never_change():
    guest = build("flax-nnx")
    module = br.as_torch(guest.model)
    held, before = guest.model.parameters(), snapshot(guest.model.parameters())
    step(module, torch.optim.SGD(module.parameters(), 0.1))
    assert_trees_close(held, before, rtol=0, atol=0)


@foreign
def test_state_dict_deepcopy_and_freezing(name):
    module, other = (br.as_torch(build(name, noisy=True, seed=seed).model) for seed in (0, 1))
    module(X)
    other.load_state_dict(module.state_dict())
    twin, y = copy.deepcopy(module).eval(), module.eval()(X)
    assert_trees_close((other.eval()(X), twin(X)), (y, y))
    first = next(twin.parameters()).requires_grad_(False)
    step(twin, torch.optim.SGD(twin.parameters(), 0.1))
    assert first.grad is None
    assert not torch.allclose(twin(X), y)
    assert torch.equal(module(X), y)


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["torch", "flax-nnx"])
def test_to(name):
    guest = build(name, noisy=True)
    module = br.as_torch(guest.model).eval()
    y = module(X)
    assert_trees_close(module.cuda()(X.cuda()), y)
    assert {
        native.device_of(t) for t in (*module.state_dict().values(), *guest.model.parameters().values())
    } == {"cuda:0"}
    assert_trees_close(module.cpu()(X), y)


def test_grad_modes_autocast_retain_graph_and_compile():
    module, twin, _ = mixed()
    for scope in (torch.no_grad, torch.inference_mode):
        with scope():
            assert not module(X).requires_grad
            assert_trees_close(module(X), twin(X))
    with torch.autocast("cpu", torch.bfloat16):
        found = module(X.bfloat16())
    assert_trees_close(found, twin(X), atol=0.1)
    x = X.clone().requires_grad_()
    [expected] = torch.autograd.grad(twin(x * 2).sum(), x)
    y = module(x * 2).sum()
    assert_trees_close(
        [torch.autograd.grad(y, x, retain_graph=keep)[0] for keep in (True, False)], [expected] * 2
    )
    with pytest.raises(RuntimeError, match="retain_graph"):
        y.backward()
    compiled = torch.compile(lambda x: module(x * 2).sum(), backend="aot_eager")
    assert_trees_close(torch.autograd.grad(compiled(x), x)[0], expected)


@pytest.mark.parametrize("reentrant", [False, True])
@foreign
def test_activation_checkpointing_repeats_the_dropout_mask(name, reentrant):
    module, gradients = br.as_torch(build(name, noisy=True).model), []
    for run in (
        lambda f, x: f(x),
        lambda f, x: torch.utils.checkpoint.checkpoint(f, x, use_reentrant=reentrant),
    ):
        torch.manual_seed(0)
        x = X.clone().requires_grad_()
        run(lambda x: module(x).sin(), x).backward(DY)
        gradients.append(x.grad)
    assert_trees_close(*gradients)


def test_torch_func():
    module, twin, _ = mixed()
    func = torch.func
    for transform in (
        lambda f: func.grad(lambda x: f(x).sum())(X),
        lambda f: func.vmap(f)(X[:, None]),
        lambda f: func.jacrev(f)(X[:2]),
        lambda f: func.jvp(f, (X,), (X.flip(0),)),
        lambda f: func.hessian(lambda x: f(x).sum())(X[:1]),
        lambda f: func.jacfwd(func.jacfwd(lambda x: f(x).sum()))(X[:1]),
        lambda f: func.vmap(func.grad(lambda x: f(x).square().sum()))(X[:3, None]),
        lambda f: func.jacrev(func.grad(lambda x: f(x).sum()))(X[:1]),
    ):
        assert_trees_close(transform(module), transform(twin))
    params = {name: p.detach() * 2 for name, p in module.named_parameters()}
    gradients = func.grad(lambda params: func.functional_call(module, params, X).sum())(params)
    module.load_state_dict(params)
    module(X).sum().backward()
    assert_trees_close(gradients, {name: p.grad for name, p in module.named_parameters()})


def test_torch_func_runs_a_stage_once_for_its_first_derivative():
    jax, jnp, calls = need("jax"), need("jax.numpy"), []
    module = br.as_torch(br.wrap(lambda x: calls.append(x) or jnp.sin(x), framework="jax", compile=False))
    pull, expected = torch.func.vjp(module, X)[1], jax.vjp(jnp.sin, X.numpy())[1]
    assert_trees_close(pull(X), expected(X.numpy()))
    assert len(calls) == 1
    assert_trees_close(pull(2 * X), expected(2 * X.numpy()))


def test_forward_mode_from_the_residuals_of_jax_is_jax_s_own():
    jax, x, w = need("jax"), data(5_000, 4), data(4, 4, seed=1)

    def function(w, x):
        return jax.numpy.tanh(jax.numpy.sin(x @ w) @ w)

    module = br.as_torch(br.wrap(function, framework="jax", params=w))
    found = torch.func.jvp(module, (torch.tensor(x),), (torch.tensor(2 * x),))
    assert_trees_close(found, jax.jvp(lambda x: function(w, x), (x,), (2 * x,)), atol=1e-4)


@pytest.mark.parametrize("kinds", [("keras", "keras"), ("jax", "jax"), ("keras", "jax")])
def test_large_passes_have_every_derivative(kinds):
    """A large pass frees its activations during backward, unless something may still need them."""
    twins, rows = Twins(), torch.tensor(data(5_000, 4))
    (a, f), (b, g) = (twins.dense(kind, 4, 4) for kind in kinds)

    def derivatives(function):
        x = rows.clone().requires_grad_()
        y = function(x)
        twice = [torch.autograd.grad(y, x, y.detach(), retain_graph=True) for _ in range(2)]
        [dx] = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        (y.sum() + dx.square().sum()).backward()
        return twice, x.grad, torch.func.jvp(function, (rows,), (rows.flip(0),))

    assert_trees_close(derivatives(br.as_torch(br.chain(a, b))), derivatives(lambda x: g(f(x))), atol=1e-4)


def test_gradcheck_and_gradgradcheck_through_keras():
    keras = need("keras")
    if BACKEND != "tensorflow":
        pytest.skip("Keras computes in float64 only on TensorFlow")
    stages = [keras.layers.Dense(2, "tanh", dtype="float64"), torch.nn.Linear(2, 2).double(), torch.nn.Tanh()]
    module, x = br.as_torch(br.chain(stages[0], br.concatenate(*stages[1:]))), X[:2].double().requires_grad_()
    with pytest.raises(br.UnsupportedOperationError, match="no weights yet"):
        torch.optim.SGD(module.parameters())
    module(x)
    names, values = zip(
        *((name, p.detach().clone().requires_grad_()) for name, p in module.named_parameters())
    )

    def function(x, *values):
        return torch.func.functional_call(module, dict(zip(names, values)), x)

    assert torch.autograd.gradcheck(function, (x, *values))
    assert torch.autograd.gradgradcheck(function, (x, *values))


def test_a_keras_penalty_is_a_value_of_its_own_and_arguments_may_be_nested():
    dense = need("keras").layers.Dense(3, kernel_regularizer="l2", use_bias=False)
    module = br.as_torch(br.chain(br.select("batch", "x"), br.fork(y=dense, same=torch.nn.Identity())))
    outputs = module(batch={"x": X, "name": "a"})
    [kernel] = module.parameters()
    assert_trees_close(outputs, {"y": X @ kernel, "same": X})
    assert_trees_close(torch.autograd.grad(outputs["y"], kernel, DY, retain_graph=True)[0], X.T @ DY)
    assert_trees_close(torch.autograd.grad(module.penalty, kernel)[0], 0.02 * kernel)


def test_inference_copies_no_input_and_follows_the_guests_settings():
    keras = need("keras")
    dense = keras.layers.Dense(3)
    dense.build((None, 4))
    module = br.as_torch(dense)
    with torch.no_grad():
        y = module(X)
        with br.record_transfers() as log:
            module(X)
        dense.activation = keras.activations.tanh
        assert_trees_close(module(X), y.tanh())
    assert BACKEND == "torch" or not any(entry.copied for entry in log if entry.source == "torch")


def test_only_the_gradients_that_torch_needs_are_computed():
    calls = []
    front = br.custom(lambda x: (x * 1, lambda dy: calls.append(1) or dy))
    module, x = br.as_torch(br.chain(front, build("flax-nnx").model)), X.clone().requires_grad_()
    module(X).backward(DY)
    module(x * 1).backward(DY, inputs=list(module.parameters()))
    assert not calls
    module(x).backward(DY)
    assert calls


def test_two_processes_end_with_the_weights_of_one(tmp_path):
    need("tensorflow")
    script = str(native.ROOT / "examples/distributed.py")
    launch = f"""
        from torch.distributed.run import main
        main(["--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1", {script!r}, {str(tmp_path / "two")!r}])
    """
    native.run_python(launch, env={"GLOO_SOCKET_IFNAME": "lo"})
    native.run_python(
        f"import runpy, sys; sys.argv[1:] = [{str(tmp_path / 'one')!r}]; runpy.run_path({script!r})"
    )
    one, two = (need("safetensors.numpy").load_file(tmp_path / name) for name in ("one", "two"))
    assert_trees_close(two, one)
    assert np.abs(one["weights/0.bias"]).max() > 0.01
