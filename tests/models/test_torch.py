import numpy as np
import pytest

import bridges as br
from bridges.testing import assert_trees_close
from tests.guests import data, torch_module
from tests.native import need, run_python

torch = need("torch")
nn = torch.nn
X, DY = data(6, 4), data(6, 3)


def native_gradients(module, y, dy):
    named = dict(module.named_parameters())
    gradients = torch.autograd.grad(y, list(named.values()), br.to_torch(dy))
    return {name: gradient.to_dense() for name, gradient in zip(named, gradients)}


def test_modes_are_as_they_were_and_a_frozen_part_stays_in_eval():
    module = torch_module(noisy=True).train()
    module[2].eval()
    seen = []
    module[3].register_forward_hook(lambda *_: seen.append([module[2].training, module[3].training]))
    model = br.wrap(module)
    for root in (True, False):
        flags = [part.training for part in module.modules()]
        model(X), model.forward(X)
        with pytest.raises(RuntimeError):
            model(DY)
        assert [part.training for part in module.modules()] == flags
        assert seen == [[False, False], [not root, True]]
        seen.clear()
        module.eval()


def test_an_overridden_train_is_honoured():
    class KeepsStatistics(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            self[2].eval()
            return self

    module = KeepsStatistics(*torch_module(noisy=True)).eval()
    br.wrap(module).forward(X)
    assert module[2].num_batches_tracked == 0
    assert not any(part.training for part in module.modules())


def test_tied_weights_and_sparse_gradients():
    module = nn.Sequential(nn.Embedding(7, 4, sparse=True), nn.Embedding(7, 4), nn.Linear(4, 7, bias=False))
    module[2].weight = module[1].weight
    ids = np.array([1, 1, 5])
    for net in (module[:1], module[1:]):
        model = br.wrap(net)
        y, backward = model.forward(ids)
        assert backward(y) is None
        assert_trees_close(model.gradients(), native_gradients(net, net(torch.tensor(ids)), y))
        assert len(model.parameters()) == 1
    assert module[0].weight.grad.is_sparse
    before = module[0].weight.detach().clone()
    br.Adam(module[:1], lr=0.1).step()
    assert (module[0].weight != before).any(1).nonzero().flatten().tolist() == [1, 5]


def test_an_rnn_with_state():
    lstm, x, state = nn.LSTM(4, 3), data(5, 2, 4), (data(1, 2, 3), data(1, 2, 3, seed=1))
    (y, (h, c)), backward = br.wrap(lstm).forward(x, state)
    dx, dstate = backward((y, (None, c)))
    leaves = [torch.tensor(array, requires_grad=True) for array in (x, *state)]
    steps, (_, cell) = lstm(leaves[0], leaves[1:])
    assert_trees_close([dx, *dstate], torch.autograd.grad(((steps**2).sum() + (cell**2).sum()) / 2, leaves))


def test_an_output_that_the_module_keeps_is_the_callers_own():
    class Remembers(nn.Linear):
        def forward(self, x):
            self.last = super().forward(x)
            return self.last, self.weight

    module = Remembers(4, 3)
    for leaf in br.wrap(module)(X):
        leaf[...] = 0
    assert module.last.all()
    assert module.weight.all()


def test_changes_to_the_module_are_seen():
    module = torch_module(noisy=False)
    model = br.wrap(module)
    optimizer = br.SGD(model, lr=0.1)
    model.forward(X)[1](DY)
    optimizer.step()
    module[2] = nn.Linear(5, 3, bias=False)
    module.double()
    y, backward = model.forward(X.astype("float64"))
    backward(DY)
    assert y.dtype == "float64"
    assert_trees_close(model.gradients(), native_gradients(module, module(torch.tensor(X).double()), DY))
    assert optimizer.step()


def test_a_fused_step_of_the_users_own_before_backward_raises():
    module = torch_module(noisy=False)
    model = br.wrap(module)
    model.forward(X)[1](DY)
    backward = model.forward(X)[1]
    torch.optim.Adam(module.parameters(), fused=True).step()
    with pytest.raises(br.BackwardError):
        backward(DY)


@pytest.mark.parametrize("scope", [torch.no_grad, torch.inference_mode])
def test_the_callers_grad_mode_does_not_matter(scope):
    module = torch_module(noisy=False)
    model = br.wrap(module)
    with scope():
        model.forward(torch.tensor(X))[1](torch.tensor(DY))
    assert_trees_close(model.gradients(), native_gradients(module, module(torch.tensor(X)), DY))


def test_a_method_a_sparse_input_and_an_opaque_object():
    class Graph(nn.Linear):
        def spread(self, x, adjacency, cache):
            cache.calls += 1
            return adjacency @ self(x), cache

    module, cache = Graph(4, 3), type("Cache", (), {"calls": 0})()
    model = br.wrap(module.spread)
    (y, returned), backward = model.forward(X, torch.eye(6).to_sparse(), cache)
    assert backward((DY, None))[1:] == (None, None)
    assert returned is cache
    assert_trees_close(model.gradients(), native_gradients(module, module(torch.tensor(X)), DY))


def test_adam_with_channels_last_weights_follows_torch():
    ours = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
    twin = nn.Conv2d(3, 4, 3)
    twin.load_state_dict(ours.state_dict())
    model, x = br.wrap(ours), data(2, 3, 5, 5)
    optimizers = br.Adam(model, lr=0.1), torch.optim.Adam(twin.parameters(), lr=0.1)
    for _ in range(3):
        y, backward = model.forward(x)
        backward(y)
        twin.zero_grad()
        (twin(torch.tensor(x)) ** 2 / 2).sum().backward()
        for optimizer in optimizers:
            optimizer.step()
    assert_trees_close(model.parameters(), dict(twin.named_parameters()), atol=1e-4)


class Checkpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.body, self.head = nn.Embedding(7, 4), nn.Linear(4, 4), nn.Linear(4, 3)

    def forward(self, ids):
        return self.head(torch.utils.checkpoint.checkpoint(self.body, self.table(ids), use_reentrant=True))


@pytest.mark.parametrize("training", [None, False])
def test_a_reentrant_checkpoint_loses_no_gradient(training, device):
    need("torch.utils.checkpoint")
    module, ids = Checkpointed(), np.arange(6)
    module(torch.tensor(ids)).backward(torch.tensor(DY))
    expected = {name: p.grad for name, p in module.named_parameters()}
    module.zero_grad()
    model = br.wrap(module, training=training).to(device)
    assert_trees_close(model.apply((ids,)).vjp(DY)[1], expected)
    assert not model.gradients()
    model.forward(ids)[1](DY, inputs=False)
    assert_trees_close(model.gradients(), expected)


def test_gradient_hooks_run_once_and_see_a_real_backward(device):
    module, seen = nn.Linear(4, 3), []
    expected = native_gradients(module, module(torch.tensor(X)), DY)
    module.weight.register_hook(lambda gradient: -gradient)
    module.bias.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
    model = br.wrap(module).to(device)
    model.forward(X)[1](DY, inputs=False)
    assert_trees_close((module.weight.grad, seen), (-expected["weight"], [expected["bias"]]))
    assert_trees_close(model.apply((X,)).vjp(DY)[1]["weight"], -expected["weight"])


def test_a_gradient_that_is_a_view_of_dy_is_not_the_callers_memory(device):
    class Shift(nn.Module):
        def __init__(self):
            super().__init__()
            self.shift = nn.Parameter(torch.zeros(18))

        def forward(self):
            return self.shift.view(6, 3)

    for dy in (DY.copy(), torch.tensor(DY, device=device)):
        model = br.wrap(Shift()).to(device)
        model.forward()[1](dy)
        dy[...] = 0
        assert_trees_close(model.gradients()["shift"], DY.ravel())


def test_a_module_that_a_function_closes_over_gets_no_gradient():
    need("torch.utils.checkpoint")
    module = Checkpointed().body
    for call in (module, lambda x: torch.utils.checkpoint.checkpoint(module, x, use_reentrant=False)):
        dx = br.wrap(lambda x: call(x), framework="torch").forward(X)[1](X)  # noqa: B023
        assert_trees_close(dx, torch.tensor(X) @ module.weight)
        assert module.weight.grad is None


def test_a_model_that_differentiates_inside(device):
    class ForceField(nn.Sequential):
        def forward(self, x):
            energy = super().forward(x.requires_grad_()).sum()
            return torch.autograd.grad(energy, x, create_graph=True)[0]

    module = ForceField(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1, bias=False))
    force = module(torch.tensor(X))
    expected, model = native_gradients(module, force, X), br.wrap(module).to(device)
    assert_trees_close(model(X), force)
    assert_trees_close(model.apply((X,), inputs=False).vjp(X, inputs=False)[1], expected)
    model.forward(X)[1](X)
    assert_trees_close(model.gradients(), expected)


def test_a_target_that_torch_cannot_differentiate_by_is_named():
    signs = np.sign(DY)
    with pytest.raises(br.UnsupportedOperationError, match="no_grad='target'"):
        br.wrap(nn.SoftMarginLoss()).forward(DY, signs)
    x = torch.tensor(DY, requires_grad=True)
    expected = torch.autograd.grad(nn.SoftMarginLoss()(x, torch.tensor(signs)), x)[0]
    assert_trees_close(br.wrap(nn.SoftMarginLoss(), no_grad="target").forward(DY, signs)[1]()[0], expected)


@pytest.mark.parametrize("where", ["layer", "parent", "everywhere"])
def test_a_hook_that_works_in_place_does_not_edit_the_callers_input(where):
    module, x = nn.Sequential(nn.Linear(4, 3)), X.copy()
    model = br.wrap(module)
    model(x)
    register = {
        "layer": module[0].register_forward_pre_hook,
        "parent": module.register_forward_pre_hook,
        "everywhere": nn.modules.module.register_module_forward_pre_hook,
    }[where]
    with register(lambda _, args: args[0].zero_()):
        assert_trees_close(model(x), module[0].bias.expand(6, 3))
    assert_trees_close(x, X)


def test_a_recurrent_layer_in_eval_mode_has_a_gradient(device, monkeypatch):
    """cuDNN refuses that, so on a GPU the layer runs in training mode with no dropout."""
    monkeypatch.setattr("bridges.frameworks.torch.shim.CUDNN_DEVICES", ("cuda", "cpu"))
    lstm, x = nn.LSTM(4, 3, 2, dropout=0.5).eval(), torch.tensor(X, requires_grad=True)
    y = lstm(x)[0]
    expected = y, torch.autograd.grad(y, x, torch.tensor(DY))[0]
    for model in (br.wrap(lstm, training=False), br.frozen(lstm)):
        (found, _), backward = model.to(device).forward(X)
        assert_trees_close((found, backward((DY, None))), expected)
    assert (lstm.training, lstm.dropout) == (False, 0.5)


def test_a_wrapped_ddp_module_averages_over_its_processes(tmp_path):
    code = f"""
        import os, torch, torch.distributed as dist, bridges as br
        child = os.fork()
        rank = int(child == 0)
        dist.init_process_group("gloo", init_method={(tmp_path / "store").as_uri()!r}, rank=rank, world_size=2)
        net = torch.nn.Linear(2, 1)
        model = br.wrap(torch.nn.parallel.DistributedDataParallel(net))
        for inputs in (True, False):
            model.zero_grad()
            y, backward = model.forward(torch.full((1, 2), rank + 1.0))
            backward(torch.ones_like(y), inputs=inputs)
            assert net.weight.grad.tolist() == [[1.5, 1.5]], net.weight.grad
        dist.barrier()
        os._exit(os.waitpid(child, 0)[1] and 1 if child else 0)
    """
    run_python(code, env={"GLOO_SOCKET_IFNAME": "lo"})


def test_a_layer_that_forward_creates_gets_its_gradient():
    class Late(nn.Module):
        def forward(self, x):
            if not hasattr(self, "dense"):
                self.dense = nn.Linear(x.shape[1], 3)
            return self.dense(x)

    module = Late()
    model = br.wrap(module)
    model.forward(X)[1](DY, inputs=False)
    assert_trees_close(model.gradients(), native_gradients(module, module(torch.tensor(X)), DY))
