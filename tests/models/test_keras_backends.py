import pytest

from tests import native


@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_other_backends(backend):
    """A process has one backend, so the tests that involve Keras run again in another."""
    native.need("keras")
    selection = (
        "keras and not other_backends and not flat and not cuda and not functional and not two_processes"
    )
    native.run_python(
        f"import pytest; raise SystemExit(pytest.main([{str(native.ROOT / 'tests')!r}, '-q', '-k', {selection!r}]))",
        env={"KERAS_BACKEND": backend},
    )
