"""What a library that computes with another framework, as Keras does, needs of that framework to be a host."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

from bridges.arrays.framework import Array
from bridges.autodiff.traced import TracedArrays
from bridges.autodiff.weights import Weight
from bridges.hosts.hosting import in_another_thread
from bridges.hosts.saved import PassStore
from bridges.hosts.steps import Forward, split_call
from bridges.models.model import Args, Kwargs, Model

_Result = TypeVar("_Result")


class Backend(Protocol):
    """One layer's access to the framework. Each framework's `backend` module has it as `BACKEND`.

    Attributes:
        compiles_callbacks: Whether the framework's compiler can take a call of another framework.
        has_variables: Whether a weight's storage is a variable, and not an array that each write replaces.
    """

    traced: TracedArrays
    compiles_callbacks: bool
    has_variables: bool

    def __init__(self, model: Model) -> None: ...

    def storage_for(self, weights: Sequence[Weight]) -> list[Array]:
        """Return what a variable holds for each weight: a variable of the framework, or else an array."""

    def current(self, weight: Weight, storage: Array | None) -> Array:
        """Return the storage after bringing it up to date with the guest."""
        return storage

    def pass_on(self, weight: Weight, storage: Array) -> None:
        """Give the guest what was assigned to the storage, unless it has that already."""

    def refresh(self) -> None:
        """Bring the variables up to date, if they do not see to that themselves."""

    def track(self, parts: Sequence[object]) -> object:
        """Return an attribute through which the framework's own saving finds these variables and models."""
        return None

    def are_placeholders(self, arrays: Sequence[Array]) -> bool:
        """Tell whether these arrays are only there to find shapes, so that the call needs no gradient."""
        return False

    def are_traced(self, arrays: Sequence[Array]) -> bool:
        """Tell whether a call on these arrays is being recorded, and computes nothing now."""

    def check_callback(self, model: Model) -> None:
        """Raise if the model cannot run behind a callback in the scopes that are open."""

    def make_step(
        self, model: Model, args: Args, kwargs: Kwargs, *names: Any, **options: Any
    ) -> tuple[Forward, list[Array]]:
        """Return the step of a call, and its input arrays. The rest goes to `Forward`."""
        arguments, inputs = split_call(args, kwargs)
        return Forward(model, arguments, *names, **options), inputs

    def call_step(
        self, step: Forward, arrays: list[Any], store: PassStore, output_shapes: Any
    ) -> Sequence[Any]:
        """Call a step inside the framework's autograd. Only a traced call needs the shapes of its results."""

    def outside_traces(self, function: Callable[..., _Result], *args: Any) -> _Result:
        """Call `function` free of the trace, the tapes and the scopes that this thread is in."""
        return in_another_thread(function, *args)

    def as_written(self, function: Callable[..., _Result]) -> Callable[..., _Result]:
        """Return `function` in a form that the framework's compiler does not rewrite."""
        return function
