"""Tables, text, sparse and ragged arrays as a model's arguments and outputs."""

import numpy as np
import pytest

import bridges as br
from bridges.testing import assert_trees_close
from tests.guests import data
from tests.native import need, need_release

torch, tf, jax = need("torch"), need("tensorflow"), need("jax")
pd, scipy_sparse = need("pandas"), need("scipy.sparse")
FRAMEWORKS = ["torch", "tensorflow", "jax"]
WEIGHT = data(6, 2)


def linear(framework, multiply):
    """Return a model that gives `multiply(x, weight)`."""
    if framework == "jax":
        return br.wrap(
            lambda w, x: multiply(x, w["w"]), framework="jax", params={"w": jax.numpy.asarray(WEIGHT)}
        )

    class Linear(torch.nn.Module if framework == "torch" else tf.Module):
        def __init__(self):
            super().__init__()
            self.w = torch.nn.Parameter(torch.tensor(WEIGHT)) if framework == "torch" else tf.Variable(WEIGHT)

        def __call__(self, x):
            return multiply(x, self.w)

        forward = __call__

    return br.wrap(Linear())


def features(seed):
    return scipy_sparse.random(4, 6, 0.4, "csr", "float64", np.random.default_rng(seed))


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_float64_sparse_features_train_a_float32_model(framework):
    model = linear(
        framework, tf.sparse.sparse_dense_matmul if framework == "tensorflow" else lambda x, w: x @ w
    )
    for seed, dtype in enumerate(["float64", "float64", "float32"]):
        x, dy = features(seed).astype(dtype), data(4, 2, seed=seed)
        dense = x.toarray().astype("float32")
        y, backward = model.forward(x)
        x.data[:] = 0  # The caller refills its buffer.
        model.zero_grad()
        assert backward(dy) is None
        assert type(y) is np.ndarray
        assert_trees_close([y, *model.gradients().values()], [dense @ WEIGHT, dense.T @ dy])


def test_tf_idf_features_go_straight_into_a_torch_layer():
    x = (
        need("sklearn.feature_extraction.text")
        .TfidfVectorizer()
        .fit_transform(["the cat sat", "a dog, the end"])
    )
    layer = torch.nn.Linear(x.shape[1], 2)
    y, backward = br.wrap(layer).forward(x)
    backward(np.ones_like(y))
    dense = torch.tensor(x.toarray()).float()
    assert_trees_close((y, layer.weight.grad), (layer(dense), dense.sum(0).expand(2, -1)))


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_data_frame_and_text_beside_it(framework):
    model, x = linear(framework, lambda batch, w: batch["x"] @ w), data(3, 6)
    for names in (np.array(["a", "b", "c"]), tf.constant(["d", "e", "f"]), pd.Series(["g", "h", None])):
        y, backward = model.forward({"x": pd.DataFrame(x.astype("float64")), "names": names})
        dx = backward(np.ones_like(y))
        assert_trees_close((y, dx["x"]), (x @ WEIGHT, np.ones((3, 2)) @ WEIGHT.T), atol=1e-5)
        assert dx["names"] is None


def test_text_reaches_a_model_in_a_form_that_it_can_read():
    lengths = br.wrap(lambda x, text: x * torch.tensor([len(each) for each in text]), framework="torch")
    assert lengths(np.ones(2), tf.constant(["ä", "abc"])).tolist() == [1, 3]
    assert br.wrap(tf.strings.length, framework="tensorflow")(pd.Series(["a", "abc"])).tolist() == [1, 3]
    assert br.wrap(lambda x: tf.as_string(x), framework="tensorflow")(torch.tensor([1, 2])) == ["1", "2"]
    with pytest.raises(br.UnsupportedArrayError, match="strings"):
        br.wrap(torch.nn.Linear(2, 2))(tf.constant(["a", "b"]))


def test_a_sparse_output_comes_back_in_the_callers_framework():
    x = np.eye(3, dtype="float32")
    assert_trees_close(br.wrap(lambda x: x.to_sparse(), framework="torch")(x).toarray(), x)
    chained = br.chain(
        br.wrap(tf.sparse.from_dense, framework="tensorflow"), linear("torch", lambda x, w: x @ w[:3])
    )
    assert_trees_close(chained(x), WEIGHT[:3])


@pytest.mark.parametrize("framework", ["torch", "tensorflow"])
def test_a_gradient_is_never_lost_in_a_sparse_output(framework):
    to_sparse = torch.Tensor.to_sparse if framework == "torch" else tf.sparse.from_dense
    first = linear(framework, lambda x, w: to_sparse(x @ w))
    with pytest.raises(br.UnsupportedOperationError, match="sparse"):
        br.chain(first, torch.nn.Linear(2, 2)).forward(data(3, 6))
    y, backward = first.forward(data(3, 6))
    with pytest.raises(br.BridgesError):
        backward(y)


def ragged_of(framework, rows):
    lengths = np.array([2, 0, 1])
    return br.convert(br.Ragged(rows, lengths), framework).to_native()


def rows_of(x):
    return x.data if isinstance(x, br.Ragged) else x.values() if isinstance(x, torch.Tensor) else x.values


@pytest.mark.parametrize("source", ["torch", "tensorflow"])
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_gradients_pass_through_ragged_arguments_and_outputs(source, framework):
    def multiply(x, w):
        if framework != source:
            return x.with_data(x.data @ w)
        return x @ w if source == "torch" else x.with_values(x.values @ w)

    if source == framework == "torch":
        need_release("torch", "2.7", "the gradient of a jagged tensor's product")
    model, x, dy = linear(framework, multiply), data(3, 6), data(3, 2)
    given = ragged_of(source, x)
    y, backward = model.forward(given)
    dx = backward(ragged_of(source, dy))
    assert type(y) is type(dx) is type(given)
    assert_trees_close(
        [rows_of(y), rows_of(dx), *model.gradients().values()], [x @ WEIGHT, dy @ WEIGHT.T, x.T @ dy]
    )


def test_two_nested_arguments_can_still_be_combined():
    x = ragged_of("torch", data(3, 6))
    assert_trees_close(br.wrap(torch.add, framework="torch")(x, 2 * x).values(), 3 * x.values())


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_ragged_tensors_in_with_padded():
    layer, x = torch.nn.Linear(6, 2), data(3, 6)
    strided = torch.nested.nested_tensor([torch.tensor(x[:2]), torch.tensor(x[2:])])
    for given in (ragged_of("tensorflow", x), ragged_of("torch", x), strided):
        assert_trees_close(rows_of(br.with_padded(layer)(given)), layer(torch.tensor(x)))


@pytest.mark.parametrize("framework", ["torch", "tensorflow"])
def test_a_sparse_matrix_can_be_passed_from_stage_to_stage(framework):
    x, adjacency = data(6, 6), scipy_sparse.eye(6, format="csr") * 2
    first = linear(framework, lambda pair, w: (pair[0] @ w, pair[1]))
    y, backward = br.chain(first, br.wrap(lambda pair: pair[1] @ pair[0], framework="torch")).forward(
        (x, adjacency)
    )
    assert_trees_close(
        (y, backward(np.ones_like(y))[0]), (2 * x @ WEIGHT, np.full((6, 2), 2) @ WEIGHT.T), atol=1e-5
    )
