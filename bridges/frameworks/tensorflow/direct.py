"""Calls a guest inside a host's own graph or tape, which then follows its operations."""

from typing import Any

import tensorflow as tf

from bridges.arrays.framework import Array
from bridges.frameworks.keras.layers import LayerGuest
from bridges.frameworks.tensorflow import eager, effects, internals, standins
from bridges.frameworks.tensorflow.flat import FlatGuest
from bridges.frameworks.tensorflow.guests import ModuleGuest
from bridges.models.calls import Call, Result


def run(guest: ModuleGuest | LayerGuest, call: Call) -> Result:
    values = {weight: value for weight, value in call.values.items() if value is not weight.holder}
    if values and not guest.takes_values:
        return _run_on_standins(guest, call)
    inputs = call.structure.unflatten(call.leaves)
    outputs, after = guest.call_with(values, inputs, call.mode) if values else (guest(inputs, call.mode), [])
    call.values.update({weight: value for weight, value in zip(values, after) if not weight.is_parameter})
    return Result(*eager.flatten(outputs))


def _run_on_standins(guest: ModuleGuest | LayerGuest, call: Call) -> Result:
    """Trace a model that can only read variables, and call that graph on stand-ins for them."""
    positions = [index for index, leaf in enumerate(call.leaves) if isinstance(leaf, tf.Tensor)]
    tensors = [call.leaves[position] for position in positions]
    flat = FlatGuest(guest, call, positions, [])
    function = tf.function(lambda *arguments: flat(arguments), autograph=False)
    concrete = function.get_concrete_function(*map(tf.TensorSpec.from_tensor, tensors))
    handles = {id(w.holder.handle): _standin(w.holder, value) for w, value in call.values.items()}
    captures = [handles.get(id(own), own) for own in concrete.captured_inputs]
    outputs = internals.call_on_captures(concrete, tensors, captures)
    written = set(map(id, effects.written_variables(concrete.graph)))
    for weight in call.values:
        if id(weight.holder) in written and not weight.is_parameter:
            handle = handles[id(weight.holder.handle)]
            call.values[weight] = tf.raw_ops.ReadVariableOp(resource=handle, dtype=weight.holder.dtype)
    return Result(
        [constant if y is None else y for y, constant in zip(outputs, flat.constants)], flat.structure
    )


def _standin(variable: tf.Variable, value: Array) -> Array:
    """Return the handle of a stand-in whose gradient goes on to `value`."""
    value = tf.convert_to_tensor(value)
    return _linked(standins.new_handle(variable, value), value)


@tf.custom_gradient
def _linked(handle: Array, value: Array) -> tuple[Array, Any]:
    return handle, lambda gradient: (None, tf.convert_to_tensor(gradient))
