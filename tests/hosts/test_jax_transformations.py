"""A hosted model equals its JAX twin under JAX's transformations, and in the libraries that are built on them."""

import functools
import itertools

import numpy as np
import pytest

import bridges as br
from bridges.testing import assert_trees_close
from tests.guests import data
from tests.native import need

jax, torch = need("jax"), need("torch")
jnp, P = jax.numpy, jax.sharding.PartitionSpec
X = data(4, 3)


def twin(params, x):
    return jnp.tanh(x @ params["0.weight"].T + params["0.bias"])


@pytest.fixture
def fn(device):
    return hosted_on(device)


@functools.cache
def hosted_on(device):
    torch.manual_seed(0)
    return br.as_jax(torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Tanh()).to(device))


def mesh(kind="Auto"):
    if jax.device_count() < 2:
        pytest.skip("it needs two devices")
    return jax.make_mesh((2,), ("data",), axis_types=(getattr(jax.sharding.AxisType, kind),))


# Each makes a function of parameters and rows from another, with results in the shape of the rows.


def grad(f):
    def gradient(params, x):
        by_params, by_x = jax.grad(lambda params, x: jnp.sin(f(params, x)).sum(), (0, 1))(params, x)
        return by_x + by_params["0.bias"] + by_params["0.weight"][0]

    return gradient


def jvp(f):
    return lambda params, x: sum(jax.jvp(f, (params, x), jax.tree.map(jnp.cos, (params, x))))


def vmap(f):
    def mapped(params, x):
        biases = jnp.stack([params["0.bias"], -params["0.bias"]], 1)
        each = jax.vmap(lambda bias, x: f(params | {"0.bias": bias}, x), (1, 0))
        return each(biases, jnp.stack([x, 2 * x])).mean(0)

    return mapped


def scan(f):
    return lambda params, x: jax.lax.scan(lambda h, _: (f(params, h), None), x, length=2)[0]


def while_loop(f):
    def loop(params, x):
        return jax.lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, f(params, c[1])), (0, x))[1]

    return loop


def cond(f):
    return lambda params, x: jax.lax.cond(
        x[0, 0] ** 2 < 2 * X[0, 0] ** 2, f, lambda p, x: -f(p, -x), params, x
    )


def shard_map(f):
    return jax.shard_map(f, mesh=mesh(), in_specs=(P(), P("data")), out_specs=P("data"))


TRANSFORMATIONS = [jax.jit, grad, jvp, vmap, scan, while_loop, cond, jax.checkpoint, shard_map]
# JAX itself has no reverse mode for a while loop, and one mesh axis can be mapped only once.
PAIRS = [
    pair
    for pair in itertools.product(TRANSFORMATIONS, repeat=2)
    if pair not in ((grad, while_loop), (shard_map, shard_map))
]


def assert_same(transform, fn, x=X, **tolerances):
    assert_trees_close(*(jax.device_get(transform(f)(fn.params, x)) for f in (fn, twin)), **tolerances)


@pytest.mark.parametrize("outer", TRANSFORMATIONS, ids=lambda outer: outer.__name__)
def test_every_pairing(outer, fn):
    inners = [inner for first, inner in PAIRS if first is outer]
    inners = [inner for inner in inners if inner is not shard_map or jax.device_count() > 1]
    # One program for all of them saves most of the time that compiling takes.
    assert_same(lambda f: jax.jit(lambda *args: [outer(inner(f))(*args) for inner in inners]), fn, atol=1e-5)


@pytest.mark.parametrize(("outer", "inner"), [(grad, jvp), (jvp, grad), (vmap, grad)])
def test_pairings_that_compile_nothing(outer, inner, fn):
    assert_same(lambda f: outer(inner(f)), fn, atol=1e-5)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: vmap(grad(cond(f))),
        lambda f: grad(vmap(cond(f))),
        lambda f: grad(vmap(jvp(f))),
        lambda f: vmap(vmap(grad(f))),
        lambda f: jax.hessian(lambda params, x: f(params, x).sum(), (0, 1)),
        lambda f: jax.jacfwd(jax.jacfwd(f, 1), 1),
        lambda f: jax.vmap(
            jax.grad(lambda p, x: jax.lax.cond(x[0] > 0, f, lambda p, x: x, p, x).sum()), (None, 0)
        ),
        lambda f: (
            lambda p, x: jax.linear_transpose(jax.vmap(jax.linearize(lambda x: f(p, x), x)[1]), x[None])(
                x[None]
            )
        ),
    ],
)
def test_deeper_nestings(transform, fn):
    assert_same(lambda f: jax.jit(transform(f)), fn, atol=1e-5)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("compile", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_parameters_meet_a_sharded_batch(kind, compile, fn):
    x = jax.device_put(X, jax.sharding.NamedSharding(mesh(kind), P("data")))

    def gradient(f, x):
        return jax.device_get(compile(jax.grad(lambda p, x: (f(p, x) * x).sum(), (0, 1)))(fn.params, x))

    with (getattr(jax, "set_mesh", None) or jax.sharding.use_mesh)(mesh(kind)):
        found = gradient(fn, x)
    assert_trees_close(found, gradient(twin, X))
    assert_trees_close(jax.device_get(compile(fn)(fn.params, x) - x), twin(fn.params, X) - X)


def test_eager_results_are_free_to_meet_a_sharded_batch(fn):
    x = jax.device_put(X, jax.sharding.NamedSharding(mesh(), P("data")))
    assert_trees_close(jax.device_get(fn(fn.params, X) + x), twin(fn.params, X) + X)


@pytest.mark.parametrize("solver", ["Heun", "ImplicitEuler"])
def test_diffrax(solver, fn):
    diffrax, optimistix = need("diffrax"), need("optimistix")
    options = {"root_finder": optimistix.Newton(1e-5, 1e-5)} if solver == "ImplicitEuler" else {}

    def loss(f):
        def solve(params, x):
            term = diffrax.ODETerm(lambda t, y, params: -f(params, y))
            method = getattr(diffrax, solver)(**options)
            return diffrax.diffeqsolve(term, method, 0, 0.2, 0.1, x, params, max_steps=4).ys.sum()

        return jax.value_and_grad(solve)

    assert_same(loss, fn, X[0], atol=1e-5)


def test_optimistix_least_squares(fn):
    optimistix = need("optimistix")
    target = twin(fn.params, 0.3 * X[0])
    found = optimistix.least_squares(
        lambda x, params: fn(params, x) - target, optimistix.GaussNewton(1e-4, 1e-4), jnp.zeros(3), fn.params
    )
    np.testing.assert_allclose(found.value, 0.3 * X[0], atol=1e-3)


def test_complex_numbers_follow_the_convention_of_jax():
    fn, z = br.as_jax(br.wrap(lambda z: z * z.conj().sin(), framework="torch")), X[0] + 1j * X[1]

    def derivatives(f):
        return jax.jvp(f, (z,), (z**2,)), jax.vjp(f, z)[1](z**2)

    assert_trees_close(derivatives(lambda z: fn({}, z)), derivatives(lambda z: z * jnp.sin(z.conj())))


def test_transposing_what_is_not_linear_is_refused(fn):
    with pytest.raises(br.UnsupportedOperationError, match="vjp"):
        jax.linear_transpose(lambda x: fn(fn.params, x), X)(X)
