"""Paddle's layers are pickled as they are."""

import copy
from collections import defaultdict
from typing import Any

from bridges.models.guest import Guest
from bridges.models.pickling import Packing


class PaddlePacking(Packing):
    def optimizer(self, optimizer: Any, guest: Guest, packed_owner: object) -> object:
        """Leave out what refers to Paddle's programs. Pickle refuses it, and the next step makes it again."""
        bare = copy.copy(optimizer)
        bare.helper, bare._learning_rate_map = None, {}
        bare._accumulators = defaultdict(dict, optimizer._accumulators)  # Its factory is a lambda.
        return bare


PACKING = PaddlePacking()
