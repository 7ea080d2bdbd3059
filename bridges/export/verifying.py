"""Runs an exported file in onnxruntime, and compares it with the model."""

import functools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from bridges.arrays.dtypes import is_differentiable
from bridges.arrays.memory import HostArray
from bridges.errors import ExportError
from bridges.export import files
from bridges.export.joining import JoinedGraph
from bridges.export.recording import Recording
from bridges.export.sizes import Trials
from bridges.export.stages import Sample, StageGraph

# An error may be this large, as a share of the value plus a tenth of the largest value in the array.
_FULL_PRECISION, _GPU_PRECISION, _HALF_PRECISION = 1e-3, 3e-2, 2e-1
_NEGLIGIBLE = 1e-6


def verify(path: Path, joined: JoinedGraph, trials: Trials) -> bool:
    """Raise unless the file at `path` gives the model's outputs in every trial.

    The file is also tried at the edges of the open axes. If it fails at one, that pass joins the trials and the
    result is False. Exporting again then finds the stage.
    """
    tolerance = max(map(_tolerance, joined.stages), default=_FULL_PRECISION)
    file = _File(path, [str(value.name) for value in joined.model.graph.inputs], tolerance)
    fault = file.find_fault(map(_sample, trials.recordings))
    if fault is None:
        for sizes, recording in trials.record_edges(
            size for stage in joined.stages for size in stage.doubtful
        ):
            if file.find_fault([_sample(recording)]):
                trials.add(sizes, recording)
                return False
        return True
    del file
    # Each stage runs alone on the inputs that it really got, so that an earlier error is not blamed on it.
    for stage in joined.stages:
        files.write(stage.model, path)
        names = [argument.name for argument in stage.arguments]
        if own := _File(path, names, _tolerance(stage)).find_fault(stage.samples):
            raise ExportError(
                f"stage {stage.label} was not exported faithfully: {own}. Look in it for random numbers, for "
                "Python code that depends on a size or on earlier calls, and for operations that ONNX lacks"
            )
    raise ExportError(
        f"the stages {', '.join(stage.label for stage in joined.stages)} each match their graphs, but together "
        f"they do not: {fault}. A late stage may magnify rounding errors. Export the model without it"
    )


def _tolerance(stage: StageGraph) -> float:
    shim, sample = stage.call.shim, stage.samples[0]
    parts: Iterable[Any] = (*sample.inputs, *sample.outputs, *shim.own_weights().values())
    if stage.call.call.mode.precision or any(part.dtype.name in ("float16", "bfloat16") for part in parts):
        return _HALF_PRECISION
    return _FULL_PRECISION if stage.call.call.device == "cpu" else _GPU_PRECISION  # A GPU may use TF32.


def _sample(recording: Recording) -> Sample:
    return Sample(
        *([recording.arrays[i] for i in indices] for indices in (recording.inputs, recording.outputs))
    )


class _File:
    """An ONNX file in onnxruntime, whose errors have no common base."""

    def __init__(self, path: Path, names: Sequence[str], tolerance: float) -> None:
        self.path, self.names, self.tolerance = path, names, tolerance

    @functools.cached_property
    def session(self) -> onnxruntime.InferenceSession:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # Its errors are raised as well.
        return onnxruntime.InferenceSession(self.path, options, providers=["CPUExecutionProvider"])

    def find_fault(self, samples: Iterable[Sample]) -> str | None:
        try:
            used = {each.name for each in self.session.get_inputs()}
        except Exception as error:
            return f"onnxruntime cannot load it ({str(error).replace(str(self.path), 'the file')})"
        for inputs, outputs in samples:
            occasion = f"on inputs of shapes {[array.shape for array in inputs]}"
            try:
                results = self.session.run(
                    None, {name: x for name, x in zip(self.names, inputs) if name in used}
                )
            except Exception as error:
                return f"{occasion}, onnxruntime fails ({str(error).strip()})"
            for result, expected in zip(results, outputs, strict=True):
                if difference := _difference(result, expected, self.tolerance):
                    return f"{occasion}, {difference}"
        return None


def _difference(result: HostArray, expected: HostArray, tolerance: float) -> str | None:
    if result.ndim > expected.ndim and result.squeeze().shape == expected.squeeze().shape:
        result = result.reshape(expected.shape)  # The file keeps a batch of one where `squeeze()` drops it.
    if result.shape != expected.shape:
        return f"an output has shape {result.shape} in place of {expected.shape}"
    if is_differentiable(expected.dtype):
        result, expected = result.astype("float64"), expected.astype("float64")
        scale = np.abs(expected).max(initial=0, where=np.isfinite(expected))
        agrees = np.isclose(result, expected, tolerance, tolerance * scale / 10 + _NEGLIGIBLE, equal_nan=True)
    else:
        agrees = result == expected
    if agrees.all():
        return None
    return f"an output has {result[~agrees][0]:.6g} in place of {expected[~agrees][0]:.6g}"
