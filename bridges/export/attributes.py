"""Undoes what a model's Python code writes to the model while it is traced, such as a cache of symbolic arrays."""

from collections.abc import Iterable
from typing import Any, Self


class SavedAttributes:
    """On leaving a `with` block, the objects that were saved get their attributes, or their items, back."""

    def __init__(self, objects: Iterable[object] = ()) -> None:
        self._saved: dict[int, tuple[Any, Any]] = {}
        for each in objects:
            self.save(each)

    def save(self, holder: object) -> None:
        table = holder if isinstance(holder, dict | list) else getattr(holder, "__dict__", None)
        if id(table) not in self._saved and isinstance(table, dict | list):
            self._saved[id(table)] = table, dict(table) if isinstance(table, dict) else list(table)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for table, before in self._saved.values():
            if isinstance(before, list):
                if list(map(id, table)) != list(map(id, before)):
                    table[:] = before
                continue
            for name in table.keys() - before.keys():
                del table[name]
            for name, value in before.items():
                if name not in table or table[name] is not value:
                    table[name] = value
