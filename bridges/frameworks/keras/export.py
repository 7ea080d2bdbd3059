"""Keras exports through its backend. This mends what the backend's exporter cannot trace."""

import keras


def make_traceable(layer: keras.Layer) -> None:
    """Change a layer for the length of a trace, without changing its results. The caller restores it."""
    if isinstance(layer, keras.layers.RNN) and keras.backend.backend() == "torch":
        layer.unroll = True  # Keras's own loop iterates over the batch there, which fixes its size.
    if keras.backend.backend() == "torch":
        layer.input_spec = None  # Keras 3.8 checks it on sizes turned into integers, which fixes them.
