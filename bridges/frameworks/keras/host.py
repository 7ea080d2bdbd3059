"""Any model as a Keras layer."""

import copy
import functools
import threading
from collections.abc import Mapping
from typing import Any, Self

import keras
import numpy as np

from bridges.arrays import trees
from bridges.arrays.convert import convert
from bridges.arrays.dtypes import parse_dtype
from bridges.arrays.registry import arrays_of, framework_named
from bridges.errors import ArgumentError, NotAModelError, UnsupportedOperationError
from bridges.frameworks.keras import files, internals, masks, nestings
from bridges.frameworks.keras.calling import Caller
from bridges.frameworks.keras.mirrors import HostedVariables, Mirror
from bridges.hosts.backends import Backend
from bridges.hosts.exporting import EXPORT
from bridges.hosts.hosting import unbuilt_stage
from bridges.hosts.shapes import Spec, infer
from bridges.models.model import Args, Kwargs, Model

_HALVES = ("bfloat16", "float16")
_adopting = threading.RLock()


@keras.saving.register_keras_serializable("bridges")
class KerasHost(keras.Layer):
    """A `bridges.Model` as a layer. Its weights are the model's, so a change on either side shows on both.

    Attributes:
        guest: The model.
    """

    def __init__(self, model: Model, output_shapes: Any = None, **options: Any) -> None:
        super().__init__(**{"autocast": False} | options)
        internals.take_arguments_as_written(self)
        nestings.teach_batches()
        self.guest, self.generator, self.supports_masking = model, keras.random.SeedGenerator(), True
        self._backend = _backend_for(model)
        self._caller = Caller(model, self._backend, output_shapes)
        if self._caller.has_callback:
            self._backend.check_callback(model)
        self._file = files.WeightFile(model)
        self.supports_jit = (self._backend.compiles_callbacks or not self._caller.has_callback) and all(
            part.supports_jit
            for layer in self._file.layers
            for part in (layer, *internals.inner_layers(layer, True))
        )
        self.built = self._adopt() is not None
        if not isinstance(options.get("dtype"), Mapping | None):
            self._check_variable_dtype()

    # Weights

    def refresh(self) -> None:
        """Bring the layer and the model into step now. Every use of the layer does so by itself."""
        variables = self._adopt()
        for variable in variables.of.values() if variables else ():
            if type(variable) is Mirror:
                variable.current()

    def _adopt(self) -> HostedVariables | None:
        """Return the variables for the weights that the model has now, or None while it is not built."""
        known = self._caller.variables
        if known is not None and known.named == self.guest.weights():
            return known
        if unbuilt_stage(self.guest):
            return None
        self._backend.outside_traces(self._make_variables)
        return self._caller.variables

    def _make_variables(self) -> None:
        with _adopting, keras.name_scope(self.name):
            variables = HostedVariables(self.guest, self._backend)
            self._caller.variables = variables
        for variable in () if self.trainable else variables.parameters:
            variable.trainable = False
        self._tracked_parts = self._backend.track([*self._file.layers, *variables.variables])
        internals.list_torch_parameters(self)

    @property
    def weights(self) -> list[Any]:
        variables = self._adopt()
        return list(variables.weights) if variables else []

    @property
    def variables(self) -> list[Any]:
        variables = self._adopt()
        return [*(variables.variables if variables else ()), self.generator.state]

    @property
    def metrics(self) -> list[Any]:
        return [metric for layer in self._file.layers for metric in layer.metrics]

    @property
    def trainable(self) -> bool:
        return bool(super().trainable)

    @trainable.setter
    def trainable(self, flag: bool) -> None:
        keras.Layer.trainable.fset(self, flag)
        variables = self._adopt()
        unfrozen = self.guest.unfrozen_weights()
        for shim, layer in files.keras_stages(self.guest).items():
            if unfrozen.issuperset(shim.own_weights().values()):
                layer.trainable = flag
        for variable in variables.parameters if variables else ():
            variable.trainable = flag

    # Dtypes

    def _parameter_dtype(self) -> str | None:
        return self._caller.variables.dtype if self._caller.variables else None

    def _check_variable_dtype(self) -> None:
        if self._parameter_dtype() not in (None, self.variable_dtype) and self.variable_dtype != "float32":
            raise ArgumentError(
                f"dtype={self.dtype_policy.name!r} asks for {self.variable_dtype} weights, but {self.guest.name} "
                f"has {self._parameter_dtype()} ones. Convert the model first, or use a mixed policy"
            )

    def _admitted(self, leaf: Any) -> Any:
        """Return an argument as a tensor of the backend, in a dtype that the model takes, with its mask."""
        mask = internals.get_mask(leaf) if hasattr(leaf, "shape") else None
        if not isinstance(leaf, keras.KerasTensor):
            leaf = _as_tensor(leaf)
        dtype = _float_dtype(leaf)
        if dtype in _HALVES or (dtype and self.compute_dtype != "float32"):
            wanted = self._parameter_dtype() or self.compute_dtype
            leaf = leaf if dtype == wanted else keras.ops.cast(leaf, wanted)
        return masks.as_pair(leaf, mask)

    def _delivered(self, leaf: Any, mask: Any) -> Any:
        """Under the default policy an output keeps the model's own dtype."""
        if self.compute_dtype != "float32" and _float_dtype(leaf) not in (None, self.compute_dtype):
            if isinstance(leaf, keras.KerasTensor):
                leaf = keras.KerasTensor(leaf.shape, self.compute_dtype)
            else:
                leaf = keras.ops.cast(leaf, self.compute_dtype)
        return masks.attached(leaf, mask)

    # Calling

    def call(self, *args: Any, training: bool | None = None, **kwargs: Any) -> Any:
        if EXPORT.stand_in is not None:
            args, kwargs = trees.map_leaves(_with_own_mask, (args, kwargs))
            return masks.map_pairs(masks.attached, EXPORT.stand_in(self.guest, args, kwargs, has_masks=True))
        return self._backend.as_written(self._call)(args, kwargs, training)

    def _call(self, args: Args, kwargs: Kwargs, training: bool | None) -> Any:
        tensors = list(filter(keras.ops.is_tensor, trees.flatten((args, kwargs))[0]))
        if self._backend.are_placeholders(tensors):
            return masks.map_pairs(self._delivered, self._inferred(args, kwargs, keras.ops.zeros))
        if self._adopt() is None:
            if self._backend.are_traced(tensors):
                self._inferred(args, kwargs, keras.KerasTensor)
            else:
                self._backend.outside_traces(functools.partial(self.guest, *args, **kwargs))
            self._adopt()
        args, kwargs = trees.map_leaves(self._admitted, (args, kwargs))
        is_mixed = self.compute_dtype in _HALVES and self.variable_dtype == "float32"
        # A frozen layer runs in eval mode, as a frozen BatchNormalization does.
        mode = bool(training and self.trainable), self.compute_dtype if is_mixed else None
        y, penalty = self._caller(args, kwargs, *mode, self.generator)
        if penalty is not None:
            self.add_loss(penalty)
        return masks.map_pairs(self._delivered, y)

    def compute_mask(self, inputs: Any, previous_mask: Any = None) -> Any:
        """Return the masks of the outputs. A call attaches them itself, so only other callers ask."""
        leaves, structure = trees.flatten(inputs)
        given = trees.flatten(previous_mask)[0] if previous_mask is not None else [None] * len(leaves)
        aliases = [x if m is None else masks.attached(keras.ops.copy(x), m) for x, m in zip(leaves, given)]
        is_symbolic = any(isinstance(leaf, keras.KerasTensor) for leaf in leaves)
        with keras.StatelessScope():
            y = (self.compute_output_spec if is_symbolic else self.call)(structure.unflatten(aliases))
        return trees.map_leaves(internals.get_mask, y)

    def _set_mask_metadata(self, inputs: Any, outputs: Any, previous_mask: Any) -> None:
        """Keras would ask `compute_mask` after each call that has left an output without a mask."""
        masks.connect(outputs)

    # Shapes

    def compute_output_spec(self, *args: Any, training: bool | None = None, **kwargs: Any) -> Any:
        can_trace = keras.backend.backend() == "tensorflow" and not self._caller.has_callback
        if not can_trace or self._adopt() is None:
            y = masks.map_pairs(self._delivered, self._inferred(args, kwargs, keras.KerasTensor))
        if can_trace:
            y = self._traced(args, kwargs)
        nestings.teach_outputs(y)
        return y

    def compute_output_shape(self, *shapes: Any, **named_shapes: Any) -> Any:
        """Return the shapes of the outputs for float inputs of these shapes, or else for integer ones."""
        if not shapes and "input_shape" in named_shapes:
            shapes = (named_shapes.pop("input_shape"),)

        def for_dtype(dtype: str) -> Any:
            make = functools.partial(keras.KerasTensor, dtype=dtype)
            args = [keras.tree.map_shape_structure(make, shape) for shape in shapes]
            kwargs = {name: keras.tree.map_shape_structure(make, s) for name, s in named_shapes.items()}
            return trees.map_leaves(
                lambda y: getattr(y, "shape", y), self.compute_output_spec(*args, **kwargs)
            )

        try:
            return for_dtype(self.compute_dtype)
        except UnsupportedOperationError as error:  # A shape does not say that its entries are indices.
            try:
                return for_dtype("int32")
            except UnsupportedOperationError:
                raise error from error.__cause__

    def _traced(self, args: Args, kwargs: Kwargs) -> Any:
        """TensorFlow's trace knows which axes depend on the values, as those of vectorized text do."""

        def call(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = masks.map_pairs(masks.attached, structure.unflatten(args))
            found.append(trees.flatten(trees.map_leaves(_with_own_mask, self.call(*args, **kwargs))))
            return list(filter(keras.ops.is_tensor, found[-1][0]))

        found: list[tuple[list[Any], trees.Structure]] = []
        leaves, structure = trees.flatten(trees.map_leaves(_with_own_mask, (args, kwargs)))
        specs = iter(internals.traced_output_spec(self._backend.as_written(call), leaves))
        outputs, nesting = found[-1]
        y = nesting.unflatten([next(specs) if keras.ops.is_tensor(leaf) else leaf for leaf in outputs])
        return masks.map_pairs(masks.attached, y)

    def _inferred(self, args: Args, kwargs: Kwargs, make: Any) -> Any:
        """Return the outputs, with `make(shape, dtype)` for each array. This builds the model if need be."""
        args, kwargs = trees.map_leaves(self._admitted, (args, kwargs))
        declared, mask = self._caller.output_shapes, None
        if declared is not None:
            (args, kwargs), mask = masks.without_masks((args, kwargs))
        step, inputs = self._backend.make_step(self.guest, args, kwargs, (), (), False, has_masks=True)
        given = [Spec(tuple(x.shape), _numpy_dtype(x)) for x in inputs]
        if declared is not None and self._adopt() is None:
            self._backend.outside_traces(infer, step, given)
        specs = self._backend.outside_traces(infer, step, given, declared)
        self._adopt()
        narrowed = self._backend.traced.narrowed
        y = step.rebuild([spec and make(spec.shape, narrowed(spec.dtype).name) for spec in specs])[0]
        return y if mask is None else masks.with_mask_passed_on(y, mask)

    # Saving

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "model": files.describe(self.guest, self._caller.describer)}

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        options = dict(config)
        return cls(*files.rebuild(options.pop("model")), **options)

    def around_a_copy(self, memo: dict[int, Any]) -> Self:
        """Return a layer like this one, for a deep copy of the model."""
        options = {"name": self.name, "dtype": self.dtype_policy, "trainable": self.trainable}
        return type(self)(copy.deepcopy(self.guest, memo), self._caller.output_shapes, **options)

    def save_own_variables(self, store: Any) -> None:
        self._file.save(self._adopt(), store)

    def load_own_variables(self, store: Any) -> None:
        self._file.load(self._adopt(), store)

    # Keras goes on to the layers that it finds in these two attributes.

    @property
    def stages(self) -> list[Any]:
        return self._file.stages

    @property
    def module(self) -> Any:
        return self._file.module


def host_for(model: Model, output_shapes: Any = None, **options: Any) -> KerasHost:
    return KerasHost(model, output_shapes, **options)


def _backend_for(model: Model) -> Backend:
    name = keras.backend.backend()
    if name not in ("tensorflow", "torch", "jax"):
        raise NotAModelError(f"as_keras cannot run on {name}. Set KERAS_BACKEND to tensorflow, torch or jax")
    backend: Backend = framework_named(name).load("backend").BACKEND(model)
    return backend


def _as_tensor(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray | np.generic):
        if leaf.dtype.kind in "OSUT":
            return (
                convert(np.asarray(leaf), "tensorflow") if keras.backend.backend() == "tensorflow" else leaf
            )
        is_narrowed = leaf.dtype == "float64" and keras.backend.floatx() != "float64"
        return keras.ops.convert_to_tensor(leaf, "float32" if is_narrowed else None)
    arrays = arrays_of(leaf)
    if arrays is None or (keras.ops.is_tensor(leaf) and not hasattr(leaf, "assign")):
        return leaf
    if hasattr(leaf, "assign") and arrays.name in ("keras", keras.backend.backend()):
        return keras.ops.copy(leaf)
    return convert(leaf, keras.backend.backend(), copy=True)


def _with_own_mask(leaf: Any) -> Any:
    return masks.as_pair(leaf, internals.get_mask(leaf) if hasattr(leaf, "shape") else None)


def _float_dtype(leaf: Any) -> str | None:
    if not (isinstance(leaf, keras.KerasTensor) or keras.ops.is_tensor(leaf)):
        return None
    name = str(getattr(leaf.dtype, "name", leaf.dtype)).rpartition(".")[2]
    return name if "float" in name else None


def _numpy_dtype(x: Any) -> np.dtype[Any]:
    name = keras.backend.standardize_dtype(x.dtype)
    return np.dtype(object) if name == "string" else parse_dtype(name)
