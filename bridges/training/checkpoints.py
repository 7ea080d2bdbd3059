"""`save` and `load`. The entries of a checkpoint are described in docs/checkpoints.md."""

import os
from typing import IO

from bridges.errors import ArgumentError
from bridges.models.model import Model
from bridges.models.shim import Shim
from bridges.models.wrap import wrap_to_update
from bridges.training.optimizers import Optimizer


def save(
    model: object, file: str | os.PathLike[str] | IO[bytes], *, optimizer: Optimizer | None = None
) -> None:
    """Write a model's parameters and state to a path or a binary file.

    With `optimizer`, its state and that of the random generators are saved too, so that training can
    resume exactly.
    """
    from bridges.training import archive, files, saving  # These are slow to import.

    wrapped = _model_of(model, optimizer)
    with files.writing(file) as target:
        wrapped.locked(lambda: archive.write(target, *saving.contents(wrapped, optimizer)))


def load(
    model: object, file: str | os.PathLike[str] | IO[bytes], *, optimizer: Optimizer | None = None
) -> None:
    """Read what `save` wrote into a model of the same structure. A load that fails changes nothing.

    If a wrapped stage has no weights yet, `load` fills them after its first call.
    """
    from bridges.training import archive, files, loading  # These are slow to import.

    wrapped = _model_of(model, optimizer)
    with files.reading(file) as source:
        stored = archive.read(source, os.fspath(file) if isinstance(file, str | os.PathLike) else "the file")
        # A wrapper that is made for this call alone cannot hold a checkpoint until the model's first call.
        may_wait = wrapped is model or (optimizer is not None and wrapped is optimizer.model)
        wrapped.locked(lambda: loading.Load(stored, wrapped, optimizer, may_wait).run())


def _model_of(model: object, optimizer: Optimizer | None) -> Model:
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        raise ArgumentError("optimizer= takes bridges' own. Give a framework's to wrap(model, optimizer=...)")
    if optimizer is not None and isinstance(optimizer.model, Shim) and optimizer.model.guest.model is model:
        return optimizer.model
    return wrap_to_update(model)
