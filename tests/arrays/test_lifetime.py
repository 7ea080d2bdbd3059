import contextlib
import gc
import itertools
import sys
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import bridges as br
from tests import native
from tests.native import ON_HOST, resident


@pytest.mark.parametrize(("source", "target", "device"), native.pairs())
@pytest.mark.parametrize("copy", [None, False])
def test_a_result_outlives_its_source(source, target, device, copy):
    native.need(target)
    values = np.arange(2**16, dtype="float32")
    y = br.convert(native.make(source, values, device), target, copy=copy)
    litter = [native.make(source, -values, device) for _ in range(4)]
    np.testing.assert_array_equal(native.read(y), values)
    del litter


@pytest.mark.parametrize("first", ON_HOST[1:])
@pytest.mark.parametrize("second", ON_HOST)
@pytest.mark.parametrize("copy", [None, False])
def test_the_source_is_freed_with_the_last_result(first, second, copy):
    x = br.empty(64)
    memory = weakref.ref(x.base)
    y = br.convert(br.convert(x, first, copy=copy), second, copy=copy)
    del x
    assert memory() is not None
    del y
    if memory() is not None:  # JAX frees what it imported at the next collection
        gc.collect()
    assert memory() is None


@pytest.mark.parametrize("threads", [1, 8])
def test_100_000_crossings_neither_leak_nor_free_early(threads):
    def cross(rounds):
        random = np.random.default_rng(rounds)
        for index in range(rounds):
            x = br.empty(1024, "bfloat16" if index % 5 == 0 else "float32")
            x[:] = index % 100
            x.flags.writeable = index % 7 > 0
            for target in random.choice(ON_HOST, 9):
                x = br.convert(x, str(target))
            assert br.to_numpy(x)[-1] == index % 100

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(cross, [300] * threads))
        memory, blocks = resident(), sys.getallocatedblocks()
        list(pool.map(cross, [12_800 // threads] * threads))  # 4 steps in 5 change framework
    assert resident() - memory < 8e6  # the arrays add up to 47 MB
    assert sys.getallocatedblocks() - blocks < 3000


@pytest.mark.parametrize("target", ON_HOST[1:])
def test_sharing_adds_no_memory_and_a_copy_adds_one_array(target):
    x = br.empty((2048, 2048))
    x[:] = 1
    br.convert(x[:1, :2], target)
    for source, options, allowed in (
        (x, {}, 0),
        (x[::-1], {}, x.nbytes),
        (x.T, {"dtype": "float16"}, x.nbytes / 2),
    ):
        before = resident()
        tracemalloc.start()
        y = br.convert(source, target, **options)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < allowed + 2e5
        assert resident() - before < allowed + 4e6
        del y


def test_rebinding_a_parameter_leaves_its_views_valid():
    torch = native.need("torch")
    for target in ON_HOST[2:]:
        x = torch.ones(2**18)
        y = br.convert(x, target)
        x.data = torch.zeros(2**18)
        assert native.read(y).all()


CIRCLES = [circle for size in (2, 3) for circle in itertools.permutations(ON_HOST, size)]


@pytest.mark.parametrize(
    ("dtype", "is_writable", "is_logged"),
    [("float32", True, False), ("float32", False, False), ("bfloat16", True, False), ("int32", True, True)],
)
def test_a_round_trip_does_not_lengthen_the_chain_of_owners(dtype, is_writable, is_logged):
    def go_round(x, circle, times):
        for target in circle * times:
            x = br.convert(x, target)
        gc.collect(0)  # JAX frees what it imported at a collection.
        return x

    for circle in CIRCLES:
        x = br.empty(64, dtype)
        x[:], x.flags.writeable = 7, is_writable
        with br.record_transfers() if is_logged else contextlib.nullcontext([]) as log:
            x = go_round(x, circle, 5)
            log.clear()
            blocks = sys.getallocatedblocks()
            x = go_round(x, circle, 100)
            log.clear()
        assert sys.getallocatedblocks() - blocks < 250, circle  # A chain grows by five or more a trip.
        assert (native.read(x) == 7).all()


@pytest.mark.parametrize("other", ON_HOST[:1] + ON_HOST[2:])
def test_a_parameter_that_is_rebound_to_its_own_view_frees_the_views_and_then_the_memory(other):
    x = br.empty(64)
    memory, views = weakref.ref(x.base), []
    parameter = native.need("torch").nn.Parameter(br.to_torch(x))
    for _ in range(20):
        view = br.convert(parameter, other)
        parameter.data = br.to_torch(view)
        views.append(weakref.ref(view))
    assert parameter.data_ptr() == x.ctypes.data
    del x, view
    gc.collect(0)
    assert sum(view() is not None for view in views) <= 2
    assert memory() is not None
    del parameter
    gc.collect(0), gc.collect(0)
    assert memory() is None


def test_paddles_aliases_do_not_lengthen_the_chain_either():
    x, views = native.make("paddle", np.ones(4, "float32")), []
    for _ in range(20):
        view = br.to_numpy(x.detach())
        x = br.to_paddle(view, copy=False)
        views.append(weakref.ref(view))
    assert sum(view() is not None for view in views) <= 2
    view[0] = 5
    assert x.tolist() == [5, 1, 1, 1]
