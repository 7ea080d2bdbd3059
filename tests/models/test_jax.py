import copy
import dataclasses
import gc
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import bridges as br
from bridges.models.plans import Signature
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
@pytest.mark.parametrize("compile", [None, True, False])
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


def test_leaves_whose_names_collide_are_all_trained():
    params = {"a": {"b": np.float32(2)}, "a.b": np.float32(3), "a.b_1": np.float32(5)}
    model = br.wrap(lambda p, x: x * p["a"]["b"] * p["a.b"] * p["a.b_1"], framework="jax", params=params)
    model.forward(np.float32(1))[1]()
    assert {name: float(g) for name, g in model.gradients().items()} == {"a.b_2": 15, "a.b": 10, "a.b_1": 6}


def test_linens_apply_is_a_function_of_the_variables():
    norm = need("flax.linen").BatchNorm(use_running_average=False)
    variables = norm.init(jax.random.key(0), X)
    y, updated = norm.apply(variables, X, mutable=["batch_stats"])
    model = br.wrap(norm.apply, framework="jax", params=variables)
    assert_trees_close(model(X, mutable=["batch_stats"]), (y, updated))
    assert list(model.parameters()) == ["params.bias", "params.scale"]

    dense = need("flax.linen").Dense(3)
    variables = dense.init(jax.random.key(0), X)
    found, backward = br.wrap(dense.apply, framework="jax", params=variables).forward(X)
    assert_trees_close((found, backward(DY)), jax_gradients(dense.apply, variables, X, DY)[:2])


@pytest.mark.parametrize("collection", ["batch_stats", "totals"])
def test_linen_variables_with_no_params(collection):
    linen = need("flax.linen")

    class Total(linen.Module):
        @linen.compact
        def __call__(self, x, train=False):
            total = self.variable(collection, "total", jax.numpy.ones, ())
            if train:
                total.value += 1
            return x * total.value

    model = br.wrap(Total(), params=Total().init(jax.random.key(0), X))
    assert_trees_close(model.forward(X)[0], 2 * X)
    assert (model.parameters(), model.params) == ({}, {collection: {"total": 2}})


def test_nnx_variables_are_found_wherever_nnx_finds_them():
    nnx = need("flax.nnx")
    pytest.importorskip("flax", minversion="0.12.1")
    Pair = jax.tree_util.register_dataclass(
        dataclasses.make_dataclass("Pair", ["first", "second"], slots=True)
    )

    class Net(nnx.Module):
        def __init__(self):
            self.pair = nnx.data(Pair(nnx.Param(jax.numpy.ones(4)), nnx.Param(np.full(4, 2, "float32"))))
            self.tree = nnx.Param({"a": jax.numpy.ones(4), "b": jax.numpy.ones(4)})

        def __call__(self, x):
            tree = self.tree.get_value()
            return (x * self.pair.first * self.pair.second * tree["a"] + tree["b"] ** 2).sum()

    net = Net()
    model = br.wrap(net)
    model.forward(X)[1]()
    gradients = [model.gradients()[name] for name in ("pair.first", "pair.second", "tree.a", "tree.b")]
    assert_trees_close(gradients, jax.tree.leaves(nnx.grad(lambda net: net(X))(net)))
    br.SGD(model, lr=0.1).step()
    assert_trees_close(model(X), net(X))
    assert_trees_close(net.tree.get_value()["b"], np.full(4, -0.2, "float32"))


def test_layers_that_were_built_frozen_stay_so():
    nnx, eqx = need("flax.nnx"), need("equinox")
    norm = nnx.BatchNorm(4, use_running_average=True, rngs=nnx.Rngs(0))
    for net in (nnx.Sequential(norm), nnx.Sequential(nnx.Dropout(0.5, deterministic=True))):
        assert_trees_close(br.wrap(net).forward(X + 3)[0], net(X + 3))
    assert_trees_close(br.wrap(eqx.nn.Sequential([eqx.nn.Dropout(0.5, inference=True)])).forward(X)[0], X)

    net = nnx.Sequential(norm, nnx.Dropout(0.5, rngs=nnx.Rngs(0)))
    model = br.wrap(net)
    net.eval()
    assert not model.forward(X)[0].all()
    assert not norm.mean[...].any()


def test_what_an_nnx_model_writes_to_itself_is_kept():
    nnx = need("flax.nnx")

    class Net(nnx.Module):
        def __init__(self):
            self.linear, self.calls = nnx.Linear(4, 3, rngs=nnx.Rngs(0)), 0
            self.steps, self.seen = nnx.Variable(0), []

        def __call__(self, x):
            self.calls += 1
            self.steps.copy_from(nnx.Variable(self.steps + 1))
            self.seen.append(len(x))
            self.linear.bias[...] += 1
            self.sow(nnx.Intermediate, "hidden", hidden := self.linear(x))
            return hidden * self.calls

    net, twin = Net(), Net()
    model = br.wrap(net)
    for _ in range(2):
        assert_trees_close(model.forward(X)[0], twin(X))
        assert_trees_close(model(X), twin(X))
    assert_trees_close(net(X), twin(X))
    assert (net.calls, net.seen) == (twin.calls, twin.seen)
    assert_trees_close(*(jax.tree.leaves(nnx.state(each)) for each in (net, twin)))


def test_an_nnx_closure_over_the_model_sees_its_trained_weights():
    nnx = need("flax.nnx")
    linear = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
    net = nnx.Sequential(linear, lambda x: linear(x))
    model = br.wrap(net)
    model(X)
    linear.kernel[...] *= 2
    assert_trees_close(model(X), net(X))


def test_an_eager_pass_keeps_its_own_random_numbers(device):
    model = br.wrap(lambda x: (x * np.float32(np.random.rand()), x), framework="jax").to(device)
    (y, _), backward = model.forward(X)
    assert_trees_close(backward((X, None)), y)


@pytest.mark.parametrize("compile", [None, False])
@pytest.mark.parametrize("name", ["jax-function", "flax-nnx"])
def test_threads_never_see_each_others_parameters(name, compile, device):
    model = build(name, device=device, compile=compile).model
    zeros = {key: np.zeros(value.shape, "float32") for key, value in model.parameters().items()}
    expected = model(X)

    def work(index):
        if index % 2:
            return assert_trees_close(model.apply((X,), params=zeros, training=False).y, 0 * expected)
        assert not any(isinstance(value, jax.core.Tracer) for value in model.parameters().values())
        return assert_trees_close(model(X), expected)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(24)))


def test_threads_that_train_each_get_their_own_key(device):
    model = br.wrap(lambda x, key: jax.random.uniform(key), framework="jax").to(device)
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: model.forward(X)[0].item(), range(200)))) == 200


def test_only_so_many_shapes_stay_compiled(monkeypatch):
    monkeypatch.setattr("bridges.frameworks.jax.shim.MAX_SHAPES", 2)
    model, client = br.wrap(lambda x: x * x, framework="jax"), jax.devices("cpu")[0].client
    counts = []
    for size in range(1, 6):
        x = data(size, 7)
        assert_trees_close(model.forward(x)[1](x), 2 * x * x)
        if size in (2, 5):
            gc.collect()
            counts.append(len(client.live_executables()))
    assert counts[1] <= counts[0]


def test_jax_still_knows_the_option_that_turns_command_buffers_off():
    from bridges.frameworks.jax.compiled import GPU_OPTIONS

    assert_trees_close(jax.jit(lambda x: 2 * x, compiler_options=GPU_OPTIONS)(X), 2 * X)


def test_a_random_key_still_has_the_private_attribute_that_we_read():
    from bridges.frameworks.jax import internals

    key = jax.random.key(7)
    assert internals.has_value_in(key, "_base_array")
    assert_trees_close(internals.key_data(key), jax.random.key_data(key))


def test_nnx_still_has_the_private_attributes_that_we_read():
    from bridges.frameworks.jax import internals

    pytest.importorskip("flax", minversion="0.12.1")
    linear = need("flax.nnx").Linear(1, 1, rngs=need("flax.nnx").Rngs(0))
    assert getattr(linear.kernel, internals.NNX_VALUE) is linear.kernel.get_raw_value()
    assert isinstance(getattr(linear.kernel, internals.NNX_METADATA), dict)
    assert {name for name in vars(linear) if name.startswith("_")} <= set(internals.NNX_BOOK_KEEPING)


@pytest.mark.parametrize("name", ["jax-function", "flax-nnx"])
def test_a_batch_of_calls_is_one_compiled_call(name, device):
    model, xs = build(name, device=device).model, np.stack([X, 2 * X, 3 * X])
    expected, dxs = zip(*((y, backward(DY)) for y, backward in map(model.forward, xs)))
    plan = model.plan(Signature(training=False, records=True, is_hosted=True, state=()))
    done = plan((), (), None, (xs,), {}, batch=3)
    done.derivative.names = model.weights()
    dx, gradients = done.derivative.vjp(np.stack([DY] * 3))
    assert plan.batches
    assert_trees_close((done.outputs[0].array, dx), (np.stack(expected), np.stack(dxs)))
    assert_trees_close(gradients, model.gradients())


@pytest.mark.parametrize("needs_values", [False, True])
def test_a_trial_leaves_no_trace(needs_values):
    calls = []

    def function(x, state):
        calls.append(np.random.rand() + random.random())
        return x[: int(x[0, 0]) + 1 if needs_values else 2], state + 1

    model = br.wrap(function, framework="jax", state=np.float32(0))
    np.random.seed(0), random.seed(0)
    done = model.plan(Signature(training=True))((), (), None, (np.ones_like(X),), {}, is_trial=True)
    assert (done.outputs[0].shape, calls, model.state()) == ((2, 4), [], {"state": 0})
    assert (np.random.rand(), random.random()) == (np.random.RandomState(0).rand(), random.Random(0).random())


def test_a_second_derivative_belongs_to_its_own_forward_pass(device):
    power = 3
    model = br.wrap(lambda x: (x**power).sum(), framework="jax").to(device)
    torch = need("torch")
    x = torch.tensor(X, device=device, requires_grad=True)
    y = br.as_torch(model)(x)
    power = 5
    [slope] = torch.autograd.grad(y, x, create_graph=True)
    assert_trees_close(torch.autograd.grad(slope.sum(), x)[0], 6 * X)


def test_a_closure_over_shared_memory_sees_a_write_to_it():
    source = br.empty(X.shape, "float32")
    source[...] = 1
    view = br.to_jax(source, copy=False)
    model = br.wrap(lambda x: x * view, framework="jax")
    model.forward(X)[1](X).sum()
    source[...] = 3
    y, backward = model.forward(X)
    assert_trees_close((y, backward(X)), (3 * X, 3 * X))
    assert model.traces.count == 1


@pytest.mark.parametrize("compile", [None, False])
def test_a_step_reuses_no_gradient_that_someone_else_holds(compile, device):
    model = br.wrap(lambda p, x: x + p[0] + p[1], framework="jax", params=[X, X], compile=compile).to(device)
    optimizer, dy = br.SGD(model, lr=1.0), jax.numpy.ones(X.shape)
    held = []
    for look in (model.gradients, lambda: copy.deepcopy(model).gradients(), dict):
        model.forward(X)[1](dy)
        held += [jax.device_put(gradient) for gradient in look().values()]
        optimizer.step()
    assert_trees_close((held, dy, model.params), ([np.ones_like(X)] * 4, np.ones_like(X), [X - 3] * 2))


@pytest.mark.parametrize("kind", ["plain", "loop", "printing"])
def test_a_pass_keeps_only_what_is_costly_and_repeats_no_loop_or_effect(kind):
    jnp, calls = jax.numpy, []

    def count(x):
        calls.append(x)
        return x

    def function(w, x):
        scale = jnp.float32(2)
        if kind == "loop":
            scale = jax.lax.while_loop(
                lambda s: s < 2, lambda s: jax.pure_callback(count, s, s) + 1, scale - 1
            )
        if kind == "printing":
            jax.debug.callback(count, scale)
        return jax.nn.gelu(scale * jnp.tanh(x @ w) + 1).max(1)

    x, w = data(64, 4), data(4, 32)
    model = br.wrap(function, framework="jax", params=w, compile=True)
    y, backward = model.forward(x)
    if kind == "plain":
        assert backward.tape[0].pullback.nbytes() < 3.5 * (x @ w).nbytes
    found = y, backward(y), *model.gradients().values()
    jax.block_until_ready(found), jax.effects_barrier()
    assert len(calls) == (kind != "plain")
    expected, pull = jax.vjp(function, w, x)
    assert_trees_close(found, (expected, *pull(expected)[::-1]), atol=1e-4)
