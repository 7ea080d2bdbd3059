"""Shows Keras the containers that go into and come out of hosted models.

Keras looks only into built-in containers, and into the classes in its namespace of optree. Its torch backend
uses torch's own registry, which is not ours to change.
"""

import contextlib
import sys
from typing import Any

import keras
import optree

from bridges.arrays import containers, trees

_NAMESPACE = "keras"


def teach_batches() -> None:
    """Lets `fit` and `predict` take what Hugging Face's tokenizers and processors return, as a dict."""
    transformers = sys.modules.get("transformers")
    for name in ("BatchEncoding", "BatchFeature") if transformers else ():
        with contextlib.suppress(ValueError):  # it is known already
            optree.register_pytree_node(getattr(transformers, name), _split, _join, namespace=_NAMESPACE)


def teach_outputs(node: Any) -> None:
    """Lets the functional API take a layer's output, such as a dataclass or a `ModelOutput`."""
    below = trees.children(node)
    if below is not None and not keras.tree.is_nested(node):
        with contextlib.suppress(ValueError):
            containers.register(type(node), _NAMESPACE)
    for child in (below or {}).values():
        teach_outputs(child)


def _split(batch: Any) -> Any:
    keys = tuple(sorted(batch))  # the order in which Keras walks a dict
    return [batch[key] for key in keys], keys, keys


def _join(keys: Any, values: Any) -> Any:
    return dict(zip(keys, values))
