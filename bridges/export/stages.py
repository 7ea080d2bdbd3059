"""Turns one stage into an ONNX graph, with its framework's exporter.

A stage may be a host's own model with hosted models inside, which no exporter can trace. Its graph is cut
open at each of those: what the hosted model takes becomes a further output of the graph, and what it returns
becomes a further input. Joining puts the hosted model's own graph in between.
"""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from bridges.arrays import trees
from bridges.arrays.dtypes import DType
from bridges.arrays.framework import Array
from bridges.arrays.memory import HostArray
from bridges.arrays.registry import arrays_named, arrays_of, framework_named
from bridges.autodiff.values import Value, as_value
from bridges.errors import ExportError
from bridges.export.exporter import Argument, Exporter
from bridges.export.recording import GuestCall, Recording, array_positions
from bridges.export.sizes import Trials
from bridges.hosts.exporting import HostCall, standing_in
from bridges.models.guest import Inputs
from bridges.models.model import Model


class Sample(NamedTuple):
    """What a graph takes in one of the passes, and what it must give."""

    inputs: list[HostArray]
    outputs: list[HostArray]


class HostedPasses(NamedTuple):
    """A call of a hosted model inside a stage, with the weights that the host gave it and its recorded passes."""

    model: Model
    weights: Mapping[str, Array]
    recordings: list[Recording]


class StageGraph:
    """The graph of one stage.

    Attributes:
        samples: One for each pass. The arrays of hosted models follow the stage's own.
        arguments: The inputs of `model`, in the order of a sample's.
    """

    def __init__(self, label: str, call: GuestCall, samples: list[Sample], trials: Trials) -> None:
        self.label, self.call = label, call
        self._exporter: Exporter = framework_named(call.shim.arrays.name).load("export")
        self.hosted = self._record_hosted(samples)
        self.samples = [self._whole_sample(sample, index) for index, sample in enumerate(samples)]
        self.arguments = [
            Argument(f"argument_{index}", trials.shape(f"stage {label}", arrays), self._native(arrays[-1]))
            for index, arrays in enumerate(zip(*(sample.inputs for sample in self.samples)))
        ]
        try:
            with warnings.catch_warnings(action="ignore"):  # They speak of options that users cannot reach.
                self.model, self.doubtful = self._exporter.to_onnx(self._cut_open, self.arguments)
        except ExportError:
            raise
        except Exception as error:
            cause = error.__cause__ or error
            raise ExportError(
                f"stage {label} cannot be exported from {call.shim.arrays.name}. Rewrite the part that its "
                "exporter refuses, or fix the size of an axis with bridges.OpenAxes. "
                f"{type(cause).__name__}: {str(cause).strip()[:1000]}"
            ) from error

    def _native(self, array: HostArray, dtype: DType | None = None) -> Array:
        value = Value(np.array(array, dtype), arrays_named("numpy"))
        return value.to(self.call.shim.arrays, self.call.call.device)

    def _whole_sample(self, own: Sample, index: int) -> Sample:
        recordings = [hosted.recordings[index] for hosted in self.hosted]
        narrowed = self.call.shim.arrays.narrowed
        returned = [each.arrays[i] for each in recordings for i in each.outputs]
        return Sample(
            [array.astype(dtype, copy=False) for array, dtype in zip(own.inputs, self.call.input_dtypes)]
            + [array.astype(narrowed(array.dtype), copy=False) for array in returned],
            own.outputs + [each.arrays[i] for each in recordings for i in each.inputs],
        )

    def _call_guest(self, arrays: Sequence[Array]) -> list[Array]:
        call = self.call.call._replace(
            leaves=_replaced(self.call.call.leaves, self.call.input_positions, iter(arrays)),
            # Mixed precision only saves time, and onnxruntime's CPU kernels do not have it.
            mode=self.call.call.mode._replace(precision=None),
            values={},
        )
        leaves = self._exporter.call_guest(self.call.shim, call)
        return [leaves[position] for position in self.call.output_positions]

    def _record_hosted(self, samples: list[Sample]) -> list[HostedPasses]:
        calls = self._find_hosted(samples[0])
        for sample in samples[1:] if calls else ():
            again = self._find_hosted(sample)
            if [call.model for call in again] != [call.model for call in calls]:
                raise self._hosted_in_control_flow()
            for call, repeated in zip(calls, again):
                call.recordings.extend(repeated.recordings)
        return calls

    def _find_hosted(self, sample: Sample) -> list[HostedPasses]:
        """Run the stage eagerly, since a compiled call does not show the hosted models inside it."""
        calls: list[HostedPasses] = []

        def record(call: HostCall) -> Any:
            model, args, kwargs, has_masks, weights = call
            if _has_symbolic((args, kwargs, weights)):
                raise self._hosted_in_control_flow()
            with standing_in(None), model.use_params(weights):
                recording = Recording(model, args, kwargs, f"{self.label} > ", has_masks)
            calls.append(HostedPasses(model, weights, [recording]))
            return _result(recording, (self._native(recording.arrays[index]) for index in recording.outputs))

        with standing_in(record):
            self._call_guest(list(map(self._native, sample.inputs, self.call.input_dtypes)))
        return calls

    def _cut_open(self, arrays: Sequence[Array]) -> list[Array]:
        """Call the stage on symbolic arrays, of which the last stand for the results of hosted models."""
        count = len(self.call.input_positions)
        returned, hosted = iter(arrays[count:]), iter(self.hosted)
        taken: list[Array] = []

        def stand_in(traced: HostCall) -> Any:
            model, args, kwargs, _, weights = traced
            call = next(hosted, None)
            if call is None or call.model is not model:
                raise self._hosted_in_control_flow()
            if _has_symbolic(weights):
                raise ExportError(
                    f"stage {self.label} computes the weights of {model.name}. Compute them beforehand, and pass them to it as they are"
                )
            leaves = trees.flatten(Inputs(args, kwargs))[0]
            taken.extend(leaves[position] for position in call.recordings[-1].input_positions)
            return _result(call.recordings[-1], returned)

        with standing_in(stand_in):
            outputs = self._call_guest(arrays[:count])
        if next(hosted, None) is not None:
            raise self._hosted_in_control_flow()
        return outputs + taken

    def _hosted_in_control_flow(self) -> ExportError:
        return ExportError(
            f"stage {self.label} calls a hosted model inside a loop, a branch or a compiled function of its own. "
            "Call the hosted model outside it"
        )


def _has_symbolic(tree: Any) -> bool:
    return any(arrays_of(leaf) and type(as_value(leaf)) is not Value for leaf in trees.flatten(tree)[0])


def _replaced(leaves: Sequence[Any], positions: Sequence[int], arrays: Iterator[Array]) -> list[Any]:
    replaced = list(leaves)
    for position in positions:
        replaced[position] = next(arrays)
    return replaced


def _result(recording: Recording, arrays: Iterator[Array]) -> Any:
    """Return what a hosted model returned, with other arrays in it."""
    return recording.structure.unflatten(
        _replaced(recording.result, array_positions(recording.result), arrays)
    )
