import pytest

from tests.native import need


@pytest.fixture
def path(tmp_path):
    need("onnxruntime")
    return tmp_path / "model.onnx"
