"""Runs a pipeline directly inside a host's own autograd.

Stages of the host's framework are called as they are, and so is the arithmetic of combinators. Only the
parts that have no such stage go through the host's callback.
"""

from collections.abc import Callable, Collection
from typing import Any, Protocol

from bridges.arrays import trees
from bridges.arrays.framework import Array
from bridges.autodiff.traced import TracedArrays
from bridges.autodiff.values import Masked, Value, as_traced_value
from bridges.autodiff.weights import Weight
from bridges.hosts.steps import with_masks_attached
from bridges.models.model import Args, Kwargs, Model, Stage
from bridges.models.passes import Pass
from bridges.models.plans import Signature
from bridges.models.shim import Shim


class Callback(Protocol):
    """How a host calls a part that it cannot run directly."""

    def __call__(self, part: Model, run: Pass, args: Args, kwargs: Kwargs) -> tuple[Any, Array | None]:
        """Return the outputs and the penalty, from the host's arrays. Arrays with masks are `Masked` both ways.

        The host finds the part's weights in `run.values`, and puts the new state there. It makes a
        `Forward` step with `has_masks=True` and `regularized=run.regularized`.
        """


class _ThroughCallback(Model):
    def __init__(self, part: Model) -> None:
        self.part, self.name = part, part.name

    def run(self, run: Pass, args: Args, kwargs: Kwargs) -> Any:
        assert run.traced is not None
        assert run.callback is not None
        y, penalty = run.callback(self.part, run, *_as_arrays((args, kwargs)))
        if not run.frozen:
            shims = (stage for _, stage in self.part.walk() if isinstance(stage, Shim))
            run.regularized.update(*(shim.guest.regularizers() for shim in shims))
        if penalty is not None:
            run.penalties.append(Value(penalty, run.traced))
        return _as_values(y, run.traced)


def split(model: Model, is_direct: Callable[[Shim], bool], has_values: bool) -> Model | None:
    """Return the model with each part that has no direct stage behind the callback, or None if that is all.

    Args:
        has_values: Whether the host's arrays have values during a call, as torch's do and tracers do not.
    """
    if isinstance(model, Shim):
        return model if is_direct(model) else None
    parts = {name: split(stage, is_direct, has_values) for name, stage in model.stages().items()}
    if not any(parts.values()) or isinstance(model, Stage) or (model.needs_values and not has_values):
        return None
    stages = model.stages()
    return model.with_stages({name: part or _ThroughCallback(stages[name]) for name, part in parts.items()})


def has_callback(model: Model) -> bool:
    """Tell whether what `split` returned has any part behind the callback."""
    return any(type(stage) is _ThroughCallback for _, stage in model.walk())


def call_directly(
    model: Model,
    traced: TracedArrays,
    callback: Callback,
    args: Args,
    kwargs: Kwargs,
    *,
    training: bool,
    values: dict[Weight, Array],
    thawed: Collection[Weight] = (),
    **settings: Any,
) -> tuple[Any, Array | None]:
    """Call what `split` returned on the host's arrays, and return the outputs and the penalty.

    Args:
        values: The host's arrays for the weights that do not run on their own. New state is put here.
        settings: Other attributes of the `Pass`.
    """
    plan = model.plan(Signature(training, is_hosted=True))
    args, kwargs = _as_values((args, kwargs), traced)
    done = plan(
        (), (), None, args, kwargs, traced=traced, callback=callback, values=values, thawed=thawed, **settings
    )
    return _as_arrays(done.structure.unflatten(done.outputs)), done.penalty and done.penalty.array


def _as_values(tree: Any, traced: TracedArrays) -> Any:
    return with_masks_attached(trees.map_leaves(lambda leaf: as_traced_value(leaf, traced), tree))


def _as_arrays(tree: Any) -> Any:
    def unwrap(leaf: Any) -> Any:
        if type(leaf) is not Value:
            return leaf
        return leaf.array if leaf.mask is None else Masked(leaf.array, leaf.mask.array)

    return trees.map_leaves(unwrap, tree)
