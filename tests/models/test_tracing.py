"""Compiling changes only the speed: each case is compared with the same code run eagerly."""

import argparse
import collections
import cProfile
import dataclasses
import functools
import io
import itertools
import operator
import os
import random
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import bridges as br
from bridges.models.tracing.origins import Origin, origin_of
from tests.native import need

X = np.ones((1, 1), "float32")
SCALE = 1.0
CALLS = 0


def wrap(engine, factor, **options):
    """Wrap a model that multiplies its input by what `factor()` gives."""
    if engine == "jax":
        need("jax")
        return br.wrap(lambda x: x * factor(), framework="jax", **options)
    need("tensorflow")
    return br.wrap(lambda x: x * factor(), framework="tensorflow", **options)


every_engine = pytest.mark.parametrize("engine", ["jax", "tensorflow"])


def an_attribute(holder):
    holder.scale = 1.0
    return lambda: holder.scale, lambda: setattr(holder, "scale", 5.0)


def an_item(container, key):
    return lambda: float(container[key]), lambda: container.__setitem__(key, 5.0)


def a_global():
    globals()["SCALE"] = 1.0
    return lambda: SCALE, lambda: globals().update(SCALE=5.0)


def a_closure():
    scale = 1.0

    def change():
        nonlocal scale
        scale = 5.0

    return lambda: scale, change


def a_default():
    def read(scale=1.0):
        return scale

    return read, lambda: setattr(read, "__defaults__", (5.0,))


def an_inherited_attribute_behind_a_property():
    class Base:
        scale = 1.0

    class Config(Base):
        value = property(lambda self: self.scale)

    config = Config()
    return lambda: config.value, lambda: setattr(Base, "scale", 5.0)


def a_replaced_method():
    class Config:
        def scale(self):
            return 1.0

    config = Config()
    return lambda: config.scale(), lambda: setattr(Config, "scale", lambda self: 5.0)


def a_name_that_is_computed():
    module, kind = types.ModuleType("settings"), "a"
    module.scale_a = 1.0
    return lambda: getattr(module, f"scale_{kind}"), lambda: setattr(module, "scale_a", 5.0)


def a_name_that_appears_later():
    module = types.ModuleType("settings")
    return lambda: getattr(module, "scale", 1.0), lambda: setattr(module, "scale", 5.0)


def a_namespace_read_as_a_dict():
    config = argparse.Namespace(scale=1.0)
    return lambda: sum(vars(config).values()), lambda: setattr(config, "scale", 5.0)


def an_import_inside_the_function():
    def read():
        from tests.models import test_tracing

        return test_tracing.SCALE

    return read, a_global()[1]


def a_renamed_key():
    table = {"a": 5.0}
    return lambda: table.get("b", 1.0), lambda: table.update(b=table.pop("a"))


def an_item_that_moves_to_the_next_list():
    lists = [[1.0, 5.0], [1.0]]
    return lambda: lists[1][0], lambda: lists[1].insert(0, lists[0].pop())


def a_cached_object():
    config = functools.cache(lambda: argparse.Namespace(scale=1.0))
    config()
    return lambda: config().scale, lambda: setattr(config(), "scale", 5.0)


def an_nnx_variable():
    nnx = need("flax.nnx")
    variable = nnx.Variable(np.float32(1))
    return lambda: float(variable[...]), lambda: variable.copy_from(nnx.Variable(np.float32(5)))


def a_torch_tensor():
    tensor = need("torch").ones(())
    return tensor.item, lambda: tensor.data.fill_(5)


def the_environment():
    os.environ.pop("BRIDGES_TEST_SCALE", None)
    return lambda: float(os.environ.get("BRIDGES_TEST_SCALE", "1")), lambda: os.environ.update(
        BRIDGES_TEST_SCALE="5"
    )


def a_file():
    file = io.StringIO("1")
    return lambda: float(file.getvalue()), lambda: file.write("5")


def more_data_than_is_worth_comparing():
    return an_item(np.ones(2**22), -1)


Slotted = dataclasses.make_dataclass("Slotted", ["scale"], slots=True)
Slotted.__module__ = __name__
WATCHED = {
    "a_namespace": lambda: an_attribute(argparse.Namespace()),
    "a_simple_namespace": lambda: an_attribute(types.SimpleNamespace()),
    "a_slot": lambda: an_attribute(Slotted(1.0)),
    "a_module": lambda: an_attribute(types.ModuleType("settings")),
    "a_function_attribute": lambda: an_attribute(lambda: None),
    "a_long_list": lambda: an_item([1.0] * 5000, 4321),
    "a_long_array": lambda: an_item(np.ones(5000), 4321),
    "a_deque": lambda: an_item(collections.deque([1.0]), 0),
    **{
        case.__name__: case
        for case in (
            *(a_global, a_closure, a_default, an_inherited_attribute_behind_a_property, a_replaced_method),
            *(a_name_that_is_computed, a_name_that_appears_later, an_import_inside_the_function),
            *(
                a_namespace_read_as_a_dict,
                a_renamed_key,
                an_item_that_moves_to_the_next_list,
                a_cached_object,
            ),
        )
    },
}


@pytest.mark.parametrize("case", WATCHED)
@every_engine
def test_a_change_is_followed_by_a_new_trace(engine, case):
    read, change = WATCHED[case]()
    model = wrap(engine, read)
    assert [model(X).item() for _ in range(2)] == [1, 1]
    change()
    assert [model(X).item() for _ in range(2)] == [5, 5]
    assert (model.eager_reason, model.traces.count) == (None, 2)


@pytest.mark.parametrize(
    "case", [an_nnx_variable, a_torch_tensor, the_environment, a_file, more_data_than_is_worth_comparing]
)
@every_engine
def test_a_change_in_anything_else_is_followed_too(engine, case, monkeypatch):
    monkeypatch.setenv("BRIDGES_TEST_SCALE", "1")
    read, change = case()
    model = wrap(engine, read)
    assert [model(X).item() for _ in range(2)] == [1, 1]
    change()
    assert model(X).item() == 5
    assert model.eager_reason or case is an_nnx_variable


def counting_in_a_global():
    globals()["CALLS"] = 0

    def count():
        global CALLS
        CALLS += 1
        return CALLS

    return count


def counting_in_an_attribute():
    class Counter:
        calls = 0

        def __call__(self):
            self.calls += 1
            return self.calls

    return Counter()


def counting_in_a_list():
    calls = []
    return lambda: calls.append(None) or len(calls)


def counting_in_an_array():
    calls = np.zeros(1)
    return lambda: np.add(calls, 1, out=calls).item()


def an_iterator():
    return functools.partial(next, itertools.count())


def pythons_generator():
    random.seed(0)
    return lambda: random.random() + random.gauss()


def numpys_generator():
    np.random.seed(0)
    return lambda: np.random.rand()


def a_generator_of_its_own():
    generator = np.random.default_rng(0)
    return lambda: generator.random()


def torchs_generator():
    torch = need("torch")
    torch.manual_seed(0)
    return lambda: torch.rand(()).item()


@pytest.mark.parametrize(
    "case",
    [
        *(
            counting_in_a_global,
            counting_in_an_attribute,
            counting_in_a_list,
            counting_in_an_array,
            an_iterator,
        ),
        *(pythons_generator, numpys_generator, a_generator_of_its_own, torchs_generator),
    ],
)
@every_engine
def test_each_call_writes_and_draws_exactly_once(engine, case, device):
    factor = case()
    expected = [factor() for _ in range(25)]
    model = wrap(engine, case()).to(device)
    np.testing.assert_allclose([model(X).item() for _ in range(25)], expected, rtol=1e-6)
    assert model.eager_reason.startswith("it ")


@every_engine
def test_clocks_printing_and_unseeded_generators_run_eagerly(engine, capsys):
    for factor, reason in (
        (lambda: time.time() * 0, "time.time"),
        (lambda: print("called") or 1, "print"),
        (lambda: np.random.default_rng().random(), "random"),
    ):
        model = wrap(engine, factor)
        model(X), model(X)
        assert reason in model.eager_reason
    assert capsys.readouterr().out == "called\n" * 2


@every_engine
def test_what_a_call_does_not_use_keeps_it_compiled(engine, device):
    config = argparse.Namespace(verbose=False, log=io.StringIO(), scale=2.0)
    model = wrap(engine, lambda: print(time.time()) if config.verbose else config.scale).to(device)
    for scale in ("2", "3", "2", "3"):
        config.scale = float(scale)
        assert model(X).item() == config.scale
    assert (model.eager_reason, model.traces.count) == (None, 2)


def test_a_model_that_fills_a_cache_once_is_compiled_in_the_end():
    cache = {}
    model = wrap("jax", lambda: cache.setdefault("scale", 2.0))
    assert {model(X).item() for _ in range(25)} == {2}
    assert model.eager_reason is None


@every_engine
def test_compile_true_runs_the_python_code_once(engine):
    model = wrap(engine, counting_in_a_list(), compile=True)
    assert [model(X).item() for _ in range(3)] == [1, 1, 1]


def test_a_custom_gradient_is_watched(device):
    jax = need("jax")
    read, change = a_closure()
    reverse = jax.custom_vjp(lambda x: x)
    reverse.defvjp(lambda x: (x, None), lambda _, dy: (-read() * dy,))
    model = br.wrap(lambda x: reverse(x), framework="jax").to(device)
    assert model.forward(X)[1](X).item() == -1
    change()
    assert model.forward(X)[1](X).item() == -5
    assert model.eager_reason is None


def test_a_profiler_keeps_its_hook():
    model = wrap("jax", lambda: 2.0)
    with cProfile.Profile():
        hook = sys.getprofile()
        model(X)
        assert sys.getprofile() is hook
    assert model.eager_reason is None


def test_keras_subclass_with_plain_attributes_stays_compiled_and_follows_its_book_keeping_names():
    keras = need("keras")
    if keras.backend.backend() == "torch":
        pytest.skip("Keras is not traced on torch")

    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.rnn, self.scale, self.history = keras.layers.SimpleRNN(1), 1.0, [1.0]

        def call(self, x):
            return self.rnn(x[..., None]) * self.scale * self.history[-1]

    net = Net()
    model = br.wrap(net)
    first = model(X)
    np.testing.assert_allclose(model(X), first)
    net.scale = 2.0
    net.history.append(3.0)
    np.testing.assert_allclose(model(X), 6 * first, rtol=1e-6)
    assert (model.eager_reason, model.traces.count) == (None, 2)


def test_a_change_that_another_thread_makes_during_a_trace_is_kept():
    jax = need("jax")
    config, is_tracing, is_changed = argparse.Namespace(scale=1.0), threading.Event(), threading.Event()

    def function(x):
        y = x * config.scale
        jax.tree.map(
            operator.call, [is_tracing.set, is_changed.wait]
        )  # The framework may wait, unlike the user.
        return y

    model = br.wrap(function, framework="jax")
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(model, X)
        is_tracing.wait()
        config.scale = 5.0
        is_changed.set()
        first.result()
    assert (config.scale, model(X).item()) == (5, 5)


def test_threads_count_each_call_once():
    model = wrap("jax", counting_in_a_list())
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(model, [X] * 100))
    assert model(X).item() == 101


def test_a_closure_that_only_the_framework_holds_is_watched():
    jax, scale = need("jax"), 1.0
    Scaled = type("Scaled", (), {})
    jax.tree_util.register_pytree_node(Scaled, lambda _: ([scale], None), lambda _, leaves: leaves)
    model = wrap("jax", lambda: jax.tree.leaves(Scaled())[0])
    assert model(X).item() == 1
    scale = 5.0
    assert (model(X).item(), model.eager_reason) == (5, None)


@pytest.mark.parametrize("is_installed", [True, False])
def test_a_part_of_the_engine_is_known_outside_site_packages(is_installed, tmp_path, monkeypatch):
    """`pip install --target` puts a package anywhere, and a user's own module may have the same name."""
    if is_installed:
        (tmp_path / "einops-1.0.dist-info").mkdir()
        (tmp_path / "einops-1.0.dist-info" / "METADATA").write_text("Name: einops\nVersion: 1.0\n")
    module = types.SimpleNamespace(__file__=str(tmp_path / "einops" / "__init__.py"))
    monkeypatch.setitem(sys.modules, "einops", module)
    assert origin_of.__wrapped__("einops", "jax") is (Origin.ENGINE if is_installed else Origin.USER)
