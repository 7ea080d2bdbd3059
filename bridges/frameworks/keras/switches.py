"""Weights that a Keras variable can freeze. This module imports no framework."""

import functools
import operator
from typing import Any

from bridges.arrays.dtypes import is_differentiable
from bridges.autodiff.weights import Weight
from bridges.frameworks.keras import internals


class SwitchedWeight(Weight):
    """Reads `trainable`, which every training call asks of every parameter, with no Python call."""

    trainable = property(operator.methodcaller("_is_trainable"))

    def __init__(self, holder: Any, is_parameter: bool = True) -> None:
        super().__init__(holder)
        self.is_parameter = is_parameter
        self.switch = None

    def _set_switch(self, switch: Any) -> None:
        """Follow `switch` from now on. `is_parameter` has to be set first."""
        self._switch = switch
        can_train = self.is_parameter and is_differentiable(self.dtype)
        if can_train and switch is not None:
            self._is_trainable = functools.partial(internals.field_reader([switch], "trainable"), switch)
        else:
            self._is_trainable = functools.partial(bool, can_train)

    switch = property(operator.attrgetter("_switch"), _set_switch)
