"""Train and eval modes, for frameworks that keep a `training` flag on each module."""

import itertools
import operator
from collections.abc import Callable, Iterable
from typing import Any

_is_training = operator.attrgetter("training")


class Modes:
    """Switches a tree of modules for one call, and back."""

    def __init__(self, root: Any, children: Callable[[Any], Iterable[Any]], base: type) -> None:
        self.root, self.children = root, children
        found = {id(root): root}
        pending = [root]
        while pending:
            new = {id(child): child for child in children(pending.pop()) if id(child) not in found}
            found |= new
            pending += new.values()
        self.modules = list(found.values())
        self.has_own_train = any(type(module).train is not base.train for module in self.modules)  # type: ignore[attr-defined]
        # A module's own `__setattr__` is several times slower than the plain one.
        is_plain = all("training" in vars(module) for module in self.modules)
        self._set = object.__setattr__ if is_plain else setattr

    def switch(self, training: bool) -> Callable[[], None] | None:
        """Returns the function that switches back, if anything changed."""
        if training and self.root.training:  # what is in eval below it was put there on purpose
            return None
        flags = list(map(_is_training, self.modules))
        if not training and not any(flags):
            return None
        before = list(zip(self.modules, flags))
        was_training = self.root.training
        waking = self._in_eval_from_the_root() if training else self.modules
        if self.has_own_train:
            self.root.train() if training else self.root.eval()
            woken = set(map(id, waking))
            self._restore((module, flag) for module, flag in before if id(module) not in woken)
        else:
            self._restore(zip(waking, itertools.repeat(training)))

        def switch_back() -> None:
            if self.has_own_train:
                self.root.train() if was_training else self.root.eval()
            self._restore(before)

        return switch_back

    def _in_eval_from_the_root(self) -> list[Any]:
        found, pending = {}, [self.root]
        while pending:
            module = pending.pop()
            if not module.training and id(module) not in found:
                found[id(module)] = module
                pending += self.children(module)
        return list(found.values())

    def _restore(self, flags: Iterable[tuple[Any, bool]]) -> None:
        for module, flag in flags:
            self._set(module, "training", flag)
