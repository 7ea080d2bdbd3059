"""What users of `as_jax` do besides transforming it: other dtypes, changed models, threads and saving."""

import copy
import ctypes
import pickle
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

import bridges as br
from bridges.arrays import cuda
from bridges.arrays.registry import arrays_named
from bridges.testing import assert_trees_close
from tests.guests import BACKEND, ONE_OF_EACH, build, data, snapshot
from tests.native import make, need

jax, torch = need("jax"), need("torch")
callbacks = need("bridges.frameworks.jax.callbacks")
jnp, nn = jax.numpy, torch.nn
X, KEY = data(6, 4), jax.random.key(0)
both_ways = pytest.mark.parametrize("compile", [jax.jit, lambda f: f], ids=["jit", "eager"])


def in_torch(function, **options):
    return br.as_jax(br.wrap(function, framework="torch"), **options)


def counted(module):
    calls = []
    module.register_forward_hook(lambda *_: calls.append(1))
    return calls


def has_callback(function, *args):
    return "callback" in jax.jit(function).lower(*args).as_text()


# Derivatives and batches


@pytest.mark.parametrize("name", ["torch", "torch-script", "keras-sequential", "paddle"])
def test_forward_mode_and_per_example_gradients(name, device):
    guest, x, dy = build(name, device=device), make("jax", X, device), data(6, 3)
    fn = br.as_jax(guest.model)
    params = fn.params
    _, dx, gradients = guest.expected(X, dy)
    tangent = jax.jit(lambda *primals: jax.jvp(fn, primals, primals)[1])(params, x)
    expected = (dx * X).sum() + sum((gradients[key] * np.asarray(params[key])).sum() for key in params)
    assert float((tangent * dy).sum()) == pytest.approx(float(expected), abs=1e-4)
    each = jax.vmap(jax.grad(lambda p, x, dy: (fn(p, x[None]) * dy).sum()), (None, 0, 0))
    rows = jax.jit(each)(params, x, dy)
    assert_trees_close({key: row[2] for key, row in rows.items()}, guest.expected(X[2:3], dy[2:3])[2])


def test_vmap_and_a_long_scan_call_the_guest_no_more_than_they_must():
    module = nn.Linear(4, 4)
    calls, fn = counted(module), br.as_jax(module)
    per_example = jax.vmap(jax.grad(lambda p: fn(p, X).sum()))
    scanned = jax.grad(lambda p: jax.lax.scan(lambda h, _: (fn(p, h), None), X, length=20)[0].sum())
    stacked = jax.tree.map(lambda p: jnp.stack([p] * 9), fn.params)
    for function, params, expected in ((per_example, stacked, 1), (scanned, fn.params, 20)):
        compiled = jax.jit(function).lower(params).compile()
        calls.clear()
        jax.block_until_ready(compiled(params))
        assert len(calls) == expected


@pytest.mark.parametrize("rows", [(), (3,)])
def test_per_example_gradients_of_large_layers(rows, device):
    module = nn.Sequential(nn.Linear(256, 256, bias=False), nn.ReLU(inplace=True)).to(device)
    calls, fn, x = counted(module), br.as_jax(module), make("jax", data(8, *rows, 256), device)

    def first_and_second(f):
        gradient = jax.grad(lambda p, x: (f(p, x) ** 2).sum(), (0, 1))
        second = jax.grad(lambda p, x: gradient(p, x)[1].sum())
        return [jax.jit(jax.vmap(each, (None, 0)))(fn.params, x) for each in (gradient, second)]

    fn(fn.params, x)  # The first call runs on copies of the parameters.
    expected = first_and_second(lambda p, x: jax.nn.relu(x @ p["0.weight"].T))
    assert_trees_close(first_and_second(fn), expected, atol=1e-4)
    assert len(calls) < 8


def test_python_numbers_and_unused_arguments():
    fn = in_torch(lambda scale, unused: (scale**3, torch.ones(2), scale > 0))
    assert jax.hessian(lambda scale: fn({}, scale, scale)[0])(2.0) == 12
    assert jax.jvp(lambda unused: fn({}, X, unused), (X,), (X,))[1][0].sum() == 0


def test_a_batch_that_falls_back_to_a_loop_starts_from_its_own_inputs():
    fn = in_torch(lambda x: x.mul_(2) if x.add_(1).sum() > -99 else x)
    assert_trees_close(jax.jit(jax.vmap(lambda x: fn({}, x)))(X), 2 * X + 2)


def test_dropout_under_vmap_follows_each_examples_key(device):
    fn, keys = br.as_jax(nn.Sequential(nn.Linear(4, 8), nn.Dropout()).to(device)), jax.random.split(KEY, 3)

    def gradient(key):
        return jax.value_and_grad(lambda p: fn.train(p, {}, key, X)[0].sum())(fn.params)

    expected = jax.tree.map(lambda *rows: np.stack(rows), *map(gradient, keys))
    assert_trees_close(jax.jit(jax.vmap(gradient))(keys), expected)


@pytest.mark.parametrize("draw", [np.random.rand, random.random])
def test_a_repeat_draws_the_same_numbers(draw):
    fn = in_torch(lambda x: x * draw())
    for key in jax.random.split(KEY, 3):
        y, pull = jax.vjp(lambda x, key=key: fn.train({}, {}, key, x)[0], X)
        assert_trees_close([pull(X)[0], pull(X)[0]], [y, y])


def test_a_call_that_is_made_again_to_follow_its_key_starts_from_its_own_inputs():
    assert_trees_close(in_torch(lambda x: x.add_(1) + 0 * torch.rand(1))({}, X), X + 1)


def test_a_repeat_that_differs_raises():
    class Counter(nn.Linear):
        count = 0

        def forward(self, x):
            self.count += 1
            return super().forward(x) * self.count

    fn = br.as_jax(Counter(4, 2))
    y, pull = jax.vjp(fn, fn.params, X)
    pull(y)
    with pytest.raises(br.BackwardError, match="gave other outputs"):
        pull(y)


@pytest.mark.parametrize("freeze", [br.frozen, lambda module: module.requires_grad_(False)])
@pytest.mark.parametrize("after", [[], [br.wrap(lambda x: x, framework="jax")]], ids=["alone", "mixed"])
def test_a_frozen_parameter_that_is_passed_in_gets_its_gradient(freeze, after):
    fn = br.as_jax(br.chain(freeze(nn.Linear(4, 1, bias=False)), *after))
    assert fn.params == {}
    gradients = jax.grad(lambda p: fn(p, X).sum())({"0.weight": jnp.ones((1, 4))})
    assert_trees_close(gradients["0.weight"][0], X.sum(0))


# Dtypes


@both_ways
def test_labels_reach_torch_as_int64_unless_it_insists(compile):
    labels, loss = np.array([0, 3, 1, 0, 2, 2]), nn.CrossEntropyLoss()
    assert_trees_close(compile(br.as_jax(loss))({}, X, labels), loss(torch.tensor(X), torch.tensor(labels)))
    narrow = in_torch(lambda ids: torch.zeros(4, dtype=torch.int32).index_put((ids,), ids))
    assert compile(narrow)({}, labels).tolist() == [0, 1, 2, 3]
    with pytest.raises(Exception, match="fit"):
        compile(in_torch(lambda ids: ids << 40))({}, labels).block_until_ready()


@both_ways
@pytest.mark.parametrize("own", ["float32", "bfloat16"])
def test_bfloat16_parameters(compile, own, device):
    fn = br.as_jax(nn.Linear(4, 2).to(device, getattr(torch, own)))
    params, x = jax.tree.map(lambda x: x.astype("bfloat16"), (fn.params, make("jax", X, device)))

    def gradient(f):
        return compile(jax.value_and_grad(lambda p: f(p, x).sum()))(params)

    found, expected = gradient(fn), gradient(lambda p, x: x @ p["weight"].T + p["bias"])
    assert {leaf.dtype.name for leaf in jax.tree.leaves(found)} == {"bfloat16"}
    assert_trees_close(*jax.tree.map(jnp.float32, (found, expected)), atol=0.1)


# Shapes


def test_a_shape_that_depends_on_values_works_eagerly_and_raises_when_compiled():
    fn = in_torch(lambda x: x[x > 0])
    assert_trees_close(jax.grad(lambda x: fn({}, x).sum())(X), (X > 0).astype("float32"))
    with pytest.raises(Exception, match="depends on the values"):
        jax.jit(fn)({}, X).block_until_ready()


def test_declared_shapes():
    def solve(x):
        return torch.tensor(np.linalg.inv(x.detach().numpy())) @ x[:, :1]

    with pytest.raises(br.UnsupportedOperationError, match="output_shapes="):
        jax.jit(in_torch(solve))({}, X[:4])
    fn = in_torch(solve, output_shapes=lambda shape: (shape[0], 1))
    assert_trees_close(jax.jit(fn)({}, X[:4]), solve(torch.tensor(X[:4])))


def test_a_changed_model_meets_no_stale_shapes():
    module = nn.Sequential(nn.Linear(4, 2), nn.Flatten(1))
    fn = br.as_jax(module)
    compiled = jax.jit(lambda: fn({}, X))
    assert compiled().shape == (6, 2)
    module[0], module[1].start_dim = nn.Linear(4, 5), 0
    assert fn({}, X).shape == jax.jit(lambda: fn({}, X))().shape == (30,)
    with pytest.raises(Exception, match=r"has shape \(30,\)"):
        compiled().block_until_ready()


def test_errors_reach_the_caller():
    def check(x):
        if x.min() < 0:
            raise ValueError("negative values")
        return x

    with pytest.raises(ValueError, match="negative values"):
        in_torch(check)({}, X)
    with pytest.raises(Exception, match="ValueError: negative values"):
        jax.jit(in_torch(check))({}, X).block_until_ready()
    with pytest.raises(br.UnsupportedArrayError, match="dense"):
        in_torch(check)({}, need("scipy.sparse").csr_array(X))


def test_what_a_hook_keeps_outlives_the_program(device):
    module, kept = nn.Linear(4, 2).to(device), []
    fn = br.as_jax(module)
    compiled = jax.jit(lambda x: fn({}, 2 * x)).lower(X).compile()
    module.register_forward_hook(lambda _, inputs, y: kept.append(inputs[0]))
    jax.block_until_ready([compiled(X + step) for step in range(3)])
    assert_trees_close(kept, [2 * (X + step) for step in range(3)])


# Guests that are written in JAX


def test_a_jax_guest_needs_no_callback(device):
    fn = br.as_jax(build("flax-nnx", noisy=True, device=device).model)
    arguments = fn.params, fn.state, KEY, X
    assert not has_callback(fn.train, *arguments)
    first, again, other = (jax.jit(fn.train)(*arguments[:2], jax.random.key(n), X) for n in (0, 0, 1))
    assert_trees_close((first, first), (again, fn.train(*arguments)))
    assert not np.allclose(first[0], other[0])


def test_assign_reaches_a_compiled_jax_guest():
    fn = br.as_jax(br.wrap(lambda p, x: x * p["w"], framework="jax", params={"w": jnp.ones(())}))
    compiled = jax.jit(lambda x: fn({}, x))
    assert_trees_close(compiled(X), X)
    fn.assign({"w": jnp.full((), 3.0)})
    assert_trees_close(compiled(X), 3 * X)


def test_only_the_foreign_stages_of_a_pipeline_are_called_back():
    norm, seen = nn.BatchNorm1d(4), []
    stage = br.wrap(lambda p, x: seen.append(x) or x * p["w"], framework="jax", params={"w": jnp.ones(4) * 2})
    fn = br.as_jax(br.chain(br.residual(stage), norm))
    y, state = jax.jit(fn.train)(fn.params, fn.state, KEY, X)
    assert all(isinstance(x, jax.core.Tracer) for x in seen)
    assert norm.num_batches_tracked == 0
    assert_trees_close((y, state["1.running_mean"]), (norm(torch.tensor(3 * X)), norm.running_mean))


def test_a_hosted_model_inside_a_jax_guest():
    module = nn.Linear(4, 2)
    fn = br.as_jax(module)
    dx = br.wrap(fn, framework="jax", params=fn.params).forward(X)[1](np.ones((6, 2), "float32"))
    assert_trees_close(dx[0], module.weight.sum(0))


def test_the_key_reaches_a_keras_guest_on_any_backend():
    fn = br.as_jax(build("keras-sequential", noisy=True).model)
    arguments = fn.params, fn.state
    first, again, other = (jax.jit(fn.train)(*arguments, jax.random.key(n), X) for n in (0, 0, 1))
    assert_trees_close(first, again)
    assert not np.allclose(first[0], other[0])
    assert has_callback(fn.train, *arguments, KEY, X) == (BACKEND != "jax")


# Isolation


@pytest.mark.parametrize("name", [*ONE_OF_EACH, "torch-script", "tf-module"])
def test_threads_with_other_parameters_disturb_nobody(name, device):
    model = build(name, device=device).model
    fn, before, own = br.as_jax(model), snapshot(model.parameters()), model(X)
    gradient = jax.value_and_grad(lambda p: fn(p, X).sum())
    scaled = [jax.tree.map(lambda p, scale=scale: scale * p, fn.params) for scale in (0, 2, -1)]
    functions = [compiled := jax.jit(gradient), compiled, gradient]
    jobs = [lambda f=f, p=p: jax.device_get(f(p)) for f, p in zip(functions, scaled)]
    jobs += [lambda: model(X), lambda: fn.params]
    expected = [job() for job in jobs]
    with ThreadPoolExecutor(len(jobs)) as pool:
        assert_trees_close(list(pool.map(lambda job: job(), jobs * 4)), expected * 4)
    assert_trees_close((model.parameters(), model(X)), (before, own))


def test_an_eager_call_has_ended_when_it_returns():
    module, threads = nn.Linear(4, 2), []
    module.register_forward_hook(lambda *_: threads.append(threading.get_ident()))
    fn = br.as_jax(module)
    jax.grad(lambda p: fn(p, X).sum())(fn.params)
    assert threads == [threading.get_ident()]


def test_what_another_thread_draws_meanwhile_is_not_taken_for_the_guests():
    drawn = []

    def load_a_batch():
        drawn.append(np.random.rand())

    def slow(x):
        loader = threading.Thread(target=load_a_batch)
        loader.start()
        loader.join()
        return x

    fn = in_torch(slow)
    for _ in range(4):
        fn({}, X)
    assert len(set(drawn[-3:])) == 3


def test_a_checkpoint_runs_again_on_the_parameters_of_its_own_call():
    class Checkpointed(nn.Linear):
        def forward(self, x):
            return torch.utils.checkpoint.checkpoint(super().forward, x, use_reentrant=False)

    def twice(f):
        return jax.grad(lambda p: f(jax.tree.map(jnp.cos, p), f(p, X)).sum())(fn.params)

    need("torch.utils.checkpoint")
    fn = br.as_jax(Checkpointed(4, 4))
    assert_trees_close(twice(fn), twice(lambda p, x: x @ p["weight"].T + p["bias"]))


def test_params_are_the_callers_own_and_assign_is_whole():
    module = nn.Linear(4, 2)
    fn, before = br.as_jax(module), snapshot(dict(module.named_parameters()))
    zeros = jax.jit(lambda p: jax.tree.map(lambda x: 0 * x, p), donate_argnums=0)(fn.params)
    with pytest.raises(br.ArgumentError, match="shape"):
        fn.assign({"weight": zeros["weight"], "bias": jnp.zeros(3)})
    compiled = jax.jit(lambda: fn.params)
    assert_trees_close(compiled(), before)
    fn.assign(zeros)
    assert_trees_close((compiled(), dict(module.named_parameters())), (zeros, zeros))


def test_a_warm_call_does_little_for_each_parameter():
    class Summed(nn.Module):
        def __init__(self, count):
            super().__init__()
            self.rows = nn.ParameterList([torch.ones(4) for _ in range(count)])

        def forward(self, x):
            return x * torch.stack(list(self.rows._parameters.values())).sum(0)

    counts = []
    for count in (5, 55):
        fn, calls = br.as_jax(Summed(count)), []
        step, params = jax.jit(jax.grad(lambda p, fn=fn: fn(p, X).sum())), fn.params
        jax.block_until_ready([step(params), step(params)])
        sys.setprofile(lambda frame, event, _, calls=calls: event == "call" and calls.append(frame))
        try:
            jax.block_until_ready(step(params)["rows.0"])
        finally:
            sys.setprofile(None)
        assert any(frame.f_code is Summed.forward.__code__ for frame in calls)
        # Older releases of JAX dispatch a program that has a callback in Python.
        counts.append(sum(not frame.f_globals.get("__name__", "").startswith("jax") for frame in calls))
    assert counts[1] - counts[0] < 5 * 50


# Modules


def noisy_module():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5))


def test_an_nnx_module():
    nnx, module = need("flax.nnx"), noisy_module()
    fn = br.as_jax(module)
    model = nnx.Sequential(fn.as_nnx(nnx.Rngs(0)), nnx.Linear(4, 1, rngs=nnx.Rngs(1)))
    before = fn.params

    @nnx.jit
    def step(model):
        gradients = nnx.grad(lambda model: (model(X) ** 2).mean())(model)
        nnx.update(model, jax.tree.map(jnp.subtract, nnx.state(model, nnx.Param), gradients))

    step(model)
    step(model)
    layer = model.layers[0]
    assert len(jax.tree.leaves(nnx.state(model, nnx.BatchStat))) == 3
    assert not np.allclose(nnx.clone(layer)(X), (layer(X), layer(X))[1])
    model.eval()
    found = layer(X)
    layer.assign()
    assert module[1].num_batches_tracked == 4
    assert not np.allclose(fn.params["0.weight"], before["0.weight"])
    assert_trees_close((found, pickle.loads(pickle.dumps(layer))(X)), (module.eval()(torch.tensor(X)),) * 2)


def test_an_equinox_module():
    eqx, module = need("equinox"), noisy_module()
    fn = br.as_jax(module)
    model, state = eqx.nn.make_with_state(lambda: eqx.nn.Sequential([fn.as_equinox()]))()

    def loss(model, state):
        y, state = model(X, state, key=KEY)
        return (y**3).sum(), state

    gradients, state = eqx.filter_jit(eqx.filter_grad(loss, has_aux=True))(model, state)
    key = jax.random.split(KEY, 1)[0]
    expected = jax.grad(lambda p: (fn.train(p, fn.state, key, X)[0] ** 3).sum())(fn.params)
    assert_trees_close(gradients.layers[0].params, expected, atol=1e-4)
    model.layers[0].assign(state)
    assert module[1].num_batches_tracked == 1
    assert_trees_close(eqx.nn.inference_mode(model)(X, state)[0], module.eval()(torch.tensor(X)))
    with pytest.raises(br.ArgumentError, match="make_with_state"):
        model.layers[0](X)


def test_the_bare_function_in_a_field_of_a_module():
    eqx, nnx, fn = need("equinox"), need("flax.nnx"), br.as_jax(nn.Linear(4, 1, bias=False))

    class Holder(eqx.Module):
        fn: object

    class NnxHolder(nnx.Module):
        def __init__(self):
            self.fn, self.params = fn, nnx.Param(fn.params["weight"])

    gradients = eqx.filter_grad(lambda model: model.fn(model.fn.params, X).sum())(Holder(fn))
    assert_trees_close(gradients.fn.params["weight"][0], X.sum(0))
    gradients = nnx.jit(nnx.grad(lambda model: model.fn({"weight": model.params[...]}, X).sum()))(NnxHolder())
    assert_trees_close(gradients["params"][...][0], X.sum(0))


# What a GPU would do, with doubles for its buffers and its driver


class GpuBuffer:
    def __init__(self, buffer):
        self.shape, self.__dlpack__ = buffer.shape, buffer.__dlpack__

    def __dlpack_device__(self):
        return 2, 0


@pytest.mark.parametrize("is_on_gpu", [True, False], ids=["guest-on-the-stream", "guest-on-the-host"])
def test_the_callback_on_a_gpu(is_on_gpu, monkeypatch):
    events, on_host, arrays = [], callbacks.Callback.__call__, arrays_named("torch")

    def on_gpu(callback, context, outputs, inputs):
        on_host(
            callback, SimpleNamespace(stream=7), list(map(GpuBuffer, outputs)), list(map(GpuBuffer, inputs))
        )

    fn = br.as_jax(nn.Linear(4, 2))
    gradient = jax.value_and_grad(lambda p, x: (fn(p, x) ** 2).sum(), (0, 1))
    expected, compiled = gradient(fn.params, X), jax.jit(gradient).lower(fn.params, X).compile()
    monkeypatch.setattr(callbacks.Callback, "__call__", on_gpu)
    monkeypatch.setattr(cuda, "synchronize", lambda *args: events.append(("wait", *args)))
    monkeypatch.setattr(cuda, "copy", lambda index, *args: ctypes.memmove(*args))
    monkeypatch.setattr(arrays, "reaches", lambda device: is_on_gpu or device == "cpu")
    monkeypatch.setattr(arrays, "on_stream", lambda *args: nullcontext(events.append(args)))
    assert_trees_close(compiled(fn.params, X), expected)
    assert events == [("cuda:0", 7) if is_on_gpu else ("wait", 0, 7)] * 2


def test_nothing_may_compile_inside_a_gpu_program():
    fn = br.as_jax(br.wrap(lambda x: x if x.sum() > 0 else -x, framework="jax", compile=False))
    assert_trees_close(jax.jit(fn)({}, -abs(X)), abs(X))
    with pytest.raises(br.UnsupportedOperationError, match="compile inside"):
        jax.jit(fn).trace({}, X).lower(lowering_platforms=("cuda",))


# Saving


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_are_independent(duplicate):
    fn = br.as_jax(nn.Linear(4, 2))
    expected = jax.jit(fn)({}, X)
    twin, layer = duplicate(fn), duplicate(fn.as_equinox())
    fn.assign(jax.tree.map(jnp.zeros_like, fn.params))
    assert_trees_close((twin({}, X), layer(X)), (expected, expected))


def test_jax_export_works_or_names_the_remedy():
    need("jax.export")
    fn = br.as_jax(nn.Linear(4, 2))
    for x in (X, jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 4"), "float32")):
        with pytest.raises(br.UnsupportedOperationError, match=r"bridges\.export"):
            jax.export.export(jax.jit(fn))(fn.params, x)
    fn = br.as_jax(build("flax-nnx").model)
    assert_trees_close(jax.export.export(jax.jit(fn))(fn.params, X).call(fn.params, X), fn(fn.params, X))


def test_the_function_itself_is_no_model_to_save_or_export():
    with pytest.raises(br.NotAModelError, match=r"pass fn\.guest"):
        br.wrap(br.as_jax(build("torch").model))
