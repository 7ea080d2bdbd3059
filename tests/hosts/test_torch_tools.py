"""What torch's users do to a module, done to a hosted one."""

import copy
import io
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import bridges as br
from bridges.testing import assert_trees_close
from tests.guests import BACKEND, build, data, snapshot
from tests.hosts.test_matrix import GUESTS
from tests.native import need

torch = need("torch")
nn = torch.nn
X, DY = torch.tensor(data(6, 4)), torch.tensor(data(6, 3))
foreign = pytest.mark.parametrize("name", ["keras-sequential", "flax-nnx"])
deprecated_tools = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def keras_net(*layers):
    keras = need("keras")
    return keras.Sequential([keras.Input((4,)), *layers])


def step(module, optimizer, x=X):
    optimizer.zero_grad()
    module(x).sum().backward()
    optimizer.step()


# torch's own stages


@pytest.mark.parametrize("is_chained", [False, True])
def test_torch_stages_are_the_real_modules(is_chained):
    net = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Linear(3, 2)).eval()
    twin, prefix = copy.deepcopy(net), "1." * is_chained
    module = br.as_torch(br.chain(br.wrap(lambda x: x, framework="jax"), net) if is_chained else net)
    assert list(module.state_dict()) == [prefix + name for name in net.state_dict()]
    assert module.get_submodule(prefix + "1") is net[1]
    assert_trees_close(module(X), twin(X))
    assert module.training == is_chained

    for model in (module, twin):
        torch.optim.swa_utils.update_bn([X, X * 2], model)
    assert_trees_close(net.state_dict(), twin.state_dict())

    seen = []
    module.eval()
    net[0].register_forward_hook(lambda _, inputs, y: seen.append(y))
    net[0].weight.register_hook(lambda gradient: -gradient)
    twin[2] = copy.deepcopy(head := nn.Linear(3, 5))
    module.set_submodule(prefix + "2", head)
    y, hidden = module(X).sum(), twin[0](X)
    assert_trees_close(
        torch.autograd.grad(y, [seen[0], net[0].weight]),
        [
            sign * g
            for sign, g in zip((1, -1), torch.autograd.grad(twin[1:](hidden).sum(), [hidden, twin[0].weight]))
        ],
    )


def test_a_whole_torch_stage_can_be_replaced_and_frozen_stages_get_no_gradient():
    first, body, head = nn.Linear(4, 4), build("flax-nnx"), nn.Linear(3, 5)
    module = br.as_torch(br.chain(br.frozen(br.chain(first, body.model)), head=nn.Linear(3, 1)))
    module.head = head
    module(X).sum().backward()
    assert_trees_close(module(X), head(body.model(first(X))))
    assert [name for name, p in module.named_parameters() if p.grad is not None] == [
        "head.weight",
        "head.bias",
    ]
    thawed = module.get_submodule("0.1").requires_grad_()
    module(X).sum().backward()
    expected = body.expected(br.to_numpy(first(X)), br.to_numpy(head.weight.sum(0).expand(6, 3)))[2]
    assert_trees_close({name: p.grad for name, p in thawed.named_parameters()}, expected)


@deprecated_tools
def test_torchs_compilers_take_an_all_torch_guest():
    net, x = nn.Sequential(nn.Linear(4, 3), nn.Tanh()).eval(), X * 2
    for model in (net, br.chain(*net)):
        module = br.as_torch(model)
        assert_trees_close(torch.jit.trace(module, X)(x), net(x))
        assert_trees_close(torch.export.export(module, (X,), strict=False).module()(x), net(x))
    assert_trees_close(torch.jit.script(br.as_torch(net))(x), net(x))
    assert_trees_close(torch.compile(br.as_torch(net), fullgraph=True, backend="eager")(x), net(x))


def test_a_host_inside_a_wrapped_module():
    guest, head = build("flax-nnx"), nn.BatchNorm1d(3)
    model = br.wrap(nn.Sequential(br.as_torch(guest.model), br.as_torch(head)))
    y, before = model(X), snapshot(model.parameters())
    halves = {name: x / 2 for name, x in before.items()}
    other = model.apply((X,), params=halves, training=False).y
    assert_trees_close((model(X), model.parameters()), (y, before))
    with model.use_params(halves):
        assert_trees_close(head.eval()(guest.model(X)), other)


# The layers of other frameworks


@deprecated_tools
def test_what_would_be_ignored_is_refused():
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.nn.utils import parametrizations, prune

    module = br.as_torch(build("flax-nnx").model)
    path, layer = next((path, m) for path, m in module.named_modules() if hasattr(m, "kernel"))
    y = module(X)
    for change in (
        lambda: layer.register_forward_hook(print),
        lambda: layer.register_full_backward_hook(print),
        lambda: layer(X),
        lambda: module.set_submodule(path, nn.Identity()),
        lambda: module.add_module("extra", nn.Identity()),
        lambda: setattr(layer, "kernel", nn.Parameter(layer.kernel.clone())),
        lambda: setattr(layer, "rate", 0.5),
        lambda: delattr(layer, "kernel"),
        lambda: setattr(layer.kernel, "data", torch.zeros(1)),
        lambda: prune.l1_unstructured(layer, "kernel", 0.5),
        lambda: nn.utils.spectral_norm(layer, "kernel"),
        lambda: parametrizations.spectral_norm(layer, "kernel"),
        lambda: module.to("meta"),
    ):
        with pytest.raises(br.UnsupportedOperationError):
            change()
        assert torch.equal(module(X), y)
    for record in (
        lambda module, x: make_fx(module)(*x),
        torch.jit.trace,
        lambda module, x: torch.export.export(module, x, strict=False),
        lambda module, _: torch.jit.script(module),
    ):
        with pytest.raises(br.UnsupportedOperationError, match=r"bridges\.export"):
            record(module, (X,))
    with pytest.raises(Exception, match=r"graph break|graph_break|disable"):
        torch.compile(module, fullgraph=True, backend="eager")(X)
    assert torch.equal(module(X), y)


def test_keras_layers_have_their_names_and_modes():
    layers = need("keras").layers
    inner = keras_net(layers.BatchNormalization(momentum=0.0, name="norm"), layers.Dropout(0.5, name="drop"))
    net = keras_net(inner, layers.Dense(3, name="head"))
    module, plain = br.as_torch(net), br.to_torch(net(X.numpy()), copy=True)
    assert module.head is module.get_submodule("1")
    assert list(module.state_dict()) == [
        *(f"0.0.{name}" for name in ("gamma", "beta", "moving_mean", "moving_variance")),
        *("1.kernel", "1.bias"),
    ]
    module.get_submodule("0").eval()
    assert_trees_close(module(X), plain)
    module.eval().drop.train()
    assert not torch.allclose(module(X), module(X))
    assert not inner.layers[0].moving_mean.numpy().any()
    module.train().drop.eval()
    mean = module.norm.moving_mean
    assert_trees_close(module(X), module(X))
    assert_trees_close([mean, inner.layers[0].moving_mean.numpy()], [X.mean(0)] * 2)
    other = copy.deepcopy(module.state_dict())
    torch.func.functional_call(module, other, X + 1)
    assert_trees_close([mean, other["0.0.moving_mean"]], [X.mean(0), X.mean(0) + 1])
    with pytest.raises(br.UnsupportedOperationError, match="update_bn"):
        torch.optim.swa_utils.update_bn([X], module)


@pytest.mark.parametrize("name", ["flax-nnx", "paddle"])
def test_single_layers_in_eval_mode(name):
    guest = build(name, noisy=True)
    module, state = br.as_torch(guest.model), snapshot(guest.model.state())
    for child in module.children():
        child.eval()
    assert_trees_close(module(X), guest.model(X))
    assert_trees_close(guest.model.state(), state)
    assert not torch.allclose(module.train()(X), module(X))
    guest.raw.eval()
    assert not br.as_torch(guest.raw).training


def test_a_guest_with_one_mode_refuses_more():
    module = br.as_torch(build("flax-linen", noisy=True).model).eval()
    with pytest.raises(br.UnsupportedOperationError, match="mode of its own"):
        next(module.children()).train()


def test_freezing_goes_both_ways_and_keras_constraints_hold():
    net = keras_net(need("keras").layers.Dense(1, kernel_constraint="non_neg"))
    net.trainable = False
    module = br.as_torch(net)
    kernel, bias = module.parameters()
    assert not kernel.requires_grad
    kernel.requires_grad = True
    assert [variable.name for variable in net.trainable_weights] == ["kernel"] or BACKEND == "torch"
    step(module, torch.optim.SGD(module.parameters(), 10), X.abs())
    assert_trees_close([kernel, *net.get_weights()], [np.zeros((4, 1)), np.zeros((4, 1)), np.zeros(1)])
    net.layers[0].bias.trainable = True
    module(X).sum().backward()
    assert_trees_close(bias.grad, np.full(1, 6.0))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_another_dtype(dtype):
    guest = build("flax-nnx")
    module = br.as_torch(br.chain(guest.model, nn.Identity())).to(dtype)
    before, (y, _, gradients) = (
        snapshot(guest.model.parameters()),
        guest.expected(X.numpy(), DY.numpy() * 0 + 1),
    )
    assert {module(X.to(dtype)).dtype, *(p.dtype for p in module.parameters())} == {dtype}
    assert_trees_close(module(X.to(dtype)).float(), y, atol=0.03)
    step(module, torch.optim.SGD(module.parameters(), 0.1), X.to(dtype))
    after = snapshot(guest.model.parameters())
    assert_trees_close(after, {name: x - 0.1 * gradients[name] for name, x in before.items()}, atol=0.03)
    assert_trees_close([p.float() for p in module.parameters()], list(after.values()))
    with guest.model.use_params(before):
        assert_trees_close(module(X.to(dtype)).float(), y, atol=0.03)
    assert_trees_close(copy.deepcopy(module)(X.to(dtype)).float(), module(X.to(dtype)).float())
    assert_trees_close(module.float()(X), guest.model(X))


def test_vmap_is_one_call_and_dual_tensors_work():
    calls, jnp = [], need("jax.numpy")
    function = lambda w, x: calls.append(1) or jnp.tanh(x @ w)  # noqa: E731
    module = br.as_torch(br.wrap(function, framework="jax", params=jnp.array(data(4, 3)), compile=True))
    [(name, w)] = module.named_parameters()

    def per_example(f):
        return torch.func.vmap(torch.func.grad(lambda w, x: f(w, x).sum()), (None, 0))(
            w.detach(), X.repeat(9, 1)
        )

    found = per_example(lambda w, x: torch.func.functional_call(module, {name: w}, x))
    assert_trees_close(found, per_example(lambda w, x: (x @ w).tanh()))
    assert len(calls) < 5
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(X, X.flip(0))
        assert_trees_close(
            *(tuple(torch.autograd.forward_ad.unpack_dual(y)) for y in (module(dual), (dual @ w).tanh()))
        )


def test_text_and_lookups_in_tensorflow():
    tf = need("tensorflow")

    class Words(tf.Module):
        def __call__(self, x):
            return tf.nn.embedding_lookup(self.rows, tf.strings.length(x))

    words = Words()
    words.rows = tf.Variable(tf.zeros((5, 2)))
    module = br.as_torch(words)
    [rows] = module.parameters()
    for count, text in enumerate((np.array(["one"]), tf.constant(["two"]), np.array(["six"])), 1):
        module(text).sum().backward()
        with torch.no_grad():
            rows -= rows.grad
        rows.grad = None
        assert_trees_close(words.rows[3], np.full(2, -count))
    words(tf.constant(["a"]))  # This moves the variable, but does not change it.
    with torch.no_grad():
        rows[1] = 7
    assert_trees_close(module(np.array(["a"])), np.full((1, 2), 7))


def test_a_list_of_strings_reaches_a_keras_model():
    keras = need("keras")
    if BACKEND != "tensorflow":
        pytest.skip("only TensorFlow has tensors of strings")
    layers = [keras.layers.StringLookup(vocabulary=["a", "b"]), keras.layers.Embedding(3, 2)]
    module = br.as_torch(keras.Sequential([keras.Input((), dtype="string"), *layers]))
    assert_trees_close(module(["b", "a"]), layers[1].get_weights()[0][[2, 1]])


# Writes


def write_through_data(module, values):
    for name, parameter in module.named_parameters():
        parameter.data.copy_(values[name])


def rebind_data(module, values):
    for name, parameter in module.named_parameters():
        parameter.data = values[name].clone()


def write_a_vector(module, values):
    vector = torch.cat([values[name].flatten() for name, _ in module.named_parameters()])
    nn.utils.vector_to_parameters(vector, module.parameters())


@foreign
def test_every_write_of_the_hosts_reaches_the_guest_at_once(name, device):
    guest = build(name, device=device).model
    module, second = br.as_torch(guest), br.as_torch(guest)
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    for write in (
        write_through_data,
        rebind_data,
        lambda module, values: module.load_state_dict(values),
        lambda module, values: module.load_state_dict(copy.deepcopy(values), assign=True),
        write_a_vector,
    ):
        values = {key: torch.rand_like(x) for key, x in module.state_dict().items()}
        write(module, values)
        assert_trees_close(guest.parameters(), values, rtol=0, atol=0)
        step(second, optimizer)
        assert_trees_close(
            guest.parameters(), {key: values[key] - 0.1 * p.grad for key, p in module.named_parameters()}
        )


@foreign
def test_every_write_of_the_guests_reaches_the_host(name, device):
    guest, other = build(name, device=device).model, build(name, seed=1).model
    module, file = br.as_torch(guest), io.BytesIO()
    y = module(X).detach()
    with guest.use_params(other.parameters()):
        assert_trees_close((module(X), module.state_dict()), (other(X), other.parameters()))
    assert_trees_close(module(X), y)
    guest.forward(X)[1](DY)
    br.Adam(guest).step()
    assert_trees_close(module.state_dict(), guest.parameters(), rtol=0, atol=0)
    first = next(module.parameters())
    br.save(other, file)
    br.load(guest, io.BytesIO(file.getvalue()))
    first.data.mul_(2)
    assert_trees_close(*(next(iter(m.parameters().values())) * k for m, k in ((guest, 1), (other, 2))))


def test_a_keras_layers_module_shows_new_weights_and_spares_a_target_network():
    online, target = (keras_net(need("keras").layers.Dense(3, name="head")) for _ in range(2))
    head = (module := br.as_torch(online)).head
    for value, read in enumerate(
        (lambda: head.bias, lambda: head.state_dict()["bias"], lambda: [*head.parameters()][1])
    ):
        online.layers[0].bias.assign(np.full(3, value + 1.0))
        assert_trees_close(read(), np.full(3, value + 1.0))
    target.layers[0].bias.assign(online.layers[0].bias)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.zero_()
    assert_trees_close([online.get_weights()[1], target.get_weights()[1]], [np.zeros(3), np.full(3, 3.0)])


def test_a_write_to_a_stale_parameter_raises_and_a_swap_keeps_the_old_values():
    guest = build("flax-nnx")
    module = br.as_torch(guest.model)
    weight, parameter = next(iter(guest.model.weights().values())), next(module.parameters())
    weight.bind(weight.read() * 0 + 2)
    with torch.no_grad():
        parameter += 1
    with pytest.raises(br.ConflictingWritesError, match="Make the write again"):
        module(X)
    old, parameter.data = parameter.data, torch.zeros_like(parameter)
    assert not weight.read().any()
    parameter.data = old
    assert_trees_close(weight.read(), np.full(weight.shape, 2))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_updates_by_hand_copy_only_what_someone_else_holds(dtype):
    """bfloat16 is lent in the way that GPU memory is."""
    tf = need("tensorflow")
    online = type("Scale", (tf.Module,), {"__call__": lambda self, x: x * self.a + self.b})()
    online.a, online.b, target = (tf.Variable(tf.ones(4, dtype)) for _ in range(3))
    module = br.as_torch(online)
    a, b = module.parameters()
    places = a.data_ptr(), b.data_ptr()
    target.assign(online.a)
    for _ in range(2):
        module(torch.ones(4, dtype=a.dtype)).sum().backward()
        with torch.no_grad():
            a += 1
            b += 1
    assert (a.data_ptr() != places[0], b.data_ptr()) == (True, places[1])
    assert [float(v[0]) for v in (online.a, online.b, target)] == [3, 3, 1]


@foreign
def test_a_pickle_keeps_modes_freezing_and_the_optimizers_parameters(name):
    module = br.as_torch(br.chain(nn.Linear(4, 4), build(name, noisy=True).model)).eval()
    [*module.parameters()][-1].requires_grad_(False)
    optimizer, y, file = torch.optim.SGD(module.parameters(), 0.1), module(X), io.BytesIO()
    torch.save((optimizer, module), file)
    for twins_optimizer, twin in (
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
        copy.deepcopy((optimizer, module)),
    ):
        assert_trees_close(twin(X), y)
        step(twin, twins_optimizer)
        same = [key for key, p in module.named_parameters() if torch.equal(p, twin.get_parameter(key))]
        assert same == [key for key, p in module.named_parameters() if not p.requires_grad]
        assert_trees_close(twin.guest(X), twin(X))
    alone = pickle.loads(pickle.dumps(br.as_torch(nn.Linear(4, 3)).eval()))
    assert_trees_close(alone(X), X @ alone.weight.T + alone.bias)
    assert not alone.training


def test_an_update_by_hand_spares_jaxs_other_arrays_on_the_same_buffer():
    jax, guest = need("jax"), build("flax-nnx").model
    module = br.as_torch(guest)
    parameters = list(module.parameters())
    module(X).sum().backward()
    aliases, before = jax.device_put(guest.parameters(), jax.devices("cpu")[0]), snapshot(guest.parameters())
    module(X).sum().backward()
    with torch.no_grad():
        for parameter in parameters:
            parameter += 1
    assert_trees_close(
        [dict(aliases), guest.parameters()], [before, {key: x + 1 for key, x in before.items()}]
    )


def test_gradients_that_tensorflow_could_share_are_each_their_own():
    tf = need("tensorflow")

    class Shifts(tf.Module):
        def __call__(self, x):
            return x + self.a + self.b + 0 * self.c

    shifts = Shifts()
    shifts.a, shifts.b, shifts.c = (tf.Variable(tf.zeros((6, 4))) for _ in range(3))
    module, dy = br.as_torch(shifts), X.clone()
    for _ in range(2):
        gradients = torch.autograd.grad(module(X), list(module.parameters()), dy)
        for gradient in gradients:
            gradient += 1
        assert_trees_close([*gradients, dy], [X + 1, X + 1, X * 0 + 1, X])


# Threads and speed


@pytest.mark.parametrize("name", GUESTS)
def test_threads_get_their_own_outputs_and_gradients(name, device):
    guest = build(name, device=device)
    module, batches = br.as_torch(guest.model), [X * scale / 4 for scale in range(1, 9)]

    def work(x):
        y = module(x := x.clone().requires_grad_())
        return y, torch.autograd.grad(y, x, DY)[0]

    if name == "torch-compile":
        work(X)  # While torch 2.6 compiles, it patches the modules of every thread.
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(work, batches))
    assert_trees_close(found, [guest.expected(x.numpy(), DY.numpy())[:2] for x in batches])


def test_each_thread_has_its_own_keras_penalty():
    module = br.as_torch(need("keras").layers.ActivityRegularization(l1=1.0))
    barrier = threading.Barrier(2, timeout=60)

    def work(scale):
        module(torch.full((1, 1), scale))
        barrier.wait()
        return module.penalty.item()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, (1.0, 2.0))) == [1, 2]


def jax_layers(depth):
    jnp = need("jax.numpy")

    def function(params, x):
        for matrix, bias in params:
            x = x @ matrix + bias
        return x

    return br.wrap(function, framework="jax", params=[(jnp.eye(4), jnp.zeros(4)) for _ in range(depth)])


def dense_layers(depth):
    if BACKEND != "tensorflow":
        pytest.skip("this counts the calls of the TensorFlow backend")
    return keras_net(*(need("keras").layers.Dense(4) for _ in range(depth)))


@pytest.mark.parametrize("make", [jax_layers, dense_layers])
def test_a_warm_pass_makes_few_python_calls_for_each_parameter(make):
    def count(module):
        counts = []
        for _ in range(6):  # The first passes are cold, and a garbage collection may fall into any.
            counts.append(events := [])
            module(X).sum().backward()
            sys.setprofile(lambda frame, event, _, events=events: events.append(event))
            module(X).sum().backward()
            sys.setprofile(None)
        return min(events.count("call") for events in counts)

    assert (count(br.as_torch(make(6))) - count(br.as_torch(make(1)))) / 10 < 5


def test_the_non_public_entry_points_are_still_there():
    from bridges.frameworks.nonpublic import find
    from bridges.frameworks.torch import autograd, internals, parameters

    assert parameters.HostedParameter in find("torch.optim.optimizer:_foreach_supported_types")
    assert internals.batch_norm_type() is not nn.Module
    assert autograd._record != autograd._Recorded.apply
    assert {internals.UNSAVED, internals.LOAD_HOOKS} <= vars(nn.Module()).keys()
    assert not internals.is_in_forward_mode()
    assert not internals.is_recording_a_graph()
    need("tensorflow")
    from bridges.frameworks.tensorflow.internals import FROM_CAPSULE, TO_CAPSULE

    assert find(TO_CAPSULE)
    assert find(FROM_CAPSULE)


def test_sync_batchnorm_refuses_a_keras_layer_by_name():
    keras = need("keras")
    module = br.as_torch(keras.Sequential([keras.Input((4,)), keras.layers.BatchNormalization()]))
    with pytest.raises(br.UnsupportedOperationError, match="Convert only the torch stages"):
        torch.nn.SyncBatchNorm.convert_sync_batchnorm(module)
