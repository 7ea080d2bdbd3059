"""The other bridges, each set up as its documentation advises."""

import functools
import os

import jax
import tensorflow as tf
import thinc.api
import torch
from torch_jax_interop import WrappedJaxFunction

import bridges as br

# Thinc needs `tf.keras` to be Keras 2, and `enable_tensorflow` sets its flag where Thinc no longer looks.
os.environ["TF_USE_LEGACY_KERAS"] = "1"
thinc.api.enable_tensorflow()
for module in (thinc.util, thinc.shims.tensorflow, thinc.layers.tensorflowwrapper):
    module.tf, module.has_tensorflow = thinc.compat.tensorflow, True

THINC_CONVERTERS = {
    ("numpy", "torch"): thinc.api.xp2torch,
    ("torch", "numpy"): thinc.api.torch2xp,
    ("numpy", "tensorflow"): thinc.api.xp2tensorflow,
    ("tensorflow", "numpy"): thinc.api.tensorflow2xp,
    ("torch", "tensorflow"): lambda x: thinc.api.xp2tensorflow(thinc.api.torch2xp(x)),
    ("tensorflow", "torch"): lambda x: thinc.api.xp2torch(thinc.api.tensorflow2xp(x)),
}


def thinc_wrap(raw):
    return (thinc.api.PyTorchWrapper if isinstance(raw, torch.nn.Module) else thinc.api.TensorFlowWrapper)(
        raw
    )


def thinc_step(model, x):
    optimizer = thinc.api.Adam(1e-5, grad_clip=0, use_averages=False)
    # Thinc's TensorFlow wrapper aborts on arrays that are not aligned, so its `dy` goes through one that is.
    is_tensorflow = isinstance(model.shims[0], thinc.api.TensorFlowShim)
    aligned = br.empty(model.predict(x).shape)

    def step():
        y, backward = model.begin_update(x)
        if is_tensorflow:
            aligned[...] = y
        backward(aligned if is_tensorflow else y)
        model.finish_update(optimizer)
        return y

    return step


class _OverATape(torch.autograd.Function):
    @staticmethod
    def forward(ctx, model, x):
        x = tf.experimental.dlpack.from_dlpack(x.detach().__dlpack__())
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = model(x, training=True)
        ctx.pull = functools.partial(tape.gradient, y, [x, *model.trainable_weights])
        return torch.from_dlpack(y)

    @staticmethod
    def backward(ctx, dy):
        gradients = ctx.pull(tf.experimental.dlpack.from_dlpack(dy.contiguous().__dlpack__()))
        return None, torch.from_dlpack(gradients[0])


def keras_in_torch_by_hand(model):
    return functools.partial(_OverATape.apply, model)


def jax_in_torch(function, params):
    return WrappedJaxFunction(jax.jit(function), params)
