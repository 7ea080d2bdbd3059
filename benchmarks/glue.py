"""Bare glue: each piece serves one model and one pass at a time, and checks nothing."""

from functools import partial

import jax
import keras
import tensorflow as tf
import torch
from jax.experimental.buffer_callback import buffer_callback
from torch.utils.dlpack import to_dlpack

from bridges.frameworks.jax.internals import host_capsule_functions
from bridges.frameworks.torch.internals import from_capsule


def from_torch(x):
    return tf.experimental.dlpack.from_dlpack(x.detach().contiguous().__dlpack__())


class BareLayer(keras.Layer):
    """Runs a torch module on Keras's own variables. It keeps one pass, and the module never sees the training."""

    def __init__(self, module):
        super().__init__()
        self.names, self.call_module = list(module.state_dict()), partial(torch.func.functional_call, module)
        self.values = [keras.Variable(value.numpy()) for value in module.state_dict().values()]

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        kept = []

        def forward(x, *values):
            sources = [torch.from_dlpack(value).requires_grad_() for value in values]
            kept[:] = self.call_module(dict(zip(self.names, sources)), torch.from_dlpack(x)), sources
            return from_torch(kept[0])

        def backward(dy):
            gradients = torch.autograd.grad(*kept, torch.from_dlpack(dy))
            kept.clear()
            return list(map(from_torch, gradients))

        @tf.custom_gradient
        def through_torch(*values):
            def gradient(dy):
                found = tf.py_function(backward, [dy], [tf.float32] * len(values))
                return [tf.ensure_shape(each, value.shape) for each, value in zip(found, values)]

            y = tf.py_function(forward, list(map(tf.stop_gradient, (x, *values))), tf.float32)
            return tf.ensure_shape(y, x.shape), gradient

        return through_torch(*map(tf.convert_to_tensor, self.values))


class BareJaxMlp(torch.nn.Module):
    """Runs the MLP in JAX on torch's memory, with a backward pass that is written out for it."""

    def __init__(self, params):
        super().__init__()
        self.values = torch.nn.ParameterList(torch.from_dlpack(x).clone() for x in jax.tree.leaves(params))
        self.listed, (accept, export) = list(self.values), host_capsule_functions()
        shared = [accept(to_dlpack(value.detach())) for value in self.listed]
        matrices, biases = shared[::2], shared[1::2]

        class ThroughJax(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, *values):
                x = accept(to_dlpack(x.detach()))
                ctx.activations = [x, *_activations(x, matrices, biases)]
                return from_capsule(export(ctx.activations[-1]))

            @staticmethod
            def backward(ctx, dy):
                gradients = _gradients(accept(to_dlpack(dy)), ctx.activations, matrices)
                return tuple(map(from_capsule, map(export, gradients)))

        self.through_jax = ThroughJax.apply

    def forward(self, x):
        return self.through_jax(x, *self.listed)


@jax.jit
def _activations(x, matrices, biases):
    return [x := jax.numpy.tanh(x @ matrix + bias) for matrix, bias in zip(matrices, biases)]


@jax.jit
def _gradients(dy, activations, matrices):
    gradients = []
    for x, y, matrix in reversed(list(zip(activations, activations[1:], matrices))):
        inner = dy * (1 - y * y)
        gradients, dy = [x.T @ inner, inner.sum(0), *gradients], inner @ matrix.T
    return [dy, *gradients]


def bare_torch_in_jax(module):
    """Return a function and its parameters. Its callbacks put XLA's buffers into the module itself."""
    places = [(vars(layer)["_parameters"], name) for layer in module for name, _ in layer.named_parameters()]
    kept = []

    def tensors(buffers):
        return [from_capsule(buffer.__dlpack__()) for buffer in buffers]

    def forward(context, outputs, inputs):
        x, *values = sources = [source.requires_grad_() for source in tensors(inputs)]
        for (table, name), value in zip(places, values):
            table[name] = value
        kept[:] = module(x), sources
        tensors(outputs)[0].copy_(kept[0].detach())

    def backward(context, outputs, inputs):
        torch._foreach_copy_(tensors(outputs), torch.autograd.grad(*kept, tensors(inputs)[:1]))
        kept.clear()

    def call(callback, likes, operands):
        return buffer_callback(callback, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in likes])(operands)

    def pull(operands, dy):
        dx, *gradients = call(backward, operands, [dy, *operands])
        return gradients, dx

    function = jax.custom_vjp(lambda params, x: call(forward, [x], [x, *params])[0])
    function.defvjp(lambda params, x: (function(params, x), [x, *params]), pull)
    return function, [jax.numpy.array(value.detach().numpy()) for value in module.parameters()]
