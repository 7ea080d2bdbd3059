"""A Thinc optimizer as a stage's own."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import thinc.api

from bridges.arrays.framework import Array
from bridges.arrays.memory import HostArray
from bridges.autodiff.weights import Weight
from bridges.training.updater import NativeOptimizer

_TABLES = ("mom1", "mom2", "averages", "nr_update", "last_seen")


def _key(weight: Any) -> tuple[int, str]:
    return weight.node.id, weight.name


class ThincOptimizer(NativeOptimizer):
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

    def load(self, weights: Mapping[str, Weight], state: Mapping[str, HostArray]) -> None:
        known = {f"{table}/{name}" for table in _TABLES for name in weights}
        self.check(state, {key: array for key, array in state.items() if key in known})
        for key, array in state.items():
            table, _, name = key.partition("/")
            if (entries := getattr(self.optimizer, table)) is not None:
                entries[_key(weights[name])] = (
                    weights[name].arrays.xp.array(array) if array.ndim else int(array)
                )


def adopt(optimizer: Any) -> NativeOptimizer | None:
    return ThincOptimizer(optimizer) if isinstance(optimizer, thinc.api.Optimizer) else None
