"""Lets `bridges.export` stand in for the hosted models inside a stage that it exports."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Protocol

from bridges.arrays.framework import Array
from bridges.models.model import Args, Kwargs, Model


class StandIn(Protocol):
    def __call__(
        self,
        model: Model,
        args: Args,
        kwargs: Kwargs,
        *,
        has_masks: bool = ...,
        weights: Mapping[str, Array] = ...,
    ) -> Any:
        """Return the outputs of a hosted model, in the host's framework.

        Args:
            has_masks: Whether arrays that have a mask come and go as `Masked` pairs.
            weights: The values that the host gives the model in place of its own.
        """


class _Export(threading.local):
    stand_in: StandIn | None = None


# While `EXPORT.stand_in` is set, a host returns `EXPORT.stand_in(model, args, kwargs)` and does nothing else.
EXPORT = _Export()


@contextmanager
def standing_in(stand_in: StandIn | None) -> Iterator[None]:
    """Send the calls of all hosts on this thread to `stand_in`. With None, they run as usual."""
    before, EXPORT.stand_in = EXPORT.stand_in, stand_in
    try:
        yield
    finally:
        EXPORT.stand_in = before
