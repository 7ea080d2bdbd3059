"""Lists the entries of a model's checkpoint."""

from collections.abc import Mapping

import numpy as np

from bridges.autodiff.values import Value, as_value
from bridges.autodiff.weights import Weight
from bridges.errors import CheckpointError
from bridges.models.model import Model
from bridges.training.archive import Description
from bridges.training.entries import Entry, shims_of
from bridges.training.keepers import keepers_of
from bridges.training.nestings import encode
from bridges.training.optimizers import Optimizer


def contents(model: Model, optimizer: Optimizer | None) -> tuple[dict[str, Entry], Description]:
    weights, shims = saved_weights(model), shims_of(model)
    for prefix, shim in shims.items():
        if not shim.guest.is_built():
            raise CheckpointError(
                f"stage {prefix}{shim.name} has no weights yet. Call the model once before saving"
            )
    entries = weight_entries(weights)
    for path, keeper in keepers_of(shims).items():
        try:
            if (state := keeper.collect()) is not None:
                entries |= {f"state/{path}{name}": entry for name, entry in encode(state, keeper).items()}
        except CheckpointError as error:
            error.locate(f"stage {keeper.stage}{shims[keeper.stage].name}")
            raise
    if optimizer is None:
        return entries, {}
    for prefix, shim in shims.items():
        generators = shim.random_state().items()
        entries |= {f"random/{prefix}/{name}": Entry.of_array(state) for name, state in generators}
        if scale := shim.loss_scale:
            entries[f"scale/{prefix}"] = Entry.of_array(np.array([scale.scale, scale.clean_passes]))
    description: Description = {"optimizer": type(optimizer).__name__, "steps": optimizer.steps}
    return entries | optimizer.history.entries(weights, shims), description


def saved_weights(model: Model) -> dict[str, Weight]:
    """Return the weights that have entries of their own. A sparse one is left to its framework's keeper."""
    weights = model.weights().items()
    return {name: w for name, w in weights if w.is_saved and isinstance(as_value(w.read()), Value)}


def weight_entries(weights: Mapping[str, Weight]) -> dict[str, Entry]:
    return {f"weights/{name}": Entry.of_weight(weight) for name, weight in weights.items()}
