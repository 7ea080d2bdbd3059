"""Exports a stage with tf2onnx."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import tensorflow as tf
from tf2onnx import optimizer, tf_loader, tfonnx, utils

from bridges.arrays import trees
from bridges.arrays.memory import HostArray
from bridges.export.attributes import SavedAttributes
from bridges.export.exporter import OPSET, Argument, FlatFunction, Traced, silencing
from bridges.frameworks.tensorflow.shim import TensorFlowShim
from bridges.models.calls import Call

_MAX_CONSTANT_SIZE = 2**12  # tf2onnx must see the values of small constants, such as shapes.


def call_guest(shim: TensorFlowShim, call: Call) -> list[Any]:
    with SavedAttributes(shim.guest.settings.found.values()):
        return trees.flatten(shim.guest(call.structure.unflatten(call.leaves), call.mode))[0]


@silencing("tensorflow")
@silencing("tf2onnx")
def to_onnx(function: FlatFunction, arguments: Sequence[Argument]) -> Traced:
    """Take the steps of `tf2onnx.convert.from_function`, which by itself loses captured tensors and tables."""
    signature = [
        tf.TensorSpec([None if isinstance(size, str) else size for size in shape], example.dtype, name)
        for name, shape, example in arguments
    ]

    @tf.function
    def stage(*tensors: tf.Tensor) -> list[tf.Tensor]:
        return [tf.convert_to_tensor(y) for y in function(tensors)]

    traced = stage.get_concrete_function(*signature)
    inputs = {tensor.name: argument.name for tensor, argument in zip(traced.inputs, arguments)}
    outputs = [tensor.name for tensor in traced.outputs]
    with tf.device("CPU:0"):
        frozen, tables = tf_loader.from_trackable(
            tf.Module(), traced, list(inputs), outputs, large_model=True
        )
    weights = _take_weights_out(frozen)
    fed = [*inputs, *weights]
    with tf.Graph().as_default():
        frozen = tf_loader.tf_optimize(fed, outputs, tf_loader.fix_freezing_errors_part2(frozen))
    with tf.Graph().as_default() as imported:
        tf.import_graph_def(frozen, name="")
        graph = tfonnx.process_tf_graph(
            imported,
            opset=OPSET,
            input_names=fed,
            output_names=outputs,
            tensors_to_rename=inputs,
            initialized_tables=tables,
            custom_op_handlers={"Erfc": (_erfc, [])},
        )
        model: ir.Model = ir.from_proto(optimizer.optimize_graph(graph).make_model("stage"))
    for value in list(model.graph.inputs):
        if value.name in weights:
            model.graph.inputs.remove(value)
            value.const_value = ir.tensor(weights[value.name], name=value.name)
            model.graph.register_initializer(value)
    return Traced(model)


def _take_weights_out(frozen: tf.compat.v1.GraphDef) -> dict[str, HostArray]:
    """Turn the large constants into inputs, and return their values by name.

    tf2onnx would hold about forty copies of each, and cannot write more than 2 GiB. The weights of loops stay,
    since it reads them to write ONNX's LSTM and GRU.
    """
    nodes = {node.name: node for node in frozen.node}
    looped = [name for node in frozen.node if node.op in ("While", "StatelessWhile") for name in node.input]
    for name in looped:  # The list grows as it is walked.
        if (node := nodes.pop(name, None)) and node.op in ("Identity", "Cast"):
            looped += node.input
    weights = {}
    for node in nodes.values():
        tensor = node.attr["value"].tensor if node.op == "Const" else None
        if tensor and math.prod(axis.size for axis in tensor.tensor_shape.dim) > _MAX_CONSTANT_SIZE:
            weights[f"{node.name}:0"] = tf.make_ndarray(tensor)
            node.op = "Placeholder"
            node.attr["shape"].shape.CopyFrom(tensor.tensor_shape)
            del node.attr["value"]
    return weights


def _erfc(graph: Any, node: Any, name: str, args: Any) -> None:
    """Write `1 - erf(x)`. Keras's GELU uses `Erfc`, which tf2onnx leaves in the graph though ONNX lacks it."""
    dtype = utils.map_onnx_to_numpy_type(graph.get_dtype(node.input[0]))
    one = graph.make_const(utils.make_name("one"), np.ones((), dtype))
    erf = graph.make_node("Erf", node.input[:1])
    node.type = "Sub"
    graph.replace_inputs(node, [one.output[0], erf.output[0]])
