"""A Thinc optimizer as a stage's own."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import thinc.api

from bridges.arrays.framework import Array
from bridges.autodiff.weights import Weight
from bridges.training.entries import Entry
from bridges.training.natives import NativeOptimizer, check_shapes

_TABLES = ("mom1", "mom2", "averages", "nr_update", "last_seen")


def _key(weight: Any) -> tuple[int, str]:
    return weight.node.id, weight.name


class ThincOptimizer(NativeOptimizer):
    def __init__(self, optimizer: thinc.api.Optimizer) -> None:
        self.optimizer = optimizer

    def step(self, weights: Mapping[str, Weight]) -> None:
        for weight in weights.values():
            if weight.gradient is not None:
                weight.bind(self.optimizer(_key(weight), weight.read(), weight.gradient.copy())[0])

    def state(self, weights: Mapping[str, Weight]) -> dict[str, Array]:
        return {
            f"{table}/{name}": np.array(held) if isinstance(held, int) else held
            for table in _TABLES
            for name, weight in weights.items()
            if (held := (getattr(self.optimizer, table) or {}).get(_key(weight))) is not None
        }

    def plan_load(self, weights: Mapping[str, Weight], state: Mapping[str, Entry]) -> Callable[[], None]:
        known = {f"{table}/{name}": (table, weight) for table in _TABLES for name, weight in weights.items()}
        check_shapes(state, {key: stored.shape for key, stored in state.items() if key in known})

        def load() -> None:
            for key, (table, weight) in known.items():
                if (entries := getattr(self.optimizer, table)) is not None:
                    entries.pop(_key(weight), None)
                    if key in state:
                        array = state[key].read()
                        entries[_key(weight)] = weight.arrays.xp.asarray(array) if array.ndim else int(array)

        return load


def adopt(optimizer: object) -> NativeOptimizer | None:
    return ThincOptimizer(optimizer) if isinstance(optimizer, thinc.api.Optimizer) else None
