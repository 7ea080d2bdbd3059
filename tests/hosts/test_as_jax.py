import numpy as np
import pytest

import bridges as br
from bridges.testing import assert_trees_close
from tests.guests import build, data, snapshot
from tests.native import need, resident

jax = need("jax")
X = data(6, 4)


def test_vmap_scan_and_jacobians_equal_those_of_a_jax_twin():
    linear = need("torch").nn.Linear(4, 4)
    fn = br.as_jax(br.chain(linear, br.wrap(jax.numpy.tanh, framework="jax")))

    def twin(params, x):
        return jax.numpy.tanh(x @ params["0.weight"].T + params["0.bias"])

    def scanned(f):
        return lambda params: jax.lax.scan(lambda h, _: (f(params, h), None), X, length=3)[0].sum()

    for transform in (
        lambda f: jax.vmap(f, (None, 0))(fn.params, X[:, None]),
        lambda f: jax.vmap(jax.grad(lambda p, x: f(p, x).sum()), (None, 0))(fn.params, X[:, None]),
        lambda f: jax.jit(jax.grad(scanned(f)))(fn.params),
        lambda f: jax.jacrev(jax.grad(lambda p: f(p, X).sum()))(fn.params),
    ):
        assert_trees_close(transform(fn), transform(twin))


@pytest.mark.parametrize("name", ["torch", "keras-sequential"])
def test_it_is_pure(name, device):
    model = build(name, noisy=True, device=device).model
    fn, before = br.as_jax(model), snapshot(model.state())
    first, again, other = (
        jax.jit(fn.train)(fn.params, fn.state, jax.random.key(key), X) for key in (0, 0, 1)
    )
    assert_trees_close(first, again, rtol=0, atol=0)
    assert not np.allclose(first[0], other[0])
    assert_trees_close(model.state(), before, rtol=0, atol=0)
    fn.assign(fn.params, first[1])
    assert_trees_close(model.state(), first[1])


def test_a_keras_penalty_is_a_value_of_its_own():
    dense = need("keras").layers.Dense(3, kernel_regularizer="l2", use_bias=False)
    dense.build((None, 4))
    fn = br.as_jax(dense)
    assert_trees_close(
        jax.grad(fn.penalty)(fn.params, {}, jax.random.key(0), X), {"kernel": 0.02 * fn.params["kernel"]}
    )
    assert_trees_close(jax.grad(lambda p: fn(p, X).sum())(fn.params), {"kernel": X.T @ np.ones((6, 3))})


def test_nested_and_integer_arguments():
    torch = need("torch")
    fn = br.as_jax(
        br.wrap(lambda b, *, k: {"picked": b["x"][b["ids"]] * k, "best": b["x"].argmax()}, framework="torch")
    )
    gradient = jax.grad(lambda x: fn({}, {"x": x, "ids": np.array([1, 1])}, k=3)["picked"].sum())(X)
    assert gradient[:, 0].tolist() == [0, 6, 0, 0, 0, 0]
    assert fn({}, {"x": X, "ids": np.array([0])}, k=1)["best"] == torch.tensor(X).argmax().item()


def test_dropped_and_repeated_backward_passes_leak_nothing():
    fn, x = br.as_jax(build("torch").model), jax.numpy.asarray(data(2048, 4))
    params = fn.params

    def run(times):
        for _ in range(times):
            jax.vjp(fn, params, x)
            y, pull = jax.vjp(fn, params, x)
            assert_trees_close(pull(y)[1][:1], pull(y)[1][:1])

    run(20)
    before = resident()
    run(200)
    assert resident() - before < 8e6


def test_the_sparse_gradient_of_an_input_arrives_dense():
    torch, rows = need("torch"), np.array([1, 1, 4])

    def look_up(table, rows):
        return torch.nn.functional.embedding(rows, table, sparse=True).square().sum()

    table = torch.tensor(X, requires_grad=True)
    expected = torch.autograd.grad(look_up(table, torch.tensor(rows)), table)[0].to_dense()
    model = br.wrap(look_up, framework="torch")
    fn = br.as_jax(model)
    assert_trees_close(jax.grad(lambda table: fn({}, table, rows))(X), expected)
    assert_trees_close(model.forward(X, rows)[1]()[0], expected)
