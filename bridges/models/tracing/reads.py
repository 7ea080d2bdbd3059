"""Everything that the Python code of a trace could have read.

The walk starts at the model, and at the globals of each function of the user's that runs. It records what
each place holds before that function can write to it. Whole objects are watched, since a library may read any
attribute. Modules are too large for that, so only the names that the user's code mentions are followed.
"""

import enum
import functools
import gc
import importlib.util
import sys
import types
import weakref
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np

from bridges.arrays.registry import arrays_of
from bridges.models.tracing.bytecode import names_in
from bridges.models.tracing.contents import BUFFERS, Buffer, RandomState, is_generator
from bridges.models.tracing.origins import Origin, is_plain_namespace, origin_of
from bridges.models.tracing.places import (
    CONTAINERS,
    MISSING,
    PLAIN,
    Attributes,
    Entry,
    Items,
    Place,
    are_plain,
    namespace_of,
    storage_of,
)
from bridges.models.tracing.watched import WatchedGuest

# Comparing this much takes longer than any eager call would lose, so it is not even copied.
_HOPELESS_BYTES = 2**28
# Python and the libraries rewrite these when they like.
_CLASS_CACHES = ("__slotnames__", "__annotations__", "__dataclass_fields__", "_abc_impl")
# A use of these shows as a call, which the watcher sees, or changes no result.
_HARMLESS = ("Random", "lock", "RLock")

_IMMUTABLE_TYPE = 1 << 8  # Only classes that are written in C have this flag.


class Reach(enum.IntEnum):
    """How directly an object is reached."""

    INTERNAL = 0  # Through a library's own structures, which only the library changes.
    HELD = 1  # Through an attribute that none of the user's running code mentions.
    NAMED = 2


class Step(NamedTuple):
    """An object to visit. It is `captured` if the way to it leads through a closure or a global."""

    node: Any
    label: str
    reach: Reach
    captured: bool


class Reads:
    """The places, buffers and generators that a trace depends on.

    Attributes:
        obstacle: What the trace reads that cannot be watched, if anything.
        mentioned: The names in the user's code that has run, and that code itself.
        stored: The names that this code plainly assigns to.
        labels: For the id of each object that this code can name, what messages call it.
    """

    def __init__(self, guest: WatchedGuest, engine: str, roots: Iterable[object]) -> None:
        self.guest, self.engine = guest, engine
        self.places: dict[Hashable, Place] = {}
        self.buffers: dict[int, Buffer] = {}
        self.generators: dict[int, RandomState] = {}
        self.nbytes = 0
        self.obstacle: str | None = None
        self.mentioned: set[Hashable] = set()
        self.stored: set[str] = set()
        self.labels: dict[int, str] = {}
        self.computes_names = False
        holders = (h for w in guest.known_weights.values() for h in (getattr(w, "holder", None), w.switch))
        self._weights = set(map(id, holders))
        self._seen: dict[tuple[int, bool], Step] = {}
        self._unmentioned: defaultdict[Hashable, list[Step]] = defaultdict(list)
        self._namespaces: list[tuple[dict[str, Any], bool]] = []  # Each with whether it is the user's.
        self._book_keeping: list[dict[str, Any]] = []
        self._functions: defaultdict[types.CodeType, list[types.FunctionType]] = defaultdict(list)
        self._entered: set[tuple[types.CodeType, int]] = set()
        self._nested: set[types.CodeType] = set()
        self._imports: set[str] = set()
        self._module_count = len(sys.modules)
        self._pending = [Step(root, "the model", Reach.NAMED, False) for root in roots]
        self._walk()

    def enter(self, frame: types.FrameType) -> None:
        """Take in what a function of the user's can reach, just before it runs."""
        code = frame.f_code
        if (code, id(frame.f_globals)) not in self._entered:
            self._entered.add((code, id(frame.f_globals)))
            self._take_code(code, frame.f_globals)
        if code.co_freevars and code not in self._nested:
            self._find_closure(frame)
        self._walk()

    def take_new_modules(self) -> None:
        """Take in what has just been imported, which may be a package's lazy attribute."""
        if self._module_count != len(sys.modules):
            self._module_count = len(sys.modules)
            for namespace, is_users in self._namespaces:
                self._take_names(namespace, is_users, self.mentioned)
            self._take_imports()

    def _take_imports(self) -> None:
        for name in self._imports & sys.modules.keys():
            self._imports.remove(name)
            self._pending.append(Step(sys.modules[name], name, Reach.NAMED, True))
        self._walk()

    def _take_code(self, code: types.CodeType, scope: dict[str, Any]) -> None:
        names = names_in(code)
        self._nested.update(inner for inner in code.co_consts if isinstance(inner, types.CodeType))
        new: set[Hashable] = {*names.mentioned, code} - self.mentioned
        self.mentioned |= new
        self.stored |= names.stored
        starts_computing = names.computes_names and not self.computes_names
        self.computes_names |= names.computes_names
        for name in list(self._unmentioned):
            if name in new or (starts_computing and isinstance(name, str)):
                self._pending += self._unmentioned.pop(name)
        for namespace, is_users in self._namespaces:
            self._take_names(namespace, is_users, self.mentioned if starts_computing else new)
        for name in new.intersection(self.guest.ignored):
            for namespace in self._book_keeping:
                self._take_entry(namespace, str(name))
        for name in names.globals:
            self._take_entry(scope, name)
        if not names.globals.isdisjoint(("globals", "eval", "exec")):
            self._open_namespace(scope, True)
        for name, dots in names.imports:
            if dots and scope.get("__package__"):
                name = importlib.util.resolve_name("." * dots + name, scope["__package__"])
            self._imports |= {name, name.partition(".")[0]}
        self._take_imports()

    def _find_closure(self, frame: types.FrameType) -> None:
        """Find a running closure that the walk has not met, such as one in a library's registry."""
        code, values = frame.f_code, frame.f_locals
        for function in self._functions[code]:
            cells = zip(code.co_freevars, function.__closure__ or ())
            if all(
                values.get(name, MISSING) is [*gc.get_referents(cell), MISSING][0] for name, cell in cells
            ):
                return
        # A frame does not tell its function, so this searches the whole heap.
        for holder in gc.get_referrers(code):
            if isinstance(holder, types.FunctionType):
                self._pending.append(Step(holder, code.co_name, Reach.NAMED, True))

    # The walk

    def _walk(self) -> None:
        while self._pending:
            step = self._pending.pop()
            if type(step.node) in PLAIN:
                continue
            key = id(step.node), step.captured and self.guest.runs_on_a_replica
            if key not in self._seen or self._seen[key].reach < step.reach:
                self._seen[key] = step
                if step.reach is Reach.NAMED:
                    self.labels[id(step.node)] = step.label
                self._visit(step)

    def _follow(self, step: Step, nodes: Iterable[object], reach: Reach | None = None) -> None:
        reach = step.reach if reach is None else reach
        self._pending += [Step(node, step.label, reach, step.captured) for node in nodes]

    def _follow_name(self, name: Hashable, step: Step) -> None:
        """Follow an attribute now, and again as a named one when some code mentions `name`."""
        if type(step.node) in PLAIN:
            return
        if self.is_mentioned(name):
            self._pending.append(step._replace(reach=Reach.NAMED))
        else:
            self._pending.append(step)
            self._unmentioned[name].append(step._replace(reach=Reach.NAMED))

    def is_mentioned(self, name: Hashable) -> bool:
        return name in self.mentioned or (self.computes_names and isinstance(name, str))

    def _origin(self, thing: Any) -> Origin:
        module = thing.__globals__.get("__name__") if type(thing) is types.FunctionType else thing.__module__
        return origin_of(module if isinstance(module, str) else None, self.engine)

    def _visit(self, step: Step) -> None:
        node, cls = step.node, type(step.node)
        if id(node) in self._weights and not (step.captured and self.guest.runs_on_a_replica):
            for name in self.guest.weight_settings:  # Its value is an argument of the trace.
                if name in namespace_of(node):
                    self._take_entry(namespace_of(node), name, Reach.HELD)
                else:
                    self._follow(step, [getattr(node, name, None)], Reach.HELD)
        elif cls is types.FunctionType:
            self._visit_function(step)
        elif issubclass(cls, types.MethodType | types.BuiltinFunctionType | types.MethodWrapperType):
            if not isinstance(node.__self__, types.ModuleType):
                self._follow(step, [node.__self__, getattr(node, "__func__", None)])
        elif "cython_function" in cls.__name__:  # Its calls are invisible.
            if self._origin(node) not in (Origin.ENGINE, Origin.LIBRARY):
                self._refuse(step)
        elif issubclass(cls, functools.partial):
            self._follow(step, [node.func, node.args, node.keywords], Reach.NAMED)
            if type(node.func) is types.BuiltinFunctionType and self._origin(node.func) is Origin.SYSTEM:
                self._refuse(step)  # The watcher does not see one C function call another.
        elif issubclass(cls, types.ModuleType):
            self._open_namespace(
                vars(node), origin_of(vars(node).get("__name__"), self.engine) is Origin.USER
            )
        elif issubclass(cls, type):
            self._visit_class(step)
        elif issubclass(cls, BUFFERS):
            self._visit_buffer(step)
        elif is_generator(cls):
            if id(node) not in self.generators:
                self.generators[id(node)] = RandomState(node)
        elif issubclass(cls, CONTAINERS) or (
            self._origin(cls) is Origin.ENGINE and isinstance(node, CONTAINERS)
        ):
            self._visit_container(step)
        else:
            self._visit_object(step)

    def _visit_function(self, step: Step) -> None:
        function = step.node
        cells = function.__closure__ or ()
        if self._origin(function) is not Origin.USER:  # A library's decorator may hold the user's function.
            self._follow(step._replace(captured=True), filter(callable, gc.get_referents(*cells)), Reach.HELD)
            return
        code = function.__code__
        self._functions[code].append(function)
        self._take_attributes(step._replace(captured=True))
        for default in (function.__defaults__, function.__kwdefaults__):
            self._follow_name(code, Step(default, f"a default of {code.co_name}", Reach.HELD, True))
        for name, cell in zip(code.co_freevars, cells):
            self._follow_name(code, Step(cell, name, Reach.HELD, True))

    def _visit_class(self, step: Step) -> None:
        if self._origin(step.node) is Origin.USER:
            self._follow(step, [*step.node.__bases__, type(step.node)], Reach.HELD)
            self._take_attributes(step._replace(captured=True), _CLASS_CACHES)

    def _visit_buffer(self, step: Step) -> None:
        node = step.node
        if id(node) not in self.buffers:
            self.nbytes += np.asarray(node).nbytes
            if self.nbytes > _HOPELESS_BYTES:
                self.obstacle = f"comparing `{step.label}` at each call would cost more than compiling gains"
                return
            self.buffers[id(node)] = Buffer(node)
        if (objects := self.buffers[id(node)].objects) is not None:
            self._follow(step, objects.flat)
        if namespace_of(node):
            self._take_attributes(step)

    def _visit_container(self, step: Step) -> None:
        storage = storage_of(step.node)
        place = self.places.get((id(storage), Items)) or Items(storage)
        if step.reach is not Reach.INTERNAL and not isinstance(storage, tuple | frozenset):
            self.places[id(storage), Items] = place
        if not are_plain(place.before):
            self._follow(step, place.before)
        if self._origin(type(step.node)) is Origin.USER:
            self._take_attributes(step)

    def _visit_object(self, step: Step) -> None:
        node, cls = step.node, type(step.node)
        origin = self._origin(cls)
        if cls is types.CellType:
            self._follow(step, self._place(node).before.values())
        elif _hides_state(cls, self.engine):  # type: ignore[arg-type]
            self._refuse(step)
        elif origin is Origin.USER or is_plain_namespace(cls) or self.guest.is_part(node):
            is_derived = any(self._origin(base) not in (Origin.USER, Origin.PURE) for base in cls.__mro__)
            self._take_attributes(step, self.guest.ignored if is_derived else ())
        elif origin is Origin.SYSTEM:
            self._open_namespace(namespace_of(node), False)
        elif origin in (Origin.ENGINE, Origin.BRIDGES):
            if callable(node):  # A compiled function, or one with a custom gradient, holds the user's.
                self._follow(step, filter(callable, namespace_of(node).values()), Reach.HELD)
        elif origin is Origin.PURE and _is_written_in_c(cls):
            self._follow(step, [node()] if issubclass(cls, weakref.ref) else _wrapped_by(node))
        elif step.reach is Reach.NAMED or (step.reach is Reach.HELD and arrays_of(node)):
            self._take_attributes(step, self.guest.ignored)
        else:
            self._follow(step, Attributes(node, self.guest.ignored).before.values(), Reach.INTERNAL)

    def _refuse(self, step: Step) -> None:
        if step.reach is Reach.NAMED:
            self.obstacle = f"it uses `{step.label}`, a {type(step.node).__name__} that cannot be watched"

    # Recording places

    def _place(self, node: object, ignored: Collection[str] = ()) -> Place:
        if (id(node), Attributes) not in self.places:
            self.places[id(node), Attributes] = Attributes(node, ignored)
        return self.places[id(node), Attributes]

    def _take_attributes(self, step: Step, ignored: Collection[str] = ()) -> None:
        is_class = isinstance(step.node, type)
        for name, value in self._place(step.node, ignored).before.items():
            if name == "__class__":
                self._pending.append(Step(value, step.label, Reach.HELD, True))
            elif not (is_class and name.startswith("__")) or callable(value):
                self._follow_name(name, Step(value, name, Reach.HELD, step.captured))
        if ignored and not is_class:  # A library's book-keeping matters once the user's code mentions it.
            self._book_keeping.append(namespace_of(step.node))
            for name in self.mentioned.intersection(ignored):
                self._take_entry(namespace_of(step.node), str(name))

    def _open_namespace(self, namespace: dict[str, Any], is_users: bool) -> None:
        self._namespaces.append((namespace, is_users))
        self._take_names(namespace, is_users, self.mentioned)

    def _take_names(self, namespace: dict[str, Any], is_users: bool, names: set[Hashable]) -> None:
        # A name that the user's module lacks today may be there tomorrow.
        for name in names if is_users else names & namespace.keys():
            if isinstance(name, str) and name.isidentifier():
                self._take_entry(namespace, name)
        if is_users and self.computes_names:
            for name, value in list(namespace.items()):
                if not name.startswith("__") and not isinstance(value, types.ModuleType):
                    self._take_entry(namespace, name)

    def _take_entry(self, namespace: dict[str, Any], name: str, reach: Reach = Reach.NAMED) -> None:
        if (id(namespace), name) not in self.places:
            entry = self.places[id(namespace), name] = Entry(namespace, name)
            self._pending.append(Step(entry.before, name, reach, True))


def _is_written_in_c(cls: type) -> bool:
    return any(map(_is_extension_type, cls.__mro__[:-1]))


def _is_extension_type(cls: type) -> bool:
    names = vars(cls)
    return isinstance(names.get("__new__"), types.BuiltinFunctionType) or bool(
        cls.__flags__ & _IMMUTABLE_TYPE
    )


def _wrapped_by(node: object) -> list[object]:
    """Return what a property, a cache or a view holds. The globals of a frame or a type are not that."""
    return [] if isinstance(node, types.FrameType | types.TracebackType) else gc.get_referents(node)


@functools.lru_cache(1024)
def _hides_state(cls: type, engine: str) -> bool:
    """Whether instances can change with no Python object changing, as files and iterators do."""
    for base in cls.__mro__:
        origin = origin_of(base.__module__, engine)
        if origin is Origin.FOREIGN:
            return True
        is_suspect = origin in (Origin.USER, Origin.SYSTEM) or "__next__" in vars(base)
        if is_suspect and _is_extension_type(base) and base.__name__ not in _HARMLESS:
            return True
    return False
