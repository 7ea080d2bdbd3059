"""Real architectures with random weights. None has dropout, so that both sides of a row can agree."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np


class Architecture(NamedTuple):
    """The frameworks are imported only by `make`, since the GPU benchmark runs with any of them missing."""

    name: str
    framework: str
    make: Callable[[], object]  # Every model that it gives has the same weights.
    batch: Callable[[], np.ndarray]


def images(*shape):
    return np.random.default_rng(0).standard_normal(shape, "float32")


def tokens(*shape, vocabulary):
    return np.random.default_rng(0).integers(vocabulary, size=shape, dtype="int32")


def from_transformers(class_name, output, **config):
    """Return a module that runs a Hugging Face model, and gives the one tensor `output(result, x)`."""
    import torch
    import transformers

    class OneOutput(torch.nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, x):
            return output(self.model(x), x)

    torch.manual_seed(0)
    kind = getattr(transformers, class_name)
    return OneOutput(kind(kind.config_class(**config)))


def bert(name, shape, width, layers):
    """A BERT has 16 tensors in each layer, and 7 more."""
    make = partial(
        from_transformers,
        "BertModel",
        lambda result, x: result.pooler_output,
        vocab_size=4096,
        hidden_size=width,
        intermediate_size=4 * width,
        num_attention_heads=4,
        num_hidden_layers=layers,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
    )
    return Architecture(name, "torch", make, partial(tokens, *shape, vocabulary=4096))


def resnet(name, shape, **config):
    """The default configuration is that of ResNet-50."""
    make = partial(
        from_transformers,
        "ResNetForImageClassification",
        lambda result, x: result.logits,
        num_labels=10,
        **config,
    )
    return Architecture(name, "torch", make, partial(images, *shape))


def resnet_18(shape):
    return resnet("ResNet-18", shape, layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512])


def gpt_2(shape, vocab_size=50257, **config):
    """The model gives the loss of each sequence, since a training loop never takes the logits out of it."""

    def losses(result, ids):
        from torch.nn.functional import cross_entropy

        following = ids.roll(-1, 1).flatten().long()
        return cross_entropy(result.logits.flatten(0, 1), following, reduction="none").view_as(ids).mean(1)

    config |= {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "use_cache": False}
    make = partial(from_transformers, "GPT2LMHeadModel", losses, vocab_size=vocab_size, **config)
    return Architecture("GPT-2", "torch", make, partial(tokens, *shape, vocabulary=vocab_size))


def mobilenet_v3(shape):
    def make():
        import keras

        keras.utils.set_random_seed(0)
        model = keras.applications.MobileNetV3Small(
            shape[1:],
            weights=None,
            classes=10,
            classifier_activation=None,
            dropout_rate=0,
            include_preprocessing=False,
        )
        # With its initial statistics the model would infer nothing but zeros, so it takes those of a batch.
        for layer in model.layers:
            if isinstance(layer, keras.layers.BatchNormalization):
                layer.momentum = 0.0
        model(images(*shape), training=True)
        return model

    return Architecture("MobileNetV3", "keras", make, partial(images, *shape))
