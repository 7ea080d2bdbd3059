"""Stages in several frameworks, each with a twin in plain torch that starts from the same weights."""

import bridges as br
from bridges.testing import assert_trees_close
from tests import native
from tests.guests import BACKEND, data
from tests.native import need

torch = need("torch")


class Twins:
    def __init__(self, device="cpu"):
        self.device, self.stages, self.is_frozen = device, [], False

    def dense(self, kind, n_in, n_out, device=None):
        """tanh(x @ w + b) as a wrapped stage, and as a torch function."""
        w, b = (0.5 * data(*shape, seed=len(self.stages)) for shape in ((n_in, n_out), (n_out,)))
        stage = br.wrap(**getattr(self, f"_{kind}")(w, b)).to(device or self.device)
        twin = [torch.tensor(array, requires_grad=True) for array in (w, b)]
        self.stages.append((stage, kind, twin))

        def function(x):
            w, b = (p.detach() if self.is_frozen else p for p in twin)
            return torch.tanh(x @ w + b)

        return stage, function

    def frozen(self, function, x):
        before, self.is_frozen = self.is_frozen, True
        y = function(x)
        self.is_frozen = before
        return y

    def _torch(self, w, b):
        linear = torch.nn.Linear(*w.shape)
        linear.load_state_dict({"weight": torch.tensor(w.T), "bias": torch.tensor(b)})
        return {"model": torch.nn.Sequential(linear, torch.nn.Tanh())}

    def _keras(self, w, b):
        need(BACKEND)
        layer = need("keras").layers.Dense(len(b), "tanh")
        layer.build((None, len(w)))
        layer.set_weights([w, b])
        return {"model": layer}

    def _jax(self, w, b):
        def dense(params, x):
            return need("jax.numpy").tanh(x @ params[0] + params[1])

        return {"model": dense, "framework": "jax", "params": [w, b]}

    def _paddle(self, w, b):
        nn = need("paddle").nn
        linear = nn.Linear(*w.shape)
        linear.set_state_dict({"weight": w, "bias": b})
        return {"model": nn.Sequential(linear, nn.Tanh())}

    def _thinc(self, w, b):
        api = need("thinc.api")

        def tanh(model, x, is_train):
            y = model.ops.xp.tanh(x)
            return y, lambda dy: dy * (1 - y**2)

        linear = api.Linear(*w.T.shape)
        linear.set_param("W", w.T.copy())
        linear.set_param("b", b.copy())
        return {"model": api.chain(linear, api.Model("tanh", tanh))}

    def _compare(self, ours, theirs, **tolerances):
        for stage, kind, twin in self.stages:
            found = [native.read(array) for array in ours(stage).values()]
            found = [array.T if kind in ("torch", "thinc") else array for array in found]
            assert_trees_close(
                found, [array for array in map(theirs, twin) if array is not None], name=kind, **tolerances
            )

    def assert_same_gradients(self, pipeline, twin, x):
        y, backward = pipeline.forward(
            native.make("numpy" if self.device == "cpu" else "cupy", x, self.device)
        )
        dy = data(*y.shape, seed=9)
        dx = backward(dy)
        x = torch.tensor(x, requires_grad=True)
        expected = twin(x)
        expected.backward(torch.tensor(dy))
        assert_trees_close((y, dx), (expected, x.grad))
        self._compare(lambda stage: stage.gradients(), lambda p: p.grad)
        pipeline.zero_grad()
        for p in self.parameters():
            p.grad = None

    def parameters(self):
        return [p for _, _, twin in self.stages for p in twin]

    def assert_same_training(self, pipeline, twin, name, *, lr, scale=1.0, max_grad_norm=None, **options):
        schedule = lr if callable(lr) else lambda step: lr
        ours = getattr(br, name)(pipeline, lr=lr, max_grad_norm=max_grad_norm, **options)
        theirs = getattr(torch.optim, name)(self.parameters(), lr=1.0, **options)
        for step in range(10):
            x, target = data(5, 4, seed=step), data(5, 4, seed=50 + step)
            y, backward = pipeline.forward(x)
            backward((y - target) * scale, inputs=False)
            ours.step()
            (((twin(torch.tensor(x)) - torch.tensor(target)) ** 2).sum() * scale / 2).backward()
            if max_grad_norm is not None:
                torch.nn.utils.clip_grad_norm_(self.parameters(), max_grad_norm)
            theirs.param_groups[0]["lr"] = schedule(step)
            theirs.step()
            theirs.zero_grad()
        self.assert_same_weights()

    def assert_same_weights(self):
        self._compare(lambda stage: stage.parameters(), lambda p: p, atol=5e-5)
