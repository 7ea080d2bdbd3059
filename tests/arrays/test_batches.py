"""Batches as loaders really give them: tables, images, text, ragged sequences and datasets."""

import dataclasses

import numpy as np
import pytest

import bridges as br
from tests import native
from tests.native import ON_HOST, need

torch, pd = need("torch"), need("pandas")


class Column:
    def __array__(self, dtype=None, copy=None):
        return np.arange(3, dtype="float32")


TABLE = {"count": [1, 2], "share": [0.5, 1.5], "flag": [True, False]}
ARRAY_LIKES = {
    "protocol": (Column, [0, 1, 2]),
    "series": (lambda: pd.Series([1.5, 2.5]), [1.5, 2.5]),
    "index": (lambda: pd.Index([3, 4]), [3, 4]),
    "mixed columns": (lambda: pd.DataFrame(TABLE), [[1, 0.5, 1], [2, 1.5, 0]]),
    "nullable columns": (lambda: pd.DataFrame(TABLE).convert_dtypes(), [[1, 0.5, 1], [2, 1.5, 0]]),
    "missing": (lambda: pd.DataFrame({"a": pd.array([1, None]), "b": [2, 3]}), [[1, 2], [np.nan, 3]]),
    "image": (lambda: need("PIL.Image").new("RGB", (2, 1), (1, 2, 3)), [[[1, 2, 3]] * 2]),
    "arrow booleans": (lambda: need("pyarrow").array([True, False]), [True, False]),
}


@pytest.mark.filterwarnings("ignore:Exporting an unversioned")
@pytest.mark.parametrize("target", ON_HOST)
@pytest.mark.parametrize("kind", ARRAY_LIKES)
def test_objects_with_the_array_protocol(kind, target):
    make, expected = ARRAY_LIKES[kind]
    for y in (br.convert(make(), target), br.convert({"x": make()}, target)["x"]):
        assert native.framework_of(y) == target
        np.testing.assert_array_equal(native.read(y), expected)


def test_tables_that_are_no_numbers_are_refused_by_column():
    table = pd.DataFrame(TABLE | {"name": ["a", None]})
    with pytest.raises(br.UnsupportedArrayError, match=r"x\[0\]: the columns \['name'\].*dict\(x\)"):
        br.to_torch([table])
    batch = br.to_torch(dict(table))
    assert (batch["count"].dtype, batch["name"][0]) == (torch.int64, "a")
    with pytest.raises(br.OutOfRangeError, match="column 'id'"):
        br.to_torch(pd.DataFrame({"id": [2**60 + 1], "share": [0.5]}))


def test_a_table_is_shared_only_where_it_lends_its_memory():
    series = pd.Series([1.0, 2.0])
    assert np.shares_memory(br.to_numpy(series, copy=False), series)
    with pytest.raises(br.CopyRequiredError, match="only copies"):
        br.to_numpy(Column(), copy=False)


def test_objects_that_only_happen_to_have_the_protocol():
    class Cache:
        def __array__(self, dtype=None, copy=None):
            raise TypeError("a cache is no array")

    @dataclasses.dataclass
    class Sample(Column):
        pixels: object

    others = [np.poly1d([1, 2]), Cache(), pd.DataFrame]
    assert all(y is x for y, x in zip(br.to_torch(others), others))
    assert isinstance(br.to_torch(Sample(np.ones(2))).pixels, torch.Tensor)
    with pytest.raises(br.UnsupportedArrayError, match="a cache is no array"):
        br.to_torch(Cache())


@pytest.mark.parametrize("target", ["numpy", "torch", "jax", "paddle"])
def test_text_in_a_batch_stays_text(target):
    tf, names = need("tensorflow"), np.array(["ä.png", "b.png"])
    given = {
        "tf": tf.constant(names),
        "numpy": names,
        "one": tf.constant("a"),
        "raw": tf.constant([b"\xff\0"]),
    }
    batch = br.convert(given | {"pixels": tf.ones(2)}, target, dtype="float16")
    assert list(batch["tf"]) == list(batch["numpy"]) == ["ä.png", "b.png"]
    assert (batch["one"], batch["raw"][0], native.dtype_of(batch["pixels"])) == ("a", b"\xff\0", "float16")


def test_lone_text_goes_only_where_it_can_be_held():
    tf = need("tensorflow")
    for text in (
        tf.constant(["ä"]),
        np.array(["ä"]),
        np.array(["ä"], np.dtypes.StringDType()),
        pd.Series(["ä"]),
    ):
        assert br.to_numpy(text).tolist() == ["ä"]
        assert br.to_tensorflow(text).numpy().tolist() == ["ä".encode()]
        for target in ("torch", "jax", "paddle"):
            with pytest.raises(br.UnsupportedArrayError, match=r"strings.*numbers"):
                br.convert(text, target)
        with pytest.raises(br.UnsupportedArrayError, match="strings"):
            br.to_numpy(text, dtype="float32")


@pytest.mark.parametrize(
    ("dtype", "changed"),
    [("bfloat16", "pixels"), ("uint16", "ids"), ("complex64", "phase"), ("bool", "mask")],
)
def test_a_dtype_reaches_only_the_leaves_of_its_kind(dtype, changed):
    batch = {
        "ids": np.array([50257]),
        "pixels": np.ones(1),
        "mask": np.ones(1, bool),
        "phase": np.array([1j]),
    }
    for name, y in br.to_torch(batch, dtype=dtype).items():
        assert native.dtype_of(y) == (dtype if name == changed else batch[name].dtype)
        assert native.read(y).tolist() == batch[name].tolist()


ROWS = [[[1.0, 2.0], [3.0, 4.0]], [], [[5.0, 6.0]]]


def nested(layout):
    return torch.nested.nested_tensor([torch.tensor(row).reshape(-1, 2) for row in ROWS], layout=layout)


RAGGED = {
    "tensorflow": lambda: need("tensorflow").ragged.constant(ROWS, ragged_rank=1),
    "torch jagged": lambda: nested(torch.jagged),
    "torch strided": lambda: nested(torch.strided),
}


def rows_of(x):
    if getattr(x, "is_nested", False):
        return [row.tolist() for row in x.unbind()]
    return [native.read(row).tolist() for row in x.to_list()] if isinstance(x, br.Ragged) else x.to_list()


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("target", ON_HOST)
@pytest.mark.parametrize("kind", RAGGED)
def test_ragged_arrays_cross_as_ragged_and_back(kind, target):
    x, home = RAGGED[kind](), kind.split()[0]
    y = br.convert(x, target, copy=False)
    assert (y is x or target == "tensorflow") if target == home else type(y) is br.Ragged
    back = br.convert({"x": y}, home, dtype="float16")["x"]
    assert rows_of(y) == rows_of(back) == ROWS
    assert not isinstance(back, br.Ragged)
    assert native.dtype_of(back) == "float16"


def test_ragged_arrays_of_several_levels_and_of_text():
    tf = need("tensorflow")
    x = tf.ragged.constant([[[1], [2, 3]], [[]]])
    assert [[part.tolist() for part in row] for row in br.to_torch(x).to_list()] == x.to_list()
    assert br.to_tensorflow(br.to_torch(x)).to_list() == x.to_list()
    assert br.to_torch([tf.strings.split(["a b", "c"])])[0].to_list() == [["a", "b"], ["c"]]
    assert br.to_torch([tf.strings.split(["a b", "c"]).to_sparse()]) == [[["a", "b"], ["c", ""]]]


@pytest.mark.parametrize("target", ["tensorflow", "torch"])
def test_a_ragged_of_ones_own_keeps_its_type_until_asked(target):
    ragged = br.convert(br.Ragged.from_list([np.reshape(row, (-1, 2)) for row in ROWS]), target)
    assert type(ragged) is br.Ragged
    assert rows_of(ragged.to_native()) == ROWS


def test_datasets_and_loaders_are_converted_as_they_are_read():
    read = []

    class Samples(torch.utils.data.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            read.append(index)
            return {"x": np.full(2, index, "float32"), "id": np.int64(index), "name": str(index)}

    batches = br.to_numpy(torch.utils.data.DataLoader(Samples(), batch_size=2), dtype="float16")
    assert (len(batches), read) == (2, [])
    first = next(iter(batches))
    assert (first["x"].dtype, first["id"].dtype, first["name"], read) == (
        "float16",
        "int64",
        ["0", "1"],
        [0, 1],
    )
    assert [batch["id"].tolist() for batch in batches] == [[0, 1], [2, 3]]
    samples = br.to_torch({"train": Samples()})["train"]
    assert samples[3]["x"].tolist() == list(samples)[3]["x"].tolist() == [3, 3]
    assert isinstance(next(br.to_torch(iter(batches)))["x"], torch.Tensor)


def test_a_tensorflow_dataset():
    dataset = need("tensorflow").data.Dataset.from_tensor_slices(([1, 2, 3], ["a", "b", "c"])).batch(2)
    batches = br.to_torch(dataset.filter(lambda *_: True))
    assert [(x.tolist(), text) for x, text in list(batches)] == [([1, 2], ["a", "b"]), ([3], ["c"])]
    assert br.to_tensorflow(dataset) is dataset
