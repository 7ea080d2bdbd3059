"""Paddle's autograd behind the contract."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import paddle

from bridges.arrays import trees
from bridges.arrays.framework import Array
from bridges.arrays.memory import HostArray
from bridges.autodiff.tape import Gradients, Pullback
from bridges.autodiff.weights import Sample, Weight
from bridges.frameworks.paddle.arrays import ARRAYS
from bridges.models.calls import Call, Result
from bridges.models.guest import Guest, Inputs, Mode, Outputs
from bridges.models.modes import Modes
from bridges.models.shim import Shim


class PaddleWeight(Weight):
    arrays = ARRAYS

    @property
    def trainable(self) -> bool:
        return not self.holder.stop_gradient

    def read(self) -> Array:
        # A detached tensor would follow `bind`; a view does not.
        return (
            self.holder.detach().view(self.holder.shape)
            if self.holder.ndim
            else self.holder.detach().reshape([])
        )

    def bind(self, array: Array) -> None:
        self.holder.data = array

    def write(self, array: Array) -> None:
        ARRAYS.fill(ARRAYS.view(self.holder.detach()), array)


class LayerGuest(Guest):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.layer = getattr(model, "__self__", model)
        self.weights()

    def weights(self) -> Mapping[str, Weight]:
        weights = {}
        for name, tensor in self.layer.named_parameters():
            weight = weights[name] = PaddleWeight.of(tensor)
            weight.is_parameter = not name.endswith(("._mean", "._variance")) and name not in (
                "_mean",
                "_variance",
            )
        for name, tensor in self.layer.named_buffers():
            weights[name] = PaddleWeight.of(tensor)
            weights[name].is_parameter = False
        self._held = weights  # a handle, and with it its gradient, lives as long as someone holds it
        return weights

    def entry_point(self) -> Callable[..., Any]:
        return getattr(self.model, "forward", self.model)  # type: ignore[no-any-return]

    def __call__(self, inputs: Inputs, mode: Mode) -> Outputs:
        switch_back = Modes(self.layer, lambda layer: layer.children(), paddle.nn.Layer).switch(mode.training)
        try:
            return super().__call__(inputs, mode)
        finally:
            if switch_back is not None:
                switch_back()


class PaddlePullback(Pullback):
    arrays = ARRAYS

    def __init__(self, outputs: list[Any], sources: list[Any], sample: Sample) -> None:
        self.outputs = [y if isinstance(y, paddle.Tensor) and not y.stop_gradient else None for y in outputs]
        self.sources, self.sample = sources, sample

    def __call__(self, cotangents: Gradients, wanted: Sequence[bool], retain: bool) -> Gradients:
        return [None if g is None else g.detach() for g in self._pull(cotangents, wanted, retain, False)]

    def differentiate(self, cotangents: Gradients, wanted: Sequence[bool]) -> tuple[Gradients, Pullback]:
        given = [None if array is None else _leaf(array) for array in cotangents]
        gradients = self._pull(given, wanted, True, True)
        second = PaddlePullback(gradients, self.sources + given, self.sample)
        return [None if g is None else g.detach() for g in gradients], second

    def _pull(self, cotangents: Gradients, wanted: Sequence[bool], retain: bool, create: bool) -> Gradients:
        self.sample.check()
        pairs = [(y, dy) for y, dy in zip(self.outputs, cotangents) if y is not None and dy is not None]
        if not pairs:
            return [None] * len(wanted)
        sources = [source for source, flag in zip(self.sources, wanted) if flag]
        with paddle.set_grad_enabled(True):
            # Paddle refuses an output that is there twice, or that is also a source.
            outputs, arrays = [y * 1 for y, _ in pairs], [dy for _, dy in pairs]
            found = iter(paddle.grad(outputs, sources, arrays, retain, create, allow_unused=True))
        return [next(found) if flag else None for flag in wanted]


def _leaf(x: Array) -> Array:
    x = x.detach()
    x.stop_gradient = False
    return x


class PaddleShim(Shim):
    """A Paddle layer, one of its methods, or a function of tensors."""

    arrays = ARRAYS
    has_mixed_precision = False  # Paddle's autocast does nothing on the CPU

    def guest_for(self, model: Any) -> Guest:
        return LayerGuest(model) if is_model(getattr(model, "__self__", model)) else Guest(model)

    def execute(self, call: Call) -> Result:
        records = bool(call.tracked or call.weights)
        with paddle.set_grad_enabled(records):
            leaves, sources = list(call.leaves), [_leaf(call.leaves[index]) for index in call.tracked]
            for index, source in zip(call.tracked, sources):
                leaves[index] = source.clone()  # a leaf may not be written in place
            outputs, structure = trees.flatten(self.guest(call.structure.unflatten(leaves), call.mode))
        sources += [weight.holder for weight in call.weights]
        pullback = PaddlePullback(outputs, sources, Sample(call.parameters)) if records else None
        return Result(outputs, structure, pullback)

    def random_state(self) -> dict[str, HostArray]:
        fields = paddle.get_rng_state("cpu")[0].__getstate__()
        return {"cpu": np.frombuffer(json.dumps(fields).encode(), "uint8")}

    def set_random_state(self, state: Mapping[str, HostArray]) -> None:
        if "cpu" in state:
            cls: Any = type(paddle.get_rng_state("cpu")[0])
            restored = cls.__new__(cls)
            restored.__setstate__(tuple(json.loads(state["cpu"].tobytes())))
            paddle.set_rng_state([restored], "cpu")


def is_model(candidate: Any) -> bool:
    return isinstance(candidate, paddle.nn.Layer)


wrap = PaddleShim
