"""TensorFlow behind the contract: traced where that is possible, as `fit` is, and eager where not."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from bridges.arrays.framework import Array, Arrays
from bridges.autodiff.tape import Gradients, Pullback
from bridges.autodiff.weights import Weight, bound
from bridges.errors import UnsupportedOperationError
from bridges.frameworks.tensorflow import eager, internals
from bridges.frameworks.tensorflow.arrays import ARRAYS, device_name, gpu_count
from bridges.frameworks.tensorflow.guests import ModuleGuest
from bridges.frameworks.tensorflow.tracing import Shapes, Trace
from bridges.models.calls import Call, Result
from bridges.models.guest import Guest
from bridges.models.shim import Shim
from bridges.models.traces import TraceCache, call_key, common_shape, same_results
from bridges.models.watched import WatchedGuest


class TensorFlowShim(Shim):
    """A Keras or `tf_keras` model, a `tf.Module`, a SavedModel or a function of tensors.

    Attributes:
        eager_reason: The error that last stopped a trace, if there was one.
    """

    arrays = ARRAYS
    guest: WatchedGuest

    def guest_for(self, model: Any) -> Guest:
        owner = getattr(model, "__self__", model)
        if any(base.__module__.startswith("tf_keras.") for base in type(owner).__mro__):
            from bridges.frameworks.tensorflow.legacy import LegacyKerasGuest

            return LegacyKerasGuest(model)
        return ModuleGuest(model)

    def forget_traces(self) -> None:
        self.traces: TraceCache[Trace] = TraceCache(self.guest, self.arrays.name, self.compile is True)
        self.eager_reason: str | None = None
        self._shapes: dict[Hashable, Shapes] = {}

    def reseed(self, weights: Mapping[str, Weight]) -> None:
        super().reseed(weights)
        if any(getattr(trace, "uses_global_generator", False) for trace in self.traces.values()):
            self.forget_traces()  # the seed is part of the graph

    def adopt(self, leaf: Any, arrays: Arrays) -> Any:
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "USTO":
            texts = leaf.ravel().tolist()
            if all(isinstance(text, str | bytes) for text in texts):
                return tf.constant(texts, tf.string, leaf.shape)
        return super().adopt(leaf, arrays)

    def device(self, weights: Mapping[str, Weight]) -> str | None:
        return self.pinned_device or super().device(weights)

    def move_weights(self, device: str) -> None:
        """A variable cannot leave its device. The computation moves, and reads it from there."""

    def execute(self, call: Call) -> Result | None:
        if not gpu_count():
            return self._execute(call)
        with tf.device(device_name(call.device)):
            return self._execute(call)

    def _execute(self, call: Call) -> Result | None:
        known = len(self.guest.known_weights)
        state = {}
        if call.replayable and call.mode.training:
            state = {
                weight: weight.read()
                for weight in self.guest.known_weights.values()
                if not weight.is_parameter
            }
        positions = [index for index, leaf in enumerate(call.leaves) if isinstance(leaf, tf.Tensor)]
        tensors = [call.leaves[position] for position in positions]
        traces = self.traces.count
        trace = (
            self._find_trace(call, positions, tensors)
            if self.compile is not False and not self.guest.runs_eagerly
            else None
        )
        if self.traces.count != traces and len(self.guest.weights()) > known:
            return None
        if call.keyed and call.mode.training and self._draws_globally(trace, call, state):
            raise UnsupportedOperationError(
                f"{self.name} draws from TensorFlow's global generator, so its pass cannot be repeated. "
                "Use Keras 3's random layers, or tf.random.stateless_* with a seed as an input"
            )
        result = eager.record(self.guest, call, call.leaves) if trace is None else trace(tensors)
        if result.pullback is None or not call.replayable:
            return result
        replayable = _Replayable(result.pullback, self.guest, call, state, list(result.leaves))
        return result._replace(pullback=replayable)

    def _draws_globally(self, trace: Trace | None, call: Call, state: dict[Weight, Array]) -> bool:
        if trace is not None:
            return trace.uses_global_generator
        trials = []
        for _ in range(2):
            with bound(state):
                trials.append(
                    eager.record(self.guest, call._replace(tracked=[], weights=[]), call.leaves).leaves
                )
        return not _same_outputs(*trials)

    def _find_trace(self, call: Call, positions: list[int], tensors: list[Array]) -> Trace | None:
        shapes = tuple(tuple(tensor.shape) for tensor in tensors)
        kinds = tuple((tensor.dtype, len(shape)) for tensor, shape in zip(tensors, shapes))
        family = call_key(call, positions, (kinds, call.device))
        # An axis that has had two sizes is left open, unless the user's code could see that.
        seen = self._shapes.get(family, shapes)
        general = seen if seen == shapes else tuple(map(common_shape, seen, shapes))
        for attempt in (general,) if general == shapes else (general, shapes):

            def make(watcher: Any, attempt: Shapes = attempt) -> Trace:
                trace: Trace = watcher.run(lambda: Trace(self.guest, call, positions, attempt))
                if attempt is general and not watcher.ran_user_code:
                    self._shapes[family] = general
                return trace

            trace = self.traces.find(family and (family, attempt), call, make)
            self.eager_reason = self.traces.eager_reason
            if trace is not None:
                return trace
        return None


def _same_outputs(first: list[Any], second: list[Any]) -> bool:
    return all(same_results(np.asarray(a), np.asarray(b)) for a, b in zip(first, second) if eager.is_float(a))


class _Replayable(Pullback):
    """Gets higher derivatives by running the pass again under several tapes, from the state that it had."""

    arrays = ARRAYS
    TAPES = 3

    def __init__(
        self, first: Pullback, guest: Guest, call: Call, state: dict[Weight, Array], outputs: list[Any]
    ) -> None:
        self.first, self.guest, self.call, self.state, self.outputs = first, guest, call, state, outputs

    def __call__(self, cotangents: Gradients, wanted: Sequence[bool], retain: bool) -> Gradients:
        return self.first(cotangents, wanted, retain)

    def differentiate(self, cotangents: Gradients, wanted: Sequence[bool]) -> tuple[Gradients, Pullback]:
        with bound(self.state):
            outputs, _, pullback, _ = eager.record(self.guest, self.call, self.call.leaves, self.TAPES)
        if not _same_outputs(self.outputs, outputs):
            raise UnsupportedOperationError(
                "a second derivative runs this stage again, and that gave other outputs: its weights "
                "have changed, or it draws from TensorFlow's global generator. Use Keras 3's random layers"
            )
        assert pullback is not None
        return pullback.differentiate(cotangents, wanted)


def is_model(candidate: Any) -> bool:
    functions = tf.types.experimental.PolymorphicFunction | tf.types.experimental.ConcreteFunction
    return isinstance(candidate, internals.trackable_type() | functions)


wrap = TensorFlowShim
