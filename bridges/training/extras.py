"""What a guest holds beside its weights, such as a vocabulary, as bytes for its host's own files."""

import io
from collections.abc import Collection

from bridges.errors import CheckpointError
from bridges.models.model import Model
from bridges.models.shim import Shim
from bridges.training import archive
from bridges.training.entries import Entry, shims_of, under
from bridges.training.keepers import Keeper, keepers_of
from bridges.training.nestings import decode, encode


def pack(model: Model, native: Collection[Shim] = ()) -> bytes:
    """Return nothing if the weights are all of the model. The host saves its `native` stages itself."""
    entries: dict[str, Entry] = {}
    for path, keeper in _keepers(model, native).items():
        if (state := keeper.collect()) is not None:
            entries |= {path + name: entry for name, entry in encode(state, keeper).items()}
    file = io.BytesIO()
    if entries:
        archive.write(file, entries, {})
    return file.getvalue()


def unpack(model: Model, data: bytes, native: Collection[Shim] = ()) -> None:
    """Undo `pack`, after the weights were loaded. Layers also work out again what they derive from those."""
    entries = archive.read(io.BytesIO(data), f"the state of {model.name}").entries if data else {}
    keepers = _keepers(model, native)
    stored = {name.rpartition("/")[0] + "/" for name in entries}
    if unknown := stored - keepers.keys():
        raise CheckpointError(
            f"the file has the state {min(unknown)!r}, but {model.name} has no such part. Build the same "
            "model as the one that was saved"
        )
    for path, keeper in keepers.items():
        keeper.restore(decode(under(entries, path), keeper) if path in stored else None, {})


def _keepers(model: Model, native: Collection[Shim]) -> dict[str, Keeper]:
    shims = shims_of(model).items()
    return keepers_of({prefix: shim for prefix, shim in shims if shim not in native})
