"""Joins the graphs of a model's stages along the flow of arrays that its passes recorded."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from bridges.arrays.dtypes import DType
from bridges.errors import ExportError
from bridges.export.exporter import OPSET
from bridges.export.recording import GuestCall, Operation, Recording, Step
from bridges.export.sizes import Shape, Trials
from bridges.export.stages import Sample, StageGraph

IR_VERSION = 10


class JoinedGraph:
    """The graph of a whole model.

    Attributes:
        stages: The graphs that went into it, which are kept to find the stage behind a mismatch.
    """

    def __init__(self, trials: Trials, input_names: Sequence[str], output_names: Sequence[str]) -> None:
        self.stages: list[StageGraph] = []
        self._trials, self._numbers = trials, itertools.count()
        self._graph = ir.Graph([], [], nodes=[], opset_imports={"": OPSET}, name="model")
        last = trials.recordings[-1]
        for name, index in zip(input_names, last.inputs):
            self._graph.inputs.append(self._declared(ir.Value(), name, index))
        results = self._add_model(trials.recordings, list(self._graph.inputs))
        for name, index, result in zip(output_names, last.outputs, results):
            # An output needs a value of its own, even if it is an input or is returned twice.
            self._graph.outputs.append(self._declared(self._node("Identity", result), name, index))
        self.model = ir.Model(self._graph, ir_version=IR_VERSION, producer_name="bridges")
        self._graph.sort()
        passes.RemoveUnusedNodesPass()(self.model)
        passes.LiftConstantsToInitializersPass()(self.model)  # Only initializers become external data.
        passes.DeduplicateHashedInitializersPass()(self.model)  # A stage may be used twice.
        passes.ClearMetadataAndDocStringPass()(self.model)  # torch records the paths of source files.
        passes.NameFixPass()(self.model)

    def _declared(self, value: ir.Value, name: str, index: int) -> ir.Value:
        arrays = [recording.arrays[index] for recording in self._trials.recordings]
        value.name, value.shape = name, ir.Shape(self._trials.shape(name, arrays))
        value.dtype = ir.DataType.from_numpy(arrays[-1].dtype)
        return value

    def _node(self, operator: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        node = ir.node(operator, inputs, attributes)
        node.outputs[0].name = f"bridges/{next(self._numbers)}"
        self._graph.append(node)
        return node.outputs[0]

    def _cast(self, value: ir.Value, dtype: DType) -> ir.Value:
        wanted = ir.DataType.from_numpy(dtype)
        if value.dtype != wanted:
            value = self._node("Cast", value, to=int(wanted))
            value.dtype = wanted
        return value

    def _add_model(self, recordings: Sequence[Recording], inputs: Sequence[ir.Value]) -> list[ir.Value]:
        """Add the steps of a model, given its recording in each pass, and return its outputs."""
        last = recordings[-1]
        values = dict(zip(last.inputs, inputs))
        for steps in itertools.zip_longest(*(recording.steps for recording in recordings)):
            step = _same_step(steps)
            given = [values[index] for index in step.inputs]
            dtypes = [last.arrays[index].dtype for index in step.outputs]
            if not dtypes:
                continue
            if isinstance(step.action, Operation):
                results = [self._add_operation(step.action, given, dtypes[0])]
            else:
                samples = [
                    Sample([each.arrays[i] for i in step.inputs], [each.arrays[i] for i in step.outputs])
                    for each in recordings
                ]
                results = self._add_stage(StageGraph(step.label, step.action, samples, self._trials), given)
            values |= zip(step.outputs, map(self._cast, results, dtypes))
        return [values[index] for index in last.outputs]

    def _add_operation(self, operation: Operation, inputs: list[ir.Value], dtype: DType) -> ir.Value:
        inputs = [self._cast(value, dtype) for value in inputs]
        if operation.name == "add":
            result = functools.reduce(
                functools.partial(self._node, "Or" if dtype.kind == "b" else "Add"), inputs
            )
        elif operation.name == "concatenate":
            result = self._node("Concat", *inputs, axis=operation.attributes["axis"])
        elif operation.name == "permute":
            axes = operation.attributes["axes"]
            result = self._node("Transpose", *inputs, perm=[axis % len(axes) for axis in axes])
        else:
            result = self._node("Identity", *inputs)
        result.type = inputs[0].type
        return result

    def _add_stage(self, stage: StageGraph, inputs: list[ir.Value]) -> list[ir.Value]:
        self.stages.append(stage)
        placeholders, results = self._copy_in(stage)
        count = len(stage.call.output_positions)
        taken, given = iter(results[count:]), list(inputs)
        for model, weights, recordings in stage.hosted:
            last = recordings[-1]
            arguments = [self._cast(next(taken), last.arrays[index].dtype) for index in last.inputs]
            with model.use_params(weights):
                given += self._add_model(recordings, arguments)
        sizes: dict[int | str, tuple[ir.Value, int]] = {}
        for index, (argument, value) in enumerate(zip(stage.arguments, given)):
            for axis, size in enumerate(argument.shape):
                sizes.setdefault(size, (value, axis))
            if (placeholder := placeholders.get(argument.name)) is not None:
                if index >= len(inputs):
                    self._read_shape_elsewhere(placeholder, argument.shape, sizes)
                placeholder.replace_all_uses_with(self._cast(value, stage.samples[-1].inputs[index].dtype))
        return results[:count]

    def _copy_in(self, stage: StageGraph) -> tuple[dict[str | None, ir.Value], list[ir.Value]]:
        """Copy a stage's nodes and weights. Return its inputs, which are left to connect, and its outputs."""
        graph = passes.InlinePass()(stage.model).model.graph.clone()
        placeholders = {value.name: value for value in graph.inputs}
        results = [self._node("Identity", value) for value in graph.outputs]
        for result, value in zip(results, graph.outputs):
            result.type = value.type
        prefix = f"{len(self.stages)}/"
        for part in (graph, *graph.subgraphs()):
            made = (value for node in part for value in node.outputs)
            for value in {*part.inputs, *part.initializers.values(), *made}:
                if value.name:  # An optional output that is left out has no name.
                    value.name = prefix + value.name
                if value.shape is not None and not value.is_initializer():
                    # Exporters note some sizes of the example as fixed, and onnxruntime would trust them.
                    value.shape = ir.Shape([None] * len(value.shape))
        nodes, weights = list(graph), list(graph.initializers.values())
        graph.inputs.clear()
        graph.outputs.clear()
        graph.initializers.clear()
        graph.remove(nodes)
        self._graph.extend(nodes)
        for weight in weights:
            self._graph.register_initializer(weight)
        self._graph.opset_imports.update(stage.model.opset_imports)
        return placeholders, results

    def _read_shape_elsewhere(
        self, result: ir.Value, shape: Shape, sizes: dict[int | str, tuple[ir.Value, int]]
    ) -> None:
        """Take the shape of a hosted model's result from the first arrays that have each of its axes.

        An exporter reads an open size from any input that has it. If it picked this one to compute the
        hosted model's own arguments, the joined graph would have a cycle.
        """
        for reader in result.consumers():
            if reader.op_type == "Shape":
                wanted = shape[reader.attributes.get_int("start") : reader.attributes.get_int("end")]
                parts = [self._node("Constant", value=ir.tensor(np.zeros(0, "int64")))]
                for size in wanted:
                    if isinstance(size, int):
                        parts.append(self._node("Constant", value_ints=[size]))
                    else:
                        source, axis = sizes[size]
                        parts.append(self._node("Shape", source, start=axis, end=axis + 1))
                reader.outputs[0].replace_all_uses_with(self._node("Concat", *parts, axis=0))
                reader.replace_input_with(0, parts[0])


def _same_step(steps: Sequence[Step | None]) -> Step:
    """Return the last pass's step, after checking that the other passes did the same."""
    step: Step = next(step for step in reversed(steps) if step is not None)
    for other in steps:
        is_same = other is not None and (other.inputs, other.outputs) == (step.inputs, step.outputs)
        if is_same and other and isinstance(step.action, GuestCall) and isinstance(other.action, GuestCall):
            is_same = all(map(_same_constant, step.action.call.leaves, other.action.call.leaves))
        if not is_same:
            raise ExportError(
                f"stage {step.label} gets or returns something other than arrays that changes from call to call, "
                "such as a size or a cache object. Pass only arrays between stages, and pick them with bridges.select"
            )
    return step


def _same_constant(first: object, second: object) -> bool:
    return first is second or (isinstance(first, int | float | str) and first == second)
