"""Several, keyword, nested and non-array inputs and outputs, through a plain function of each framework."""

import itertools

import numpy as np
import pytest

import bridges as br
from bridges.testing import assert_trees_close
from tests import native
from tests.guests import data
from tests.native import need, need_use_counts

A, B = data(2, 3), data(2, 3, seed=1)
IDS = np.array([1, 0], "int32")
FRAMEWORKS = ["torch", "tensorflow", "jax", "paddle"]
each = pytest.mark.parametrize("framework", FRAMEWORKS)


def wrap(function, framework, **options):
    need(framework)
    return br.wrap(function, framework=framework, **options)


@each
def test_dx_mirrors_the_inputs(framework, device):
    def function(batch, unused, *, scale, mode):
        assert mode == "fast"
        return {"out": batch["x"][0] * scale, "ids": batch["ids"], "note": mode, "pair": (scale * 2, None)}

    model = wrap(function, framework)
    first, second = ("numpy", "torch") if device == "cpu" else ("cupy", "torch")
    x, scale = native.make(first, A, device), native.make(second, B, device)
    y, backward = model.forward({"x": [x], "ids": IDS, "n": 3}, A.astype("float16"), scale=scale, mode="fast")
    assert list(y) == ["out", "ids", "note", "pair"]
    assert_trees_close(y, {"out": A * B, "ids": IDS, "note": "fast", "pair": (B * 2, None)})
    dx = backward({"out": np.ones((2, 3)), "pair": (A, None)})
    assert isinstance(dx, br.ArgsKwargs)
    assert_trees_close(dx.args, ({"x": [B], "ids": None, "n": None}, np.zeros((2, 3))))
    assert_trees_close(dx.kwargs, {"scale": 3 * A, "mode": None})
    leaves = y["pair"][0], dx.args[0]["x"][0], dx.args[1], dx.kwargs["scale"]
    assert [native.framework_of(leaf) for leaf in leaves] == [first, first, "numpy", second]
    assert dx.args[1].dtype == "float16"


@each
def test_one_array_given_twice_has_two_gradients(framework):
    x = native.make(framework, A)
    y, backward = wrap(lambda a, b: (a * 2 + b * 3, a, a), framework).forward(x, x)
    assert_trees_close(backward([B, B, B]), (4 * B, 3 * B))


@each
def test_an_output_with_no_gradient_is_left_out_even_if_it_is_infinite(framework):
    model = wrap(lambda x: {"safe": x * 2, "infinite": 1 / (x * 0)}, framework)
    for dy in ({"safe": B}, {"safe": B, "infinite": None}):
        assert_trees_close(model.forward(A)[1](dy), 2 * B)
    assert_trees_close(model.forward(A)[1](None), 0 * B)


@each
@pytest.mark.parametrize("no_grad", ["weight", 1, ["weight"]])
def test_no_grad(framework, no_grad):
    model = wrap(lambda x, weight: x * weight, framework, no_grad=no_grad)
    assert_trees_close(model.forward(A, B)[1](A), (A * B, None))
    assert_trees_close(model.forward(A, weight=B)[1](A), br.ArgsKwargs((A * B,), {"weight": None}))


def test_no_grad_names_keys_too_and_a_typo_is_an_error():
    model = wrap(lambda batch: batch["x"] * batch["mask"], "torch", no_grad="mask")
    assert_trees_close(model.forward({"x": A, "mask": B})[1](A), {"x": A * B, "mask": None})
    with pytest.raises(br.ArgumentError, match=r"no_grad names \['wieght'\]"):
        wrap(lambda x, weight: x, "torch", no_grad="wieght").forward(A, B)


def test_a_loss_with_class_weights():
    torch = need("torch")
    loss = wrap(torch.nn.functional.cross_entropy, "torch", no_grad="weight")
    labels, weights, logits = (
        np.array([2, 0]),
        np.array([1, 2, 3], "float32"),
        torch.tensor(A, requires_grad=True),
    )
    value, backward = loss.forward(A, labels, weight=weights)
    expected = torch.nn.functional.cross_entropy(logits, torch.tensor(labels), weight=torch.tensor(weights))
    assert_trees_close((value, backward().args[0]), (expected, torch.autograd.grad(expected, logits)[0]))


@pytest.mark.parametrize("framework", ["torch", "tensorflow", "paddle"])
def test_a_function_keeps_float64(framework):
    assert wrap(lambda x: x * 2, framework)(A.astype("float64")).dtype == "float64"


@pytest.mark.parametrize("framework", ["torch", "tensorflow", "jax"])
def test_complex_gradients_follow_torch_everywhere(framework):
    z = (A + 1j * B).astype("complex64")
    y, backward = wrap(lambda z: z * z, framework).forward(z)
    assert_trees_close(backward(z + 1), (z + 1) * np.conj(2 * z))


@each
@pytest.mark.parametrize("caller", ["numpy", "torch", "paddle"])
def test_in_place_edits_reach_neither_the_model_nor_a_gradient(framework, caller):
    constant = native.make(framework, B)
    model = wrap(lambda x: (x, constant, x + 1), framework)
    x, dy = native.make(caller, A), native.make(caller, B)
    for y in (model(x), model.forward(x)[0]):
        for leaf in y:
            leaf[...] = 9
    dx = model.forward(x)[1]((dy, None, None))
    dy[...] = 9
    assert_trees_close((x, model(x)[1], dx), (A, B, B))


@each
def test_a_buffer_may_be_refilled_as_soon_as_the_call_returns(framework):
    model, buffer, anchor = (
        wrap(lambda _, x: x @ x @ x, framework),
        br.empty((300, 300)),
        native.make("jax", A),
    )
    for _ in range(3):
        buffer[:] = 1
        y = model(anchor, buffer)
        buffer[:] = 0
        assert (np.asarray(y) == 90_000).all()


@each
def test_a_stage_that_works_in_place_cannot_harm_the_one_before(framework):
    torch, tanh = need("torch"), need(framework + (".numpy" if framework == "jax" else "")).tanh
    y, backward = br.chain(wrap(lambda x: tanh(x), framework), torch.nn.LeakyReLU(0.5, inplace=True)).forward(
        A
    )
    assert_trees_close(backward(B), B * np.where(A > 0, 1, 0.5) * (1 - np.tanh(A) ** 2))


def test_only_the_copies_that_safety_needs_are_made():
    need_use_counts()
    torch = need("torch")
    module = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Tanh(), torch.nn.Linear(3, 3))

    def copies(action):
        with br.record_transfers() as log:
            action()
        return [entry.reason for entry in log.copies]

    assert copies(lambda: br.wrap(module)(A)) == []
    assert copies(lambda: br.wrap(module).forward(A)[1](B)) == [
        "the stage keeps it, and the caller may refill it"
    ]
    assert len(copies(lambda: br.wrap(module[:2]).forward(A))) == 2  # tanh keeps its output
    assert copies(lambda: br.wrap(module[:2], copy=False).forward(A)[1](B)) == []


def test_inputs_that_cannot_cross_are_named():
    model = wrap(lambda batch: batch, "torch")
    with pytest.raises(br.UnsupportedArrayError, match=r"args\[0\]\['when'\]: .*datetime"):
        model({"x": A, "when": np.array([1], "datetime64[s]")})
    with pytest.raises(br.UnsupportedArrayError, match="masked"):
        model(np.ma.array(A))


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("resnet", {}, "a str is not a model"),
        (A, {}, "ndarray is not a model"),
        (dict, {}, "is a class"),
        (lambda x: x, {}, 'framework="torch"'),
        (lambda x: x, {"framework": "numpy"}, "bridges.custom"),
        (lambda x: x, {"framework": "torch", "params": {}}, "no option params"),
        (lambda x: x, {"framework": "torch", "mixed_precision": "int8"}, "bfloat16"),
    ],
)
def test_what_cannot_be_wrapped(model, options, message):
    with pytest.raises(br.BridgesError, match=message):
        br.wrap(model, **options)


def test_dy_of_the_wrong_structure():
    backward = wrap(lambda x: {"a": x, "b": (x, x)}, "torch").forward(A)[1]
    for dy, message in (
        (A, "is a ndarray, but its array is a dict"),
        ({"c": A}, "has the key 'c'"),
        ({"b": (A,)}, r"dy\['b'\] has 1 items"),
        ({"b": (A, A.T)}, r"dy\['b'\]\[1\] has shape"),
    ):
        with pytest.raises(br.ArgumentError, match=message):
            backward(dy)


def differencing(kind):
    """Return a streaming model, which gives the difference between its input and the one before."""
    tf, nnx = need("tensorflow"), need("flax.nnx")

    class InAVariable(tf.Module):
        def __init__(self):
            self.last = tf.Variable(tf.zeros((4, 16)), trainable=False)

        def __call__(self, x):
            return (x - self.last, self.last.assign(x))[0]

    class InAnAttribute(tf.Module):
        last = 0.0

        def __call__(self, x):
            difference, self.last = x - self.last, x
            return difference

    class InNnx(nnx.Module):
        def __init__(self):
            self.last = nnx.BatchStat(need("jax.numpy").zeros((4, 16)))

        def __call__(self, x):
            difference, self.last[...] = x - self.last[...], x
            return difference

    return {"variable": InAVariable, "attribute": InAnAttribute, "nnx": InNnx}[kind]()


@pytest.mark.parametrize("compile", [None, False])
@pytest.mark.parametrize("kind", ["variable", "attribute", "nnx"])
def test_a_model_that_keeps_its_input_in_inference_does_not_see_it_refilled(kind, compile):
    model, buffer = br.wrap(differencing(kind), compile=compile), br.empty((4, 16))
    layer, differences = br.as_thinc(model), []
    for call, value in zip([model, model, layer.predict, layer.predict], (1, 3, 6, 10)):
        buffer[...] = value
        differences.append(call(buffer)[0, 0])
    assert differences == [1, 2, 3, 4]


@pytest.mark.parametrize("kind", ["variable", "attribute", "nnx"])
def test_building_a_keras_stage_in_torch_does_not_advance_the_stages_before_it(kind):
    torch, head = need("torch"), need("keras").layers.Dense(1, use_bias=False, kernel_initializer="ones")
    module = br.as_torch(br.chain(differencing(kind), head)).eval()
    assert [module(torch.full((4, 16), value))[0, 0].item() for value in (1.0, 3.0)] == [16, 32]


@pytest.mark.parametrize("framework", ["torch", "tensorflow", "jax"])
def test_a_stage_in_torch_is_built_on_the_real_outputs_of_the_one_before(framework):
    torch, tf = need("torch"), need("tensorflow")

    class Scaled(tf.Module):
        scale = None

        def __call__(self, x):
            if self.scale is None:
                self.scale = tf.Variable(1 / tf.reduce_max(x))
            return x * self.scale

    module = br.as_torch(br.chain(br.wrap(lambda x: x + 1, framework=framework), Scaled()))
    assert module(torch.tensor([1.0, 3.0])).tolist() == [0.5, 1]


def test_a_module_that_replaces_its_parameter_at_each_call_runs_once():
    torch = need("torch")

    class Clamped(torch.nn.Linear):
        def forward(self, x):
            self.bias = torch.nn.Parameter(self.bias.detach() + 1)
            return super().forward(x)

    module, x = Clamped(1, 1), np.zeros(1, "float32")
    start, model = module.bias.item(), br.wrap(module)
    assert_trees_close([model.forward(x)[0], model.apply((x,)).y], [x + start + 1, x + start + 2])


def counting(kind):
    """Return a model that creates its weight in its first call, and multiplies by it and by the number of calls."""
    torch, tf = need("torch"), need("tensorflow")

    class Lazy(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.UninitializedParameter() if kind == "lazy" else None
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            if self.weight is None:
                self.weight = torch.nn.Parameter(torch.ones(()))
            elif torch.nn.parameter.is_lazy(self.weight):
                self.weight.materialize(())
                torch.nn.init.ones_(self.weight)
            return x * self.weight * self.calls.add_(1).item()

    class Late(tf.Module):
        calls = 0

        def __call__(self, x):
            self.calls += 1
            if self.calls == 1:
                self.weight = tf.Variable(2.0)
            return x * self.weight * self.calls

    return Late() if kind == "tensorflow" else Lazy()


def first_pass_alone(model, x):
    """Return the output and the gradients of the input and the weight, in the model's own framework."""
    torch, tf = need("torch"), need("tensorflow")
    if isinstance(model, torch.nn.Module):
        y = model(x := torch.tensor(x, requires_grad=True))
        return y, *torch.autograd.grad(y.sum(), (x, model.weight))
    with tf.GradientTape() as tape:
        tape.watch(x := tf.constant(x))
        y = model(x)
    return y, *tape.gradient(y, (x, model.weight))


def by_inference(model, x):
    return (model(x),)


def by_forward(model, x):
    y, backward = model.forward(x)
    dx, gradients = backward(np.ones_like(y)), model.gradients()
    assert gradients.keys() <= {"weight"}
    return y, dx, *gradients.values()


def after_moving(model, x):
    return by_forward(model.to("cpu"), x)


def while_frozen(model, x):
    found = by_forward(br.frozen(model), x)
    assert not model.gradients()
    return found


def by_apply(model, x):
    y, _, _, vjp = model.apply((x,))
    dx, gradients = vjp(np.ones_like(y))
    return y, dx, gradients["weight"]


def in_torch(model, x):
    torch, module = need("torch"), br.as_torch(model)
    y = module(x := torch.tensor(x, requires_grad=True))
    return y, *torch.autograd.grad(y.sum(), (x, *module.parameters()))


@pytest.mark.parametrize(
    ("kind", "call"),
    [
        *itertools.product(
            ["lazy", "by hand", "tensorflow"],
            [by_inference, by_forward, after_moving, while_frozen, by_apply],
        ),
        ("lazy", in_torch),
        ("by hand", in_torch),
    ],
)
def test_the_call_that_creates_the_weights_counts_once(kind, call):
    model, x = br.wrap(counting(kind)), np.array([1, 2, 3], "float32")
    found, expected = call(model, x), first_pass_alone(counting(kind), x)
    assert_trees_close(found, expected[: {by_inference: 1, while_frozen: 2}.get(call)])
    assert_trees_close(model(x), 2 * expected[0])


def test_a_module_that_creates_its_weights_counts_once_on_integer_inputs():
    model, alone, x = br.wrap(counting("by hand")), counting("by hand"), np.array([1, 2, 3])
    y, backward = model.forward(x)
    backward(np.ones_like(y))
    (expected := alone(br.to_torch(x))).sum().backward()
    assert_trees_close((y, model.gradients()), (expected, {"weight": alone.weight.grad}))
