"""Graph functions with the least overhead for each call."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from bridges.arrays.framework import Array


def concrete(function: Any, specs: Sequence[Any]) -> Any:
    return tf.function(function, autograph=False).get_concrete_function(*specs)


def call_concrete(function: Any, arguments: Sequence[Array], captures: Sequence[Array]) -> Sequence[Array]:
    """Several times as fast as `function(*arguments)`, which matches the arguments to the signature anew."""
    return function.inference_fn.call_flat(*arguments, *captures)  # type: ignore[no-any-return]
