"""`seed`, and the generators that live inside models."""

import itertools
import math
from collections.abc import Hashable, Iterable, Iterator

import numpy as np

from bridges.arrays.crossing import from_host
from bridges.arrays.registry import arrays_pieces, loaded_frameworks
from bridges.autodiff.weights import Weight
from bridges.errors import ArgumentError

# Shims compare `epoch` with the one that they last saw, and reseed their own generators if it has moved.
epoch = 0
_source: "np.random.Generator | None" = None


def seed(number: int) -> None:
    """Seed every framework that is loaded, and the generators inside wrapped models."""
    global epoch, _source
    if not isinstance(number, int | np.integer) or not 0 <= number < 2**32:
        raise ArgumentError(f"a seed is a whole number from 0 to 2**32 - 1, not {number!r}")
    for arrays in arrays_pieces(loaded_frameworks()):
        arrays.seed(int(number))
    epoch, _source = epoch + 1, np.random.default_rng(number)


def source() -> "np.random.Generator":
    return _source or np.random.default_rng()


def draw_states(weights: Iterable[Weight], random: "np.random.Generator") -> dict[Weight, object]:
    """Return new values for the generator states among `weights`."""
    seeds = [weight for weight in weights if weight.is_seed]
    shapes = [weight.shape for weight in seeds]
    ends = list(itertools.accumulate(map(math.prod, shapes), initial=0))
    numbers = random.integers(2**30, size=ends[-1])  # Each draw takes long, however few numbers it gives.
    return {
        weight: from_host(
            numbers[start:end].reshape(shape).astype(weight.dtype), weight.arrays, weight.device
        )
        for weight, shape, start, end in zip(seeds, shapes, ends, ends[1:])
    }


def seeds_from(key: Hashable) -> Iterator[int]:
    """Yield one seed for each stage of a pass in turn. The key is made of integers."""
    return (hash((key, stage)) % 2**31 for stage in itertools.count())
