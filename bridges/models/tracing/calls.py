"""Sees every call that a trace makes on its thread, and stops it before one that a replay would miss."""

import contextlib
import gc
import random
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

from bridges.models.tracing.origins import Origin, origin_of
from bridges.models.tracing.reads import Reads

_WITH_EFFECTS = ("print", "input", "breakpoint")
_FILE_READERS = ("open", "fromfile")
_GLOBAL_GENERATOR = random.random.__self__  # type: ignore[attr-defined]


class Stop(BaseException):
    """Ends a trace. It is no `Exception`, so that the model's and the framework's handlers let it pass."""


class CallObserver:
    """Tells `reads` about each function of the user's that starts.

    Attributes:
        ran_user_code: False while only the frameworks' own code has run.
        count: How many Python calls were made. It is a measure of what an eager call costs.
        can_stop: False lets the code run to its end, whatever it does.
        random_state: The state of Python's generator before such code first drew from it.
    """

    def __init__(self, reads: Reads) -> None:
        self.reads, self.engine = reads, reads.engine
        self.ran_user_code = False
        self.count = 0
        self.can_stop = True
        self.random_state: tuple[Any, ...] | None = None
        self._skipped: object = None  # The frame or the garbage collection whose calls are not the model's.
        self._thread = 0

    @contextlib.contextmanager
    def observing(self) -> Iterator[None]:
        """Install the hook. Debuggers and coverage tools use another, and a profiler gets its own back."""
        previous: Any = sys.getprofile()
        self._skipped, self._thread = None, threading.get_ident()
        gc.callbacks.insert(0, self._on_collection_start)
        gc.callbacks.append(self._on_collection_stop)
        try:
            sys.setprofile(self._hook(previous if callable(previous) else None))
            yield
        finally:
            sys.setprofile(previous if callable(previous) else None)
            if previous is not None and not callable(previous):
                previous.enable()  # This is cProfile, which installs itself.
            gc.callbacks.remove(self._on_collection_start)
            gc.callbacks.remove(self._on_collection_stop)

    def stop(self, reason: str) -> None:
        self.reads.obstacle = reason
        if self.can_stop:
            raise Stop

    def _on_draw(self) -> None:
        self.stop("it draws Python's random numbers")
        self.random_state = self.random_state or random.getstate()

    def _on_collection_start(self, phase: str, details: object) -> None:
        if phase == "start" and self._skipped is None and threading.get_ident() == self._thread:
            self._skipped = gc

    def _on_collection_stop(self, phase: str, details: object) -> None:
        if phase == "stop" and self._skipped is gc:
            self._skipped = None

    def _hook(self, previous: Callable[..., object] | None) -> Callable[[types.FrameType, str, Any], None]:
        # The hook runs for each of the framework's calls too, so the usual case takes one look-up.
        usual: set[object] = set()

        def hook(frame: types.FrameType, event: str, argument: Any) -> None:
            if previous is not None:
                previous(frame, event, argument)
            if self._skipped is not None:
                if self._skipped is frame and event == "return":
                    self._skipped = None
                    self.reads.take_new_modules()
            elif event == "call":
                self.count += 1
                if (module := frame.f_globals.get("__name__")) not in usual:
                    origin = origin_of(module, self.engine)
                    if origin not in (Origin.ENGINE, Origin.LIBRARY):
                        self._on_call(frame, origin)
                    elif not str(module).startswith("numpy."):
                        usual.add(module)
            elif event == "c_call" and (module := frame.f_globals.get("__name__")) not in usual:
                if origin_of(module, self.engine) is Origin.USER:
                    self._on_c_call(argument)
                elif argument.__name__ in _FILE_READERS and str(module).startswith("numpy."):
                    self.stop("it reads a file")

        return hook

    def _is_called_by_user(self, frame: types.FrameType) -> bool:
        """Look past the pure parts of the standard library, as from `os.environ.get` to `__getitem__`."""
        while frame.f_back is not None:
            frame = frame.f_back
            if (origin := origin_of(frame.f_globals.get("__name__"), self.engine)) is not Origin.PURE:
                return origin is Origin.USER
        return False

    def _on_call(self, frame: types.FrameType, origin: Origin) -> None:
        module, name = str(frame.f_globals.get("__name__")), frame.f_code.co_qualname
        if name.endswith("__del__") or module.startswith(("importlib", "_frozen_importlib", "warnings")):
            self._skipped = frame
        elif origin is Origin.USER:
            self.ran_user_code = True
            self.reads.enter(frame)
            if self.reads.obstacle is not None:
                self.stop(self.reads.obstacle)
        elif origin is not Origin.PURE:
            is_users = self._is_called_by_user(frame)
            if module == "random" and (is_users or frame.f_locals.get("self") is _GLOBAL_GENERATOR):
                self._on_draw()
            if is_users and module != __name__ and name != "RLock":  # A new NumPy generator makes a lock.
                self.stop(f"it calls {module}.{name}")
            if origin is not Origin.BRIDGES:
                self._skipped = frame  # The framework is logging, say, which may run the user's handlers.

    def _on_c_call(self, function: Any) -> None:
        name, owner, module = function.__name__, function.__self__, function.__module__
        if module is None:
            bases = (*owner.__mro__, type) if isinstance(owner, type) else type(owner).__mro__
            module = next((base.__module__ for base in bases if name in vars(base)), "builtins")
        if module == "_random":
            self._on_draw()
        is_pure = origin_of(module, self.engine) in (Origin.ENGINE, Origin.LIBRARY, Origin.PURE)
        if not is_pure or name in _FILE_READERS or (module == "builtins" and name in _WITH_EFFECTS):
            self.stop(f"it calls {name}" if module == "builtins" else f"it calls {module}.{name}")
