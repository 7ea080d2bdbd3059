"""Tells layers that were frozen on purpose from a model that was put in eval mode as a whole.

NNX and Equinox keep a flag in each dropout or normalisation layer, and none in the model around them.
"""

from collections.abc import Collection


def is_in_eval_as_a_whole(flags: Collection[tuple[type, object]]) -> bool:
    """Whether all flags are set, in more than one class of layer. Each comes with its layer's class."""
    return all(flag is not False for _, flag in flags) and len({cls for cls, flag in flags if flag}) > 1
