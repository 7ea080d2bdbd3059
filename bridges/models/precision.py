"""Mixed precision: outputs leave a stage as float32, and float16 gradients are scaled inside it."""

import math
from collections.abc import Sequence

import numpy as np

from bridges.arrays.dtypes import FLOAT32, DType, parse_dtype
from bridges.arrays.framework import Array
from bridges.autodiff.tape import Gradients, Pullback
from bridges.autodiff.values import Value
from bridges.errors import ArgumentError

START_SCALE, MAX_SCALE, BACK_OFF, GROWTH_INTERVAL = 2.0**15, 2.0**24, 16, 2000


def parse_precision(precision: object) -> str | None:
    if precision is None or precision is False:
        return None
    name = None if precision is True else parse_dtype(precision).name
    if name not in ("bfloat16", "float16"):
        raise ArgumentError(f"mixed_precision must be 'bfloat16', 'float16' or None, not {precision!r}")
    return name


class LossScale:
    """The factor that keeps small float16 gradients from rounding to zero."""

    def __init__(self) -> None:
        self.scale, self.clean_passes = START_SCALE, 0

    def succeed(self, scale: float) -> None:
        self.clean_passes = self.clean_passes + 1 if scale == self.scale else 0
        self.scale = scale
        if self.clean_passes >= GROWTH_INTERVAL:
            self.scale, self.clean_passes = min(2 * scale, MAX_SCALE), 0


class WidenedPullback(Pullback):
    """Takes float32 gradients for outputs that were computed in half precision.

    The scale is undone before the gradients leave, so nothing else ever sees it. If the scale itself
    causes an overflow, the pass is repeated with a smaller one.
    """

    def __init__(self, inner: Pullback, dtypes: list[DType | None], loss_scale: LossScale | None) -> None:
        self.inner, self.dtypes, self.loss_scale = inner, dtypes, loss_scale
        self.arrays, self.keeps, self.trusting = inner.arrays, inner.keeps, inner.trusting

    def __call__(self, cotangents: Gradients, wanted: Sequence[bool], retain: bool) -> Gradients:
        if self.loss_scale is None:
            return self.inner(self._narrow(cotangents), wanted, retain)
        scale = self.loss_scale.scale
        while True:
            scaled = [None if array is None else array * scale for array in cotangents]
            gradients = self.inner(self._narrow(scaled), wanted, True)
            if all(self._is_finite(array) for array in gradients if array is not None):
                self.loss_scale.succeed(scale)
                break
            if scale == 1:  # The data itself overflows, and the optimizer skips the step.
                break
            scale = max(scale / BACK_OFF, 1.0)
        return [None if array is None else array * (1 / scale) for array in gradients]

    def store(self, cotangents: Gradients, wanted: Sequence[bool], retain: bool) -> Gradients:
        if self.loss_scale is None:
            return self.inner.store(self._narrow(cotangents), wanted, retain)
        return self(cotangents, wanted, retain)

    def check(self) -> None:
        self.inner.check()

    def nbytes(self) -> int:
        return self.inner.nbytes()

    def is_fresh(self, gradient: Array) -> bool:
        return self.inner.is_fresh(gradient)

    def _narrow(self, cotangents: Gradients) -> Gradients:
        values = [None if array is None else Value(array, self.arrays) for array in cotangents]
        return [
            value and value.to(value.arrays, value.device, dtype, checked=False)
            for value, dtype in zip(values, self.dtypes)
        ]

    def _is_finite(self, array: Array) -> bool:
        with np.errstate(all="ignore"):
            return math.isfinite(abs(self.arrays.xp.sum(array * 0)))


def widen(leaves: list[object], precision: str) -> list[DType | None]:
    """Make half-precision outputs float32, in place. Returns the dtypes that they had."""
    dtypes = [leaf.dtype if isinstance(leaf, Value) else None for leaf in leaves]
    for leaf, dtype in zip(leaves, dtypes):
        if isinstance(leaf, Value) and dtype is not None and dtype.name == precision:
            leaf.array = leaf.to(leaf.arrays, leaf.device, FLOAT32)
            leaf.dtype, leaf.fresh = FLOAT32, leaf.arrays.mutable
    return dtypes
