"""An optimizer's options, and the name patterns that give some parameters other ones."""

import math
import re
from collections.abc import Callable, Collection, Mapping
from fnmatch import fnmatchcase
from numbers import Real
from typing import NamedTuple

from bridges.errors import ArgumentError
from bridges.training.rules import Rule

LearningRate = float | Callable[[int], float]
Options = Mapping[str, object]


class Settings(NamedTuple):
    """How one parameter is updated.

    Attributes:
        lr_pattern: The pattern whose learning rate it has, or None for the optimizer's own.
    """

    rule: Rule
    lr_pattern: str | None


class Groups:
    """Combines the options for each parameter. Where patterns overlap, the later one wins, option by option.

    Attributes:
        rates: The learning rate of each pattern that sets one.
    """

    def __init__(
        self, make_rule: Callable[..., Rule], defaults: Options, patterns: Mapping[str, Options] | None
    ) -> None:
        self.make_rule, self.defaults = make_rule, defaults
        self.patterns: dict[str, Options] = {}
        self.rates: dict[str | None, LearningRate] = {}
        self._settings: dict[tuple[str, ...], Settings] = {(): Settings(make_rule(**defaults), None)}
        if patterns is not None and not isinstance(patterns, Mapping):
            raise _malformed(patterns)
        for pattern, options in (patterns or {}).items():
            if not isinstance(pattern, str) or not isinstance(options, Mapping):
                raise _malformed({pattern: options})
            try:
                self._add(pattern, dict(options))
            except ArgumentError as error:
                error.locate(f"groups[{pattern!r}]")
                raise

    def _add(self, pattern: str, options: dict[str, object]) -> None:
        if "lr" in options:
            self.rates[pattern] = check_rate(options.pop("lr"))
        for name in options.keys() - self.defaults.keys():
            raise ArgumentError(f"a group has no option {name!r}. It takes lr, {', '.join(self.defaults)}")
        self.patterns[pattern] = options
        self._combine((pattern,))

    def settings_of(self, name: str) -> Settings:
        return self._combine(tuple(pattern for pattern in self.patterns if fnmatchcase(name, pattern)))

    def _combine(self, patterns: tuple[str, ...]) -> Settings:
        if patterns not in self._settings:
            options, lr_pattern = dict(self.defaults), None
            for pattern in patterns:
                options |= self.patterns[pattern]
                lr_pattern = pattern if pattern in self.rates else lr_pattern
            self._settings[patterns] = Settings(self.make_rule(**options), lr_pattern)
        return self._settings[patterns]

    def check_matches(self, names: Collection[str], unbuilt: Collection[str]) -> None:
        """Raise for a pattern that matches no name, unless it may yet match in a stage with these prefixes."""
        for pattern in self.patterns:
            head = re.split(r"[*?\[]", pattern)[0]
            may_match = any(prefix.startswith(head) or head.startswith(prefix) for prefix in unbuilt)
            if not may_match and not any(fnmatchcase(name, pattern) for name in names):
                raise ArgumentError(
                    f"the pattern {pattern!r} matches none of the parameters that this optimizer updates. It "
                    f"must match a whole name from model.parameters(), such as {list(names)[:4]}"
                )


def check_number(name: str, value: object, below: float | None = math.inf) -> float:
    if not isinstance(value, Real) or not float(value) >= 0 or (below is not None and not value < below):
        limit = "" if below in (None, math.inf) else f" and below {below}"
        raise ArgumentError(f"{name} must be a number from 0 up{limit}, not {value!r}")
    return float(value)


def check_rate(lr: object) -> LearningRate:
    return lr if callable(lr) else check_number("lr", lr)


def _malformed(given: object) -> ArgumentError:
    return ArgumentError(
        f'groups= maps name patterns to options, as in {{"*.bias": {{"weight_decay": 0}}}}, not {given!r}'
    )
