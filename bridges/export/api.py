"""The function `export`. The ONNX libraries are loaded only when it is called."""

import os
import threading
from pathlib import Path
from typing import Any

from bridges.errors import ArgumentError, ExportError, MissingFrameworkError
from bridges.export.examples import Example
from bridges.models.model import Model
from bridges.models.wrap import wrap

_EXTRA = ("onnx", "onnx_ir", "onnxruntime", "onnxscript", "tf2onnx", "jax2onnx")
_one_at_a_time = threading.RLock()  # The frameworks' exporters keep global state.


def export(model: Any, path: str | os.PathLike[str], /, *args: Any, **kwargs: Any) -> None:
    """Write what `model(*args, **kwargs)` computes as one ONNX file, which needs only onnxruntime to serve.

    The arrays among the arguments become the file's inputs, and other arguments are fixed at their values. The
    batch axis is left open, and `OpenAxes` opens others. Weights of more than 1 GiB go to a second file, whose
    name is `path` with ".data" added.

    The file replaces `path` only after onnxruntime has given the model's outputs with it, on the example and at
    another size of each open axis. Otherwise an `ExportError` names the stage that is at fault.
    """
    if not isinstance(path, str | os.PathLike) or Path(path).is_dir():
        given = f"the folder {path}" if isinstance(path, str | os.PathLike) else f"a {type(path).__name__}"
        raise ArgumentError(f'export needs the name of a file, such as "model.onnx", not {given}')
    wrapped, example = wrap(model), Example(args, kwargs)
    try:
        with _one_at_a_time:
            wrapped.locked(lambda: _export(wrapped, Path(path).resolve(), example))
    except ModuleNotFoundError as error:
        if error.name not in _EXTRA:
            raise
        raise MissingFrameworkError(
            f'export needs {error.name}. Install it with: pip install "framework-bridges[onnx]"'
        ) from error


def _export(model: Model, path: Path, example: Example) -> None:
    from bridges.export import files
    from bridges.export.joining import JoinedGraph
    from bridges.export.names import name_inputs_and_outputs
    from bridges.export.sizes import Trials
    from bridges.export.verifying import verify

    with files.drafting(path) as draft:
        trials = Trials(model, example)
        input_names, output_names = name_inputs_and_outputs(example, trials.recordings[0])
        if not output_names:
            raise ExportError(f"{model.name} returns no array, so there is nothing to export")
        is_verified = False
        while not is_verified:
            joined = JoinedGraph(trials, input_names, output_names)
            files.write(joined.model, draft)
            is_verified = verify(draft, joined, trials)
