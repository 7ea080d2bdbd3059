import collections
import dataclasses
import types
from collections.abc import MutableMapping

import numpy as np
import pytest

import bridges as br
from bridges.arrays.trees import MAX_DEPTH
from tests.native import need

torch = need("torch")
X = np.arange(3.0)
Point = collections.namedtuple("Point", "y x")


@dataclasses.dataclass(frozen=True, slots=True)
class Batch:
    z: object
    a: object = dataclasses.field(init=False, default="name")

    def __post_init__(self):
        assert isinstance(self.z, np.ndarray)


class Encoding(collections.UserDict):
    def __init__(self, data, offsets):
        super().__init__(data)
        self.offsets = offsets


@dataclasses.dataclass
class Output(collections.OrderedDict):
    """Both a dataclass and a mapping, as Hugging Face's ModelOutput is."""

    logits: object = None
    loss: object = None

    def __post_init__(self):
        self["logits"] = self.logits


class Store(MutableMapping):
    def __init__(self, *, first):
        self._items = {"z": first, "a": 1}

    __getitem__ = lambda self, key: self._items[key]  # noqa: E731
    __iter__ = lambda self: iter(self._items)  # noqa: E731
    __len__ = lambda self: len(self._items)  # noqa: E731
    __setitem__ = __delitem__ = None


class Rows(list):
    pass


@pytest.mark.parametrize(
    "mapping",
    [
        {"z": X, "a": 1},
        {"z": X, 3: 1},
        collections.OrderedDict(z=X, a=1),
        collections.defaultdict(list, z=X, a=1),
        types.MappingProxyType({"z": X, "a": 1}),
        collections.ChainMap({"z": X, "a": 1}),
        Encoding({"z": X, "a": 1}, offsets=[1]),
        Store(first=X),
    ],
    ids=lambda mapping: type(mapping).__name__,
)
def test_mappings_keep_type_and_order_and_the_source_is_untouched(mapping):
    converted = br.to_torch(mapping)
    assert type(converted) is type(mapping)
    assert list(converted) == list(mapping)
    assert torch.equal(converted["z"], torch.tensor(X))
    assert mapping["z"] is X


def test_other_containers_keep_their_type_and_attributes():
    cache = types.SimpleNamespace(keys=X)
    point, batch, encoding, output, rows, size, other, nothing = br.to_torch(
        (Point(X, 1), Batch(X), Encoding({}, [7]), Output(X), Rows([X]), torch.Size([2]), cache, None)
    )
    assert all(isinstance(x, torch.Tensor) for x in (point.y, batch.z, output.logits, rows[0]))
    assert [type(node) for node in (point, batch, output, rows)] == [Point, Batch, Output, Rows]
    assert (batch.a, encoding.offsets, output.loss, size, nothing) == ("name", [7], None, (2,), None)
    assert output["logits"] is output.logits
    assert other is cache
    assert cache.keys is X


def test_torchs_own_containers():
    packed = torch.nn.utils.rnn.pack_sequence([torch.ones(2, 1)])
    largest, sequence = br.to_numpy((torch.ones(2, 2).max(0), packed))
    assert isinstance(largest.values, np.ndarray)
    assert br.to_torch(sequence).batch_sizes.tolist() == [1, 1]


def test_a_cycle_is_named():
    batch = {"ok": X, "items": [X]}
    batch["items"].append(batch)
    with pytest.raises(br.NestingError, match=r"x\['items'\]\[1\] refers back"):
        br.to_torch(batch)


@pytest.mark.parametrize("wrap", [lambda x: [x], lambda x: Rows([x])])
def test_nesting_works_to_the_stated_depth(wrap):
    nested = X
    for _ in range(MAX_DEPTH):
        nested = wrap(nested)
    converted = br.to_torch(nested)
    for _ in range(MAX_DEPTH):
        converted = converted[0]
    assert isinstance(converted, torch.Tensor)
    with pytest.raises(br.NestingError, match=f"more than {MAX_DEPTH} levels"):
        br.to_torch([[nested]])
