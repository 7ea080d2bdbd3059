"""Checks for people who write their own shim or stage. They raise `AssertionError`, and need no test runner."""

import contextlib
import io
from collections.abc import Callable
from typing import Any

import numpy as np

from bridges.arrays import trees
from bridges.arrays.convert import convert, to_numpy
from bridges.arrays.dtypes import is_differentiable
from bridges.arrays.registry import arrays_of
from bridges.autodiff.values import Value, as_value
from bridges.errors import ArgumentError, BackwardError
from bridges.models.arguments import ArgsKwargs, pack
from bridges.models.seeds import seed
from bridges.models.wrap import wrap
from bridges.training.checkpoints import load, save
from bridges.training.optimizers import SGD

__all__ = ["assert_trees_close", "check_gradients", "check_model"]


def assert_trees_close(
    actual: Any, expected: Any, *, rtol: float = 1e-4, atol: float = 1e-5, name: str = "x"
) -> None:
    """Assert that two nestings have the same keys, shapes and values. Frameworks and dtypes may differ."""
    found, wanted = trees.children(actual), trees.children(expected)
    if found is not None and wanted is not None:
        _require(found.keys() == wanted.keys(), f"{name} has the keys {list(found)}, not {list(wanted)}")
        for key in found:
            assert_trees_close(found[key], wanted[key], rtol=rtol, atol=atol, name=f"{name}[{key!r}]")
    elif all(arrays_of(leaf) or isinstance(leaf, int | float) for leaf in (actual, expected)):
        first, second = _wide(actual), _wide(expected)
        _require(first.shape == second.shape, f"{name} has shape {first.shape}, not {second.shape}")
        np.testing.assert_allclose(first, second, rtol, atol, err_msg=f"at {name}")
    else:
        is_equal = not (arrays_of(actual) or arrays_of(expected)) and actual == expected
        _require(is_equal, f"{name} is {actual!r}, not {expected!r}")


def check_gradients(model: Any, /, *args: Any, **kwargs: Any) -> None:
    """Compare the gradient of each float input and trainable parameter with central differences.

    It runs in eval mode, along a random direction for each array, and leaves the model as it was.
    """
    model, random = wrap(model), np.random.default_rng(0)
    y, _, _, vjp = model.apply(args, kwargs, training=False)
    dy = _random_like(y, random)
    dx, gradients = vjp(dy, retain=False)
    leaves, structure = trees.flatten(ArgsKwargs(args, kwargs))

    def loss(changed: list[Any]) -> float:
        call = structure.unflatten(changed)
        pairs = zip(trees.flatten(model(*call.args, **call.kwargs))[0], trees.flatten(dy)[0])
        return sum(_dot(weight, output) for output, weight in pairs if weight is not None)

    for index, gradient in enumerate(trees.flatten(dx)[0]):

        def at_input(value: Any, index: int = index) -> float:
            return loss([*leaves[:index], value, *leaves[index + 1 :]])

        if gradient is not None:
            _check_slope(trees.path(structure, index, "")[1:], leaves[index], gradient, at_input, random)
    trainable = model.trainable_weights()
    for name, weight in model.weights().items():

        def at_parameter(value: Any, name: str = name) -> float:
            with model.use_params({name: value}):
                return loss(leaves)

        if weight in trainable:
            gradient = gradients.get(name, np.zeros(weight.shape))
            _check_slope(name, weight.read(), gradient, at_parameter, random)


def check_model(model: Any, /, *args: Any, **kwargs: Any) -> None:
    """Check the rules of the contract, on a copy of the model and with these example arguments.

    Randomness is made repeatable with `bridges.seed`, so this reseeds the frameworks.
    """
    original = wrap(model)
    original(*args, **kwargs)
    check_gradients(original, *args, **kwargs)
    model, random = original.copy(), np.random.default_rng(0)
    packed = pack(args, kwargs)
    assert_trees_close(model(*args, **kwargs), original(*args, **kwargs), name="the copy's y")

    def start() -> tuple[Any, Any, ArgsKwargs]:
        seed(0)
        call = trees.map_leaves(_duplicate, ArgsKwargs(args, kwargs))
        return *model.forward(*call.args, **call.kwargs), call

    def gradients(times: int = 1) -> dict[str, Any]:
        found = {name: _wide(gradient) / times for name, gradient in model.gradients().items()}
        model.zero_grad()
        _require(not model.gradients(), "zero_grad left a gradient")
        return found

    y, backward, _ = start()
    dy = _random_like(y, random)
    dx = backward(dy)
    expected = gradients()
    _check_mirror(dx, packed)
    _expect(BackwardError, lambda: backward(dy), "a second call of backward")

    y, backward, call = start()
    _expect(ArgumentError, lambda: backward([dy, dy, dy] * 9), "a dy of the wrong structure")
    _overwrite((y, call))
    buffer = trees.map_leaves(_duplicate, dy)
    edited = backward(buffer)
    assert_trees_close(edited, dx, name="after in-place edits, dx")
    _overwrite((buffer, edited))
    assert_trees_close(gradients(), expected, name="after in-place edits, gradients")

    first, second = start()[1], start()[1]
    _require(second(dy, inputs=False) is None, "inputs=False returned a dx")
    assert_trees_close(first(dy), dx, name="of overlapping passes, dx")
    assert_trees_close(gradients(times=2), expected, name="of overlapping passes, half the gradients")

    before, file = trees.map_leaves(_duplicate, model(*args, **kwargs)), io.BytesIO()
    save(model, file)
    start()[1](dy)
    backward = start()[1]
    SGD(model, lr=0.1).step()
    with contextlib.suppress(BackwardError):
        assert_trees_close(backward(dy), dx, name="after a step in between, dx")
    load(model, io.BytesIO(file.getvalue()))
    _overwrite(model(*args, **kwargs))
    assert_trees_close(model(*args, **kwargs), before, name="after load, y")


def _require(condition: object, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def _expect(error: type[Exception], action: Callable[[], object], what: str) -> None:
    with contextlib.suppress(error):
        action()
        raise AssertionError(f"{what} did not raise {error.__name__}")


def _wide(x: Any) -> Any:
    array = np.asarray(to_numpy(x))
    return array.astype("complex128" if array.dtype.kind == "c" else "float64")


def _dot(gradient: Any, direction: Any) -> float:
    return float(np.vdot(_wide(gradient), _wide(direction)).real)


def _is_float(leaf: Any) -> bool:
    value = as_value(leaf)
    return type(value) is Value and is_differentiable(value.dtype)


def _duplicate(leaf: Any) -> Any:
    return convert(leaf, leaf, copy=True) if _is_float(leaf) else leaf


def _overwrite(tree: Any) -> None:
    for leaf in trees.flatten(tree)[0]:
        if _is_float(leaf) and as_value(leaf).arrays.mutable and leaf.ndim:
            leaf[...] = 1e3


def _random_like(tree: Any, random: "np.random.Generator") -> Any:
    def draw(leaf: Any) -> Any:
        if not _is_float(leaf):
            return None
        return convert(random.normal(size=tuple(leaf.shape)), leaf, dtype=as_value(leaf).dtype)

    return trees.map_leaves(draw, tree)


def _check_slope(
    name: str, x: Any, gradient: Any, loss: Callable[[Any], float], random: "np.random.Generator"
) -> None:
    direction, dtype = _wide(_random_like(x, random)), as_value(x).dtype
    claimed, measured = _dot(gradient, direction), []
    slack = 0.02 * float(np.linalg.norm(_wide(gradient))) + 2e-3
    for step in (1e-2, 1e-3, 1e-4):  # a long step may cross a kink, and a short one drowns in rounding
        ends = [
            loss(convert(np.asarray(_wide(x) + sign * step * direction), x, dtype=dtype)) for sign in (1, -1)
        ]
        measured.append((ends[0] - ends[1]) / (2 * step))
        if abs(measured[-1] - claimed) <= slack:
            return
    raise AssertionError(
        f"the gradient of {name} gives a slope of {claimed:.6g}, but differences give {measured}"
    )


def _check_mirror(dx: Any, inputs: Any) -> None:
    (gradients, structure), (leaves, expected) = trees.flatten(dx), trees.flatten(inputs)
    _require(structure == expected, f"dx has the structure {structure}, not {expected}")
    for index, (gradient, leaf) in enumerate(zip(gradients, leaves)):
        if gradient is not None:
            found, wanted = (
                (v.arrays.name, v.device, v.dtype, v.shape) for v in map(as_value, (gradient, leaf))
            )
            _require(
                _is_float(leaf) and found == wanted,
                f"{trees.path(structure, index, 'dx')} is {found}, not {wanted}",
            )
