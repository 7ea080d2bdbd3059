"""A call shows neither in the user's model nor in another call, on any thread."""

import contextlib
import functools
import io
import random
import signal
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import bridges as br
from bridges.testing import assert_trees_close
from tests.guests import GUESTS, NOISY, build, data, snapshot
from tests.native import need, need_use_counts

torch = need("torch")
nn = torch.nn
X, DY = data(6, 4), data(6, 3)


def together(*jobs, times=12):
    """Run each job on a thread of its own, with many switches between them, and return all results."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(len(jobs)) as pool:
            return list(pool.map(lambda job: [job() for _ in range(times)], jobs))
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.parametrize("name", GUESTS)
def test_threads_in_other_modes_and_on_other_parameters_get_their_own_results(name, device):
    model = build(name, noisy=name in NOISY, device=device).model
    own, state = snapshot(model.parameters()), snapshot(model.state())
    is_repeatable = name not in ("tf-module", "tf-legacy")  # They use TensorFlow's global generator.

    def on_other_parameters(scale, training):
        params = {key: scale * value for key, value in own.items()}
        y, after, _, vjp = model.apply((X,), params=params, state=state, key=3, training=training)
        return snapshot((y, after, vjp(DY, retain=False)))

    def saved():
        file = io.BytesIO()
        br.save(model, file)
        return np.frombuffer(file.getvalue(), "uint8")

    jobs = [
        lambda: model(X),
        functools.partial(on_other_parameters, 0.5, False),
        functools.partial(on_other_parameters, 2.0, is_repeatable),
        lambda: snapshot((model.parameters(), model.state())),
        saved,
    ]
    expected = [job() for job in jobs]
    for results, wanted in zip(together(*jobs, times=5), expected):
        assert_trees_close(results, [wanted] * len(results))
    assert not model.gradients()


class Listing(nn.Module):
    """Lists its parts at its first call, and keeps the list in the way that `kind` names."""

    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        self.kind, self.kept, self.linear, self.norm = kind, [], nn.Linear(4, 3), nn.BatchNorm1d(3)

    def forward(self, x):
        weight, norm = self.parts()
        return norm(x @ weight.T)

    def parts(self):
        if not self.kept and self.kind == "filled":
            self.kept += self.linear.weight, self.norm
        elif not self.kept:
            self.kept = [self.linear.weight, self.norm]
        return self.kept


class CachedListing(Listing):
    @functools.cache  # noqa: B019
    def parts(self):
        return self.linear.weight, self.norm


LISTED = {}


class GlobalListing(Listing):
    def parts(self):
        return LISTED[self.kind].linear.weight, LISTED[self.kind].norm


@pytest.mark.parametrize("begins_pure", [False, True])
@pytest.mark.parametrize(
    ("cls", "kind"),
    [(Listing, "filled"), (Listing, "assigned"), (CachedListing, ""), (GlobalListing, "global")],
)
def test_a_model_may_keep_references_to_its_own_parts(cls, kind, begins_pure):
    net, twin = LISTED.setdefault(kind, cls(kind)) if kind == "global" else cls(kind), Listing("")
    net.load_state_dict(twin.state_dict())
    model, x = br.wrap(net), torch.tensor(X)
    if not begins_pure:
        assert_trees_close(model(x), twin.eval()(x).detach())
    for scale in (2, 3):
        params = {"linear.weight": scale * twin.linear.weight.detach()}
        y = model.apply((x,), params=params, training=False)[0]
        assert_trees_close(y, twin.eval()(scale * x).detach())
    assert_trees_close(net(x).detach(), twin.train()(x).detach())


def test_a_wrapped_part_waits_for_a_parent_that_runs_in_place():
    net = nn.Sequential(nn.Linear(4, 3))
    part, seen = br.wrap(net[0]), []
    expected, other = part(X), threading.Thread(target=lambda: seen.append(part(X)))
    net.register_forward_pre_hook(lambda *_, net=net: other.start() or other.join(0.1))
    br.wrap(net).apply((X,), params={"0.weight": np.zeros((3, 4), "float32")}, training=False)
    other.join()
    assert_trees_close(seen, [expected])


def test_a_keras_model_with_a_hosted_layer_takes_other_parameters_and_can_be_copied():
    keras, net = need("keras"), nn.Linear(4, 3)
    model = br.wrap(keras.Sequential([keras.Input((4,)), br.as_keras(net)]))
    y, twin = model(X), model.copy()
    doubled = {name: 2 * value for name, value in snapshot(model.parameters()).items()}
    assert_trees_close(model.apply((X,), params=doubled, training=False)[0], 2 * y)
    net.weight.data += 1
    assert_trees_close(twin(X), y)


class Paused(nn.Linear):
    """Stops inside each call until `gate` lets it go on."""

    def __init__(self, gate):
        super().__init__(4, 4)
        self.gate = gate

    def forward(self, x):
        self.gate.wait(10), self.gate.wait(10)
        return super().forward(x)


def test_the_users_module_is_untouched_in_the_middle_of_a_call():
    gate = threading.Barrier(2)
    net = nn.Sequential(Paused(gate), nn.BatchNorm1d(4), nn.Dropout())
    model, before, generator = br.wrap(net), snapshot(net.state_dict()), torch.get_rng_state()
    zeros = {name: 0 * value for name, value in snapshot(model.parameters()).items()}
    for call in (lambda: model(X), lambda: model.apply((X,), params=zeros, state={}, key=0)):
        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(call)
            gate.wait(10)
            seen = snapshot(net.state_dict()), [part.training for part in net.modules()]
            gate.wait(10)
            running.result()
        assert_trees_close(seen, (before, [True] * 4), rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generator)


@pytest.mark.parametrize("is_replicable", [True, False])
def test_threads_that_infer_run_side_by_side(is_replicable):
    net = nn.Sequential(Paused(threading.Barrier(4)), nn.Dropout())
    if not is_replicable:
        net.register_forward_hook(lambda module, args, y: y * (not net.training))
    model = br.wrap(net)
    expected = X @ br.to_numpy(net[0].weight).T + br.to_numpy(net[0].bias)
    assert_trees_close(together(*[lambda: model(X)] * 4, times=2), [[expected] * 2] * 4)
    assert net.training


class Remembering(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.calls, self.table = 0, None
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.seen = self.seen + len(x)
        if self.table is None:
            self.table = torch.arange(3.0)
            self.register_buffer("late", torch.ones(1))
        return super().forward(x) + self.table


@pytest.mark.parametrize("first", range(3))
def test_what_a_module_writes_to_itself_is_kept(first):
    net = Remembering()
    model = br.wrap(nn.Sequential(net))
    params = snapshot(model.parameters())
    calls = [lambda: model(X), lambda: model.forward(X), lambda: model.apply((X,), params=params)]
    for call in calls[first:] + calls[:first]:
        call()
    assert (net.calls, net.seen, net.table.tolist(), net.late) == (3, 18, [0, 1, 2], 1)


def aliased(kind):
    """A module whose code reaches its layer by another way than its tables."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = nn.Sequential(nn.Linear(4, 3), nn.Dropout())
            self.way = {
                "list": [self.block],
                "method": [self.block.forward],
                "closure": [lambda x: self.block(x)],
                "partial": [functools.partial(nn.Sequential.forward, self.block)],
            }[kind]

        def forward(self, x):
            return self.way[0](x)

    return Net()


def reparametrized(tool):
    from torch.nn.utils import parametrizations, prune

    tools = {
        "weight_norm": nn.utils.weight_norm,
        "parametrize": parametrizations.weight_norm,
        "prune": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    }
    with warnings.catch_warnings(action="ignore"):
        return tools[tool](nn.Linear(4, 3))


class Recurrent(nn.GRU):
    def forward(self, x):
        return super().forward(x)[0]


@pytest.mark.parametrize(
    "make",
    [functools.partial(aliased, kind) for kind in ("list", "method", "closure", "partial")]
    + [functools.partial(reparametrized, tool) for tool in ("weight_norm", "parametrize", "prune")]
    + [functools.partial(Recurrent, 4, 3)],
    ids=lambda make: str(make.args[0]),
)
def test_every_way_to_a_layer_leads_to_the_calls_own_mode_and_parameters(make, device):
    net, twin = make(), make().eval()
    model, x = br.wrap(net).to(device), torch.tensor(X)
    twin.load_state_dict(net.state_dict())
    own, weight = twin(x), getattr(net, "weight", torch.ones(1)).detach().clone()
    assert_trees_close(model(X), own)
    other = make().eval()
    params, state = dict(other.named_parameters()), dict(other.named_buffers())
    y, _, _, vjp = model.apply((X,), params=params, state=state, training=False)
    other(x).backward(torch.tensor(DY))
    assert_trees_close((y, vjp(DY)[1]), (other(x), {name: p.grad for name, p in other.named_parameters()}))
    assert_trees_close((getattr(net, "weight", weight), model(X)), (weight, own))
    assert all(part.training for part in net.modules())
    assert not model.gradients()


def test_an_own_train_that_changes_weights_runs_on_the_model_and_is_undone():
    class Merging(nn.Linear):
        def train(self, mode=True):
            if mode != self.training:
                self.weight.data += -1 if mode else 1
            return super().train(mode)

        def forward(self, x):
            return nn.functional.linear(x, self.weight + self.training, self.bias)

    net = Merging(4, 3)
    model, before, expected = br.wrap(net), snapshot(net.weight), net(torch.tensor(X))
    assert_trees_close(together(lambda: model(X), lambda: model.forward(X)[0]), [[expected] * 12] * 2)
    assert_trees_close(net.weight, before)


@pytest.mark.parametrize("through_data", [False, True])
def test_a_module_that_writes_its_parameters_leaves_the_callers_alone(through_data, device):
    class Clipped(nn.Linear):
        def forward(self, x):
            (self.weight.data if through_data else self.weight.detach()).clamp_(-1, 1)
            return super().forward(x)

    model = br.wrap(Clipped(4, 3, bias=False)).to(device)
    for size in (0.5, 5.0, 5.0):
        weight = np.full((3, 4), size, "float32")
        y = model.apply((X,), params={"weight": weight}).y
        assert_trees_close((y, weight), (min(size, 1) * X @ np.ones((4, 3)), np.full((3, 4), size)))


@pytest.mark.parametrize("training", [True, False])
def test_a_key_decides_the_draws_of_torch_numpy_and_python_and_leaves_their_generators(training, device):
    draw = functools.partial(torch.rand, (), device=device)
    model = br.wrap(lambda x: x * draw() * np.random.rand() * random.random(), framework="torch").to(device)
    model.apply((X,), state={}, key=9, training=training)
    br.seed(0)
    first, again, other = (model.apply((X,), state={}, key=key, training=training).y for key in (1, 1, 2))
    after = draw(), np.random.rand()
    br.seed(0)
    assert_trees_close((first, after), (again, (draw(), np.random.rand())), rtol=0, atol=0)
    assert not np.allclose(first, other)


@pytest.mark.parametrize("name", ["torch", "torch-script", "keras-sequential", "flax-nnx"])
def test_ctrl_c_at_any_moment_leaves_the_model_whole(name, ctrl_c, device):
    guest = build(name, device=device)
    model, own = guest.model, snapshot(guest.model.parameters())
    zeros, handler = {key: 0 * value for key, value in own.items()}, signal.getsignal(signal.SIGINT)

    def interrupted_at(moment):
        calls = iter(range(moment, -1, -1))

        def count(frame, event, argument):
            if "bridges" in frame.f_globals.get("__name__", "") and next(calls, None) == 0:
                signal.raise_signal(signal.SIGINT)

        with contextlib.suppress(KeyboardInterrupt):
            sys.setprofile(count)
            with model.use_params(zeros):
                pass
            model.apply((X,), params=zeros, training=False)
            sys.setprofile(None)
            return False
        sys.setprofile(None)
        return True

    model.apply((X,), params=zeros, training=False)
    for moment in range(0, 10_000, 7):
        if not interrupted_at(moment):
            break
        assert_trees_close(model.parameters(), own, rtol=0, atol=0)
        assert signal.getsignal(signal.SIGINT) is handler
    assert moment > 100
    assert_trees_close(
        together(lambda: model.locked(lambda: model(X)), times=1)[0], [guest.expected(X, DY)[0]]
    )


def python_calls(work):
    """Count the calls of bridges' own Python functions in warm work."""
    work(), work()
    calls = []
    sys.setprofile(
        lambda frame, event, _: event == "call" and calls.append(frame.f_globals.get("__name__", ""))
    )
    try:
        work()
    finally:
        sys.setprofile(None)
    return sum(name.startswith("bridges.") for name in calls)


def test_a_warm_call_does_little_in_python():
    def step(depth):
        model = br.wrap(nn.Sequential(*(nn.Linear(4, 4) for _ in range(depth))))
        return python_calls(lambda: model.forward(X)[1](X))

    assert step(20) == step(2)
    need_use_counts()
    model = br.wrap(nn.Linear(4, 3))
    assert python_calls(lambda: model.forward(X)[1](DY)) < 60


@pytest.mark.parametrize("name", ["torch", "keras-sequential", "flax-nnx", "paddle", "thinc"])
def test_the_gradients_of_passes_on_several_threads_all_count(name, device):
    guest = build(name, device=device)
    expected = guest.expected(X, DY)[2]
    together(*[lambda: guest.model.forward(X)[1](DY)] * 4, times=10)
    assert_trees_close(
        guest.model.gradients(), {key: 40 * value for key, value in expected.items()}, atol=1e-3
    )


def test_a_forward_that_switches_a_part_decides_no_later_call():
    class Uncertain(nn.Sequential):
        def forward(self, x, samples=False):
            if samples:
                self[0].train()
            return super().forward(x)

    model = br.wrap(Uncertain(nn.Dropout()))
    assert (model(X, samples=True) == 0).any()
    assert_trees_close(model(X), X)
