import numpy as np
import pytest

import bridges as br
from tests import native
from tests.native import ON_HOST, need

torch = need("torch")


def sharded():
    jax = need("jax")
    mesh = jax.sharding.Mesh(jax.devices("cpu"), "d")
    return jax.device_put(np.ones(4), jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("d")))


def deleted():
    x = need("jax.numpy").ones(2)
    x.delete()
    return x


REFUSED = {
    "masked.*filled": lambda: np.ma.array([1.0], mask=[True]),
    "IndexedSlices.*convert_to_tensor": lambda: need("tensorflow").IndexedSlices(
        np.ones(1), np.zeros(1, int)
    ),
    "sparse tensor from paddle": lambda: need("paddle").eye(2).to_sparse_coo(2),
    "first axis.*unbind": lambda: torch.nested.nested_tensor([torch.ones(1, 2), torch.ones(2, 3)]),
    "quantized.*dequantize": lambda: torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8),
    "meta": lambda: torch.ones(2, device="meta"),
    "uninitialized": lambda: torch.nn.LazyLinear(2).weight,
    "sharded.*device_put": sharded,
    "deleted": deleted,
    "key_data": lambda: need("jax").random.key(0),
    "symbolic.*as_keras": lambda: need("keras").Input((2,)),
    "cannot be exported": lambda: need("pyarrow").array([1, None]),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("target", ON_HOST)
@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_cross_is_refused_with_path_cause_and_fix(message, target):
    x = REFUSED[message]()
    with pytest.raises(br.UnsupportedArrayError, match=r"x\['batch'\]\[1\]: .*" + message):
        br.convert({"batch": [np.ones(2), x]}, target)
    with pytest.raises(TypeError, match=message):
        br.convert(x, target)


@pytest.mark.parametrize("target", ON_HOST[1:])
@pytest.mark.parametrize(
    ("x", "message"),
    [
        (np.array([1, None]), "object.*astype"),
        (np.array([1], "datetime64[s]"), "datetime"),
        (np.zeros(1, "f4,i4"), "fields"),
        (np.zeros(1, np.longdouble), "dtype="),
    ],
)
def test_dtypes_that_only_numpy_has(x, message, target):
    with pytest.raises(br.UnsupportedArrayError, match=message):
        br.convert(x, target)
    assert br.to_numpy(x) is x


@pytest.mark.parametrize("target", ON_HOST)
def test_traced_values_point_to_the_hosts(target):
    jax, tf = need("jax"), need("tensorflow")
    br.convert([jax.numpy.ones(2), tf.ones(2), torch.ones(2)], target)
    with pytest.raises(br.UnsupportedArrayError, match="as_jax"):
        jax.jit(lambda x: br.convert(x, target))(np.ones(2))
    with pytest.raises(br.UnsupportedArrayError, match="as_keras"):
        tf.function(lambda x: br.convert(x, target), autograph=False)(tf.ones(2))
    for transform in (torch.func.vmap, torch.func.grad):
        with pytest.raises(br.UnsupportedArrayError, match="as_torch"):
            transform(lambda x: br.convert(x, target))(torch.ones(2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "pytorch"}, "unknown framework 'pytorch'.*torch"),
        ({"target": "keras"}, "no arrays of its own"),
        ({"target": 3}, "framework's name"),
        ({"target": "torch", "device": "cuda0"}, "unknown device"),
        ({"target": "torch", "dtype": "float33"}, "unknown dtype"),
        ({"target": "torch", "copy": "no"}, "None, True or False"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(br.ArgumentError, match=message):
        br.convert(np.ones(2), **options)


def test_a_cast_never_drops_the_imaginary_part():
    with pytest.raises(br.UnsupportedArrayError, match="imaginary"):
        br.to_torch(np.array([1j]), dtype="float32")


@pytest.mark.parametrize("target", ON_HOST)
def test_a_missing_device(target):
    with pytest.raises(br.DeviceError, match="cannot use cuda:99"):
        br.convert(np.ones(2), target, device="cuda:99")


def test_a_missing_framework_gives_the_install_command():
    done = native.run_python("""
        import sys, bridges as br, numpy as np
        sys.modules["cupy"] = None
        try:
            br.to_cupy(np.ones(2))
        except br.MissingFrameworkError as error:
            print(error)
    """)
    assert 'pip install "framework-bridges[cupy]"' in done.stdout
