import numpy as np
import pytest

import bridges as br
from bridges.testing import assert_trees_close
from tests.guests import BACKEND, build, data, snapshot
from tests.native import need
from tests.twins import Twins

need(BACKEND)
keras = need("keras")
X, TARGET = data(10, 4), data(10, 4, seed=1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["torch", "jax", "keras"])
@pytest.mark.parametrize("jit_compile", ["auto", True])
def test_fit_evaluate_and_predict_follow_an_all_keras_twin(kind, jit_compile):
    if jit_compile is True and BACKEND == "torch":
        pytest.skip("torch.compile needs a C++ compiler; test_as_torch covers it")
    stage, native = Twins().dense(kind, 4, 4)[0], Twins().dense("keras", 4, 4)[0].model
    results = []
    for layer in (br.as_keras(stage), native):
        x = keras.Input((4,))
        head = keras.layers.Dense(4, kernel_initializer=keras.initializers.Orthogonal(seed=1))
        model = keras.Model(x, head(layer(x)))
        model.compile(keras.optimizers.Adam(0.05), "mse", jit_compile=jit_compile)
        history = model.fit(X, TARGET, batch_size=4, epochs=2, shuffle=False, verbose=0).history
        results.append((history, model.evaluate(X, TARGET, verbose=0), model.predict(X, verbose=0)))
    assert_trees_close(*results)
    assert_trees_close(stage(X), native(X))


def test_statistics_save_weights_and_an_unbuilt_guest(tmp_path):
    def make(seed):
        guest = build("torch-lazy", noisy=True, call=False)
        model = keras.Sequential([keras.Input((4,)), br.as_keras(guest.model)])
        model.compile("sgd", "mse")
        return guest.model, model

    (guest, model), (other_guest, other) = make(0), make(1)
    model.fit(X, TARGET[:, :3], batch_size=5, verbose=0)
    assert guest.state()["2.num_batches_tracked"] == 2
    model.save_weights(tmp_path / "a.weights.h5")
    other.load_weights(tmp_path / "a.weights.h5")
    assert_trees_close((other.predict(X, verbose=0), other_guest(X), other(X)), (guest(X),) * 3)


def test_a_penalty_arrives_through_add_loss():
    dense = keras.layers.Dense(3, kernel_regularizer="l2")
    layer = br.as_keras(dense)
    layer(X)
    assert_trees_close(layer.losses, [0.01 * (snapshot(dense.kernel) ** 2).sum()])


def test_changes_to_the_guest_are_followed_or_refused():
    guest = build("torch")
    layer = br.as_keras(guest.model)
    model = keras.Sequential([keras.Input((4,)), layer])
    model.predict(X, verbose=0)
    guest.raw[0].weight.detach().mul_(2)
    if BACKEND == "tensorflow":
        with pytest.raises(Exception, match=r"layer.refresh\(\)"):
            model.predict(X, verbose=0)
        layer.refresh()
    assert_trees_close(model.predict(X, verbose=0), guest.model(X))
    guest.raw[0].weight.detach().mul_(2)
    assert_trees_close(layer(X), guest.model(X))


def test_nested_inputs_and_outputs_with_open_axes():
    stage = br.wrap(
        lambda b: {"sum": (b["x"] * b["ids"][..., None]).sum(1), "steps": b["x"] * 2}, framework="torch"
    )
    inputs = {"x": keras.Input((None, 4), name="x"), "ids": keras.Input((None,), dtype="int32", name="ids")}
    outputs = br.as_keras(stage)(inputs)
    assert (outputs["sum"].shape, outputs["steps"].shape) == ((None, 4), (None, None, 4))
    batch = {"x": data(3, 2, 4), "ids": np.ones((3, 2), "int32")}
    assert_trees_close(keras.Model(inputs, outputs).predict(batch, verbose=0), stage(batch))


@pytest.mark.skipif(BACKEND != "tensorflow", reason="only TensorFlow assigns inside a graph")
@pytest.mark.parametrize(("optimizers", "callbacks"), [(1, 1), (2, 3)])
def test_updates_in_a_graph_reach_the_guest_in_few_callbacks(optimizers, callbacks):
    tf, guest = need("tensorflow"), build("torch")
    layer, before = br.as_keras(guest.model), snapshot(guest.model.parameters())
    shares = [(keras.optimizers.SGD(1.0), layer.trainable_weights[i::optimizers]) for i in range(optimizers)]

    @tf.function
    def step():
        for optimizer, variables in shares:
            optimizer.apply([tf.ones(variable.shape) for variable in variables], variables)

    step()
    assert_trees_close(guest.model.parameters(), {name: value - 1 for name, value in before.items()})
    operations = step.get_concrete_function().graph.get_operations()
    assert sum(operation.type == "EagerPyFunc" for operation in operations) == callbacks
