"""Lets `bridges.export` stand in for the hosted models inside a stage that it exports."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from bridges.models.model import Args, Kwargs, Model

StandIn = Callable[[Model, Args, Kwargs], Any]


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
