"""The `as_*` functions, and what their hosts have in common."""

import contextvars
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from bridges.arrays.registry import framework_named
from bridges.errors import UnsupportedOperationError
from bridges.models.model import Model
from bridges.models.shim import Shim
from bridges.models.wrap import wrap

if TYPE_CHECKING:
    from bridges.frameworks.jax.host import JaxHost
    from bridges.frameworks.keras.host import KerasHost
    from bridges.frameworks.thinc.host import ThincHost
    from bridges.frameworks.torch.host import TorchHost


_Hosted_co = TypeVar("_Hosted_co", covariant=True)
_Result = TypeVar("_Result")


class Host(Protocol[_Hosted_co]):
    """What a framework's `host` module offers."""

    def host_for(self, model: Model) -> _Hosted_co:
        """Return the model as one of the framework's own modules, layers or functions."""


def in_another_thread(function: Callable[..., _Result], *args: Any) -> _Result:
    """Traces, tapes and Keras's call context belong to a thread. In another, the guest is free of the host's."""
    from concurrent.futures import ThreadPoolExecutor  # slow to import

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(contextvars.copy_context().run, function, *args).result()


def unbuilt_stage(model: Model) -> str | None:
    stages = (stage for _, stage in model.walk() if isinstance(stage, Shim))
    return next((stage.name for stage in stages if not stage.guest.is_built()), None)


def require_built(model: Model) -> None:
    if name := unbuilt_stage(model):
        raise UnsupportedOperationError(f"{name} has no weights yet. Call it once on a batch first")


def as_torch(model: Any) -> "TorchHost":
    """The model as a `torch.nn.Module`, whose parameters share memory with the model's."""
    host: Host[TorchHost] = framework_named("torch").load("host")
    return host.host_for(wrap(model))


def as_keras(model: Any, *, output_shapes: Any = None, **layer_options: Any) -> "KerasHost":
    """The model as a `keras.Layer`, on any backend.

    Args:
        output_shapes: For a model whose outputs' shapes cannot be inferred: those shapes, in the structure of
            the outputs, or a function from the inputs' shapes to them.
        layer_options: Those of any layer, such as `name`, `dtype` and `trainable`.
    """
    host: KerasHost = (
        framework_named("keras").load("host").host_for(wrap(model), output_shapes, **layer_options)
    )
    return host


def as_jax(model: Any, *, output_shapes: Any = None) -> "JaxHost":
    """The model as a pure JAX function: `y = fn(fn.params, x)`. See `fn.train` and `fn.assign`.

    Args:
        output_shapes: For a model whose outputs' shapes cannot be inferred under `jit`: those shapes, in the
            structure of the outputs, or a function from the inputs' shapes to them.
    """
    host: JaxHost = framework_named("jax").load("host").JaxHost(wrap(model), output_shapes)
    return host


def as_thinc(model: Any) -> "ThincHost":
    """The model as a `thinc.api.Model`."""
    host: Host[ThincHost] = framework_named("thinc").load("host")
    return host.host_for(wrap(model))
