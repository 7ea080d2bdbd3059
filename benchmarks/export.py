"""An exported file beside the live pipeline, and the time that an export takes."""

import tempfile
from functools import cache, partial
from pathlib import Path

import keras
import numpy as np
import onnxruntime
import torch
import transformers
from torch import nn

import bridges as br
from benchmarks.measure import Case
from benchmarks.networks import batch, keras_mlp, torch_mlp

FOLDER = tempfile.TemporaryDirectory()
PATH = Path(FOLDER.name, "model.onnx")


def minilm():
    """The architecture of all-MiniLM-L6-v2 with random weights, under a Keras head."""
    br.seed(0)
    config = transformers.BertConfig(
        hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536
    )
    head = keras.Sequential(
        [keras.Input((None, 384)), keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(2)]
    )
    return br.chain(transformers.BertModel(config).eval(), br.select("last_hidden_state"), head)


def mixed_mlp(size):
    return br.chain(torch_mlp(size).eval(), keras_mlp(size, keras))


def serving(x):
    session = onnxruntime.InferenceSession(PATH)
    inputs = {session.get_inputs()[0].name: x}
    return lambda: session.run(None, inputs)[0]


def latency_case(name, make, x):
    model = cache(make)

    def exported():
        br.export(model(), PATH, x)
        return serving(x)

    return Case(f"exported {name}", "live pipeline", exported, lambda: partial(model(), x))


def export_time_case(size):
    """Both sides end by loading and running their file. Only ours also compares it with the model."""
    x = batch(size)

    def ours(model):
        br.export(model, PATH, x)
        return serving(x)()

    def native(module):
        open_batch = ({0: torch.export.Dim.DYNAMIC},)
        torch.onnx.export(module, (torch.tensor(x),), PATH, dynamic_shapes=open_batch, verbose=False)
        return serving(x)()

    return Case(
        f"export torch + Keras, {size}",
        "torch.onnx.export, all torch",
        lambda: partial(ours, mixed_mlp(size)),
        lambda: partial(native, nn.Sequential(torch_mlp(size), torch_mlp(size)).eval()),
    )


def cases():
    for shape in ((1, 16), (32, 64)):
        ids = np.random.default_rng(0).integers(30000, size=shape)
        yield latency_case("MiniLM + Keras head, {} x {} tokens".format(*shape), minilm, ids)
    for size in ("small", "large"):
        yield latency_case(f"torch + Keras, {size}", partial(mixed_mlp, size), batch(size))
        yield export_time_case(size)
