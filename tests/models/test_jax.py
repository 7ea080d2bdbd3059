import numpy as np
import pytest

import bridges as br
from bridges.testing import assert_trees_close
from tests.guests import build, data, jax_gradients
from tests.native import need

jax = need("jax")
X, DY = data(6, 4), data(6, 3)


def test_a_function_is_compiled_once_and_follows_its_closure():
    scale = 2.0

    def function(params, x):
        return x * params * scale

    model = br.wrap(function, framework="jax", params=np.float32(3))
    for _ in range(3):
        model.forward(X)[1](X)
    assert (model.traces.count, model.eager_reason) == (1, None)
    scale = 5.0
    assert_trees_close(model.forward(X)[0], 15 * X)


def test_control_flow_on_values_runs_eagerly():
    model = br.wrap(lambda x: x * 2 if x.sum() > 0 else x * 3, framework="jax")
    for x, slope in ((abs(X), 2), (-abs(X), 3)):
        assert_trees_close(model.forward(x)[1](X), slope * X)


def test_equinox_with_state():
    eqx = need("equinox")
    norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(4, "batch", mode="batch")

    def batched(norm, x, state):
        return jax.vmap(norm, (0, None), (0, None), axis_name="batch")(x, state)

    model = br.wrap(batched, framework="jax", params=norm, state=state)
    y, after = batched(norm, X, jax.tree.map(lambda leaf: leaf, state))
    assert_trees_close(model.forward(X)[0], y)
    assert_trees_close(list(model.state().values()), jax.tree.leaves(after))
    assert_trees_close(model(X + 1), batched(eqx.nn.inference_mode(norm), X + 1, after)[0])


def test_linen_takes_its_variables_or_the_bare_params():
    dense = need("flax.linen").Dense(3)
    variables = dense.init(jax.random.key(0), X)
    y, dx, _ = jax_gradients(dense.apply, variables, X, DY)
    for params in (variables, variables["params"]):
        model = br.wrap(dense, params=params)
        found, backward = model.forward(X)
        assert_trees_close((found, backward(DY), model.params), (y, dx, params))


def test_nnx_settings_are_followed_and_left_as_they_were():
    guest = build("flax-nnx", noisy=True)
    norm, dropout = guest.raw.layers[2:4]
    guest.model.forward(X)
    assert (norm.use_running_average, dropout.deterministic) == (True, True)
    dropout.deterministic, dropout.rate = False, 0.0  # the norm alone is now in eval, and stays there
    assert_trees_close(guest.model.forward(X)[0], guest.raw(X))
    assert_trees_close(br.to_numpy(norm.scale), norm.scale[...])


def test_an_optimizer_refuses_a_raw_immutable_model():
    with pytest.raises(br.ArgumentError, match=r"what bridges\.wrap returned"):
        br.Adam(build("equinox").raw)


@pytest.mark.parametrize("caller", ["numpy", "torch"])
@pytest.mark.parametrize("compile", [True, False])
def test_results_that_repeat_a_constant_a_parameter_or_each_other_are_the_callers_own(caller, compile):
    constant = jax.numpy.ones(X.shape)

    def function(params, a, b):
        y = jax.numpy.tanh(a + b)
        return y, y, constant, params

    model = br.wrap(function, framework="jax", params=X, compile=compile)
    x = br.convert(X, caller, copy=True)
    for _ in range(2):
        outputs, backward = model.forward(x, x)
        for output, expected in zip(outputs, (np.tanh(2 * X), np.tanh(2 * X), np.ones_like(X), X)):
            assert_trees_close(output, expected)
            output[...] = np.nan
        for gradient in backward((x, x, x, x)):
            assert_trees_close(gradient, 2 * X * (1 - np.tanh(2 * X) ** 2))
            assert_trees_close(gradient, jax.vjp(function, X, X, X)[1]((X,) * 4)[1])
            gradient[...] = np.nan


def test_compiled_results_are_not_copied():
    model, x = br.wrap(jax.numpy.tanh, framework="jax"), br.to_numpy(X, copy=True)
    with br.record_transfers() as log:
        model.forward(x)[1](x)
    assert [entry.copied for entry in log if entry.source == "jax"] == [False, False]


def test_an_interrupted_step_loses_no_optimizer_state(monkeypatch):
    models = [
        br.wrap(lambda params, x: x * params[0] + params[1], framework="jax", params=[X, X]) for _ in "ab"
    ]
    optimizers = [br.Adam(model, 0.1) for model in models]

    def step(index):
        models[index].zero_grad()
        models[index].forward(X)[1](X)
        optimizers[index].step()

    def interrupt(array):
        monkeypatch.undo()
        raise KeyboardInterrupt

    for index in (0, 1):
        step(index)
    monkeypatch.setattr(models[0].weights()["0"], "bind", interrupt)
    with pytest.raises(KeyboardInterrupt):
        step(0)
    for index in (0, 1, 1):
        step(index)
    assert_trees_close(*(model.params for model in models))
