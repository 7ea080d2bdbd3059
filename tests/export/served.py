"""Runs exported files, and makes the small stages that the tests export."""

import numpy as np

import bridges as br
from bridges.testing import assert_trees_close
from tests.native import need


def session_of(path):
    need("onnx").checker.check_model(path, full_check=True)
    return need("onnxruntime").InferenceSession(path)


def serve(path, **inputs):
    """Return the file's outputs by name."""
    session = session_of(path)
    return dict(zip([output.name for output in session.get_outputs()], session.run(None, inputs)))


def assert_serves(path, inputs, **expected):
    served, expected = serve(path, **inputs), br.to_numpy(expected)
    assert {name: y.dtype for name, y in served.items()} == {name: y.dtype for name, y in expected.items()}
    assert_trees_close(served, {name: np.asarray(expected[name]) for name in served}, rtol=1e-4, atol=1e-5)


def shapes_of(path):
    session = session_of(path)
    return {each.name: each.shape for each in session.get_inputs() + session.get_outputs()}


def in_tensorflow(function, **options):
    """TensorFlow's exporter is the quickest, so the tests of what all frameworks share use it."""
    return br.wrap(function, framework="tensorflow", **options)
