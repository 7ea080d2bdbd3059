"""Profiler ranges that loaded frameworks offer: whether one is listening, and how to open one by name."""

from collections.abc import Callable
from contextlib import AbstractContextManager

range_makers: list[tuple[Callable[[], bool], Callable[[str], AbstractContextManager[object]]]] = []
