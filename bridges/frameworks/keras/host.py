"""Any model as a Keras layer.

On torch, the layer holds `as_torch` of the model. On TensorFlow and JAX, whose variables move to new
memory when they are written, it has variables of its own: each call runs on their values, and each
assignment is passed on to the model.
"""

import copy
import threading
from types import SimpleNamespace
from typing import Any

import keras
import numpy as np
from keras.src.backend.common.stateless_scope import in_stateless_scope  # it has no public form

from bridges.arrays import trees
from bridges.arrays.dtypes import parse_dtype
from bridges.frameworks.keras import nestings
from bridges.frameworks.keras.mirrors import CheckedInvocation, Mirror, Relay, backend_host
from bridges.hosts.exporting import EXPORT
from bridges.hosts.hosting import unbuilt_stage
from bridges.hosts.shapes import Spec
from bridges.hosts.shapes import infer as infer_shapes
from bridges.hosts.steps import Forward, split_call
from bridges.models.model import Model
from bridges.models.traces import remembered


class KerasHost(keras.Layer):
    """A `bridges.Model` as a layer. Shapes come from a call on ones."""

    def __init__(self, model: Model, **options: Any) -> None:
        super().__init__(**{"autocast": False} | options)
        self._allow_non_tensor_positional_args = True
        self._convert_input_args = False  # the model gets its arguments as they were written
        # XLA cannot compile TensorFlow's callbacks, so Keras must not pick it. JAX's are fine.
        self.supports_jit = keras.backend.backend() == "jax"
        self.guest = model
        nestings.teach_batches()
        self._shapes = SimpleNamespace(known={})  # Keras would walk a bare dict when it saves
        self.generator = keras.random.SeedGenerator()
        self.mirrors: dict[str, Any] | None = None
        if not unbuilt_stage(model):
            self._adopt_weights()

    def _adopt_weights(self) -> None:
        self._tracker.unlock()
        if keras.backend.backend() == "torch":
            self.module, self.mirrors = backend_host().TorchHost(self.guest), {}
        else:
            trainable, relay = self.guest.trainable_weights(), Relay(threading.RLock())
            weights = {name: weight for name, weight in self.guest.weights().items() if not weight.is_seed}
            self.mirrors = {
                name: Mirror(name, weight, weight in trainable, relay) for name, weight in weights.items()
            }
        self.built = True

    def refresh(self) -> None:
        """Take over changes that were made to the model itself. An eager call does so by itself."""
        for mirror in (self.mirrors or {}).values():
            mirror.take_over()

    def _prepare(
        self, args: Any, kwargs: Any, training: bool
    ) -> tuple[Forward, list[Any], list[Spec | None]]:
        """The step for a call, its input arrays, and the shapes of its results."""
        signature, inputs = split_call(args, kwargs)
        specs = [Spec(tuple(x.shape), parse_dtype(keras.backend.standardize_dtype(x.dtype))) for x in inputs]
        if self.mirrors is None:
            backend_host().outside_traces(
                infer_shapes, Forward(self.guest, signature, [], None, False), specs
            )
            backend_host().outside_traces(self._adopt_weights)
        mirrors = dict(self.mirrors or {})
        params = [name for name, mirror in mirrors.items() if mirror.weight.is_parameter]
        state = [name for name, mirror in mirrors.items() if not mirror.weight.is_parameter]

        def infer() -> tuple[Forward, list[Spec | None]]:
            step = CheckedInvocation(self.guest, signature, params, state, training)
            shapes = backend_host().outside_traces(infer_shapes, step, specs)
            step.mirrors = tuple(mirrors.values())
            return step, shapes

        kind = signature.structure, tuple(map(repr, signature.constants)), tuple(specs), training
        step, shapes = remembered(self._shapes.known, kind, infer)
        step = copy.copy(step)
        step.arguments = signature  # objects that print alike may differ
        return step, inputs, shapes

    def compute_output_spec(self, *args: Any, training: bool | None = None, **kwargs: Any) -> Any:
        step, _, shapes = self._prepare(args, kwargs, False)
        y = step.rebuild([spec and keras.KerasTensor(spec.shape, spec.dtype.name) for spec in shapes])[0]
        nestings.teach_outputs(y)
        return y

    def call(self, *args: Any, training: bool | None = None, **kwargs: Any) -> Any:
        if EXPORT.stand_in is not None:
            return EXPORT.stand_in(self.guest, args, kwargs)
        training = bool(training and self.trainable)  # as for a frozen BatchNormalization
        return backend_host().as_written(self._call)(args, kwargs, training)

    def _call(self, args: Any, kwargs: Any, training: bool) -> Any:
        args, kwargs = trees.map_leaves(_as_tensor, (args, kwargs))
        if keras.backend.backend() == "torch":
            return self._call_module(args, kwargs, training)
        step, inputs, shapes = self._prepare(args, kwargs, training)
        if backend_host().is_eager(inputs) and not in_stateless_scope():
            self.refresh()
        mirrors = self.mirrors or {}
        values = [keras.ops.convert_to_tensor(mirrors[name]) for name in (*step.params, *(step.state or ()))]
        key = self.generator.next() if training else keras.ops.zeros(2, "int32")
        y, penalty, state = step.rebuild(backend_host().call_step(step, [*inputs, *values, key], shapes))
        for name, value in state.items() if training else ():
            mirrors[name].assign(keras.ops.stop_gradient(value))
        if penalty is not None:
            self.add_loss(penalty)
        return y

    def _call_module(self, args: Any, kwargs: Any, training: bool) -> Any:
        if any(getattr(leaf, "is_meta", False) for leaf in trees.flatten((args, kwargs))[0]):
            step, _, shapes = self._prepare(args, kwargs, False)  # Keras is only after the shapes
            return step.rebuild([spec and keras.ops.zeros(spec.shape, spec.dtype.name) for spec in shapes])[0]
        if self.mirrors is None:
            self._prepare(args, kwargs, False)
        host = self.module.module.train(training)
        y = host(*args, **kwargs)
        if host.penalty.requires_grad or host.penalty:
            self.add_loss(host.penalty)
        return y


def _as_tensor(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray | np.generic):
        return keras.ops.convert_to_tensor(
            leaf, "float32" if leaf.dtype == "float64" and keras.backend.floatx() != "float64" else None
        )
    return leaf
