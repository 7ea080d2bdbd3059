"""What a function's compiled code says about the names that it can reach."""

import dis
import functools
import re
import types
from typing import NamedTuple

_GLOBAL_OPERATIONS = ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME")
_STORES = ("STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "DELETE_GLOBAL")
_ITEM_STORES = ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE")
_IN_PLACE = re.compile(
    r"[-+*/|]=|append(left)?|extend|insert|pop(left|item)?|remove|clear|update|setdefault|fill|copyto|shuffle|out"
)
_BY_STRING = ("getattr", "hasattr", "setattr", "delattr")
_ALL_AT_ONCE = frozenset({"vars", "globals", "eval", "exec", "__dict__", "attrgetter", "__getattribute__"})
# These operations follow `getattr` when its second argument is a literal, as in getattr(a.b, "c", None).
_LITERAL_NAME = re.compile(r"(PUSH_NULL )?LOAD_\w+ (LOAD_ATTR )*LOAD_CONST (LOAD_CONST )?(PRE)?CALL")


class Names(NamedTuple):
    """The names in one function.

    Attributes:
        mentioned: Every name that it may use as an attribute or a global.
        computes_names: Whether it may use others too, as `getattr(self, kind)` does.
        stored: The names that it assigns to. As in `Place.changes`, "" stands for the items of a container.
    """

    mentioned: frozenset[str]
    globals: frozenset[str]
    imports: tuple[tuple[str, int], ...]  # Each is a module's name and the number of dots before it.
    computes_names: bool
    stored: frozenset[str]


@functools.lru_cache(4096)
def names_in(code: types.CodeType) -> Names:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    literals = [item for c in code.co_consts for item in (c if isinstance(c, tuple | frozenset) else (c,))]
    mentioned = frozenset([*code.co_names, *(text for text in literals if isinstance(text, str))])
    computes_names = not _ALL_AT_ONCE.isdisjoint(code.co_names) or any(
        not _LITERAL_NAME.match(" ".join(following.opname for following in steps[index + 1 : index + 12]))
        for index, step in enumerate(steps)
        if step.opname == "LOAD_GLOBAL" and step.argval in _BY_STRING
    )
    stored = {step.argval for step in steps if step.opname in _STORES}
    stored |= {
        "cell_contents" for step in steps if step.opname == "STORE_DEREF" and step.argval in code.co_freevars
    }
    stored |= {"" for step in steps if step.opname in _ITEM_STORES}
    operators = [step.argrepr for step in steps if step.opname == "BINARY_OP"]
    stored |= {"" for word in (*mentioned, *operators) if _IN_PLACE.fullmatch(word)}
    if not {"setattr", "delattr", "__setattr__", "__dict__"}.isdisjoint(code.co_names):
        stored |= mentioned
    return Names(
        mentioned,
        frozenset(step.argval for step in steps if step.opname in _GLOBAL_OPERATIONS),
        tuple((s.argval, steps[i - 2].argval) for i, s in enumerate(steps) if s.opname == "IMPORT_NAME"),
        computes_names,
        frozenset(stored),
    )
