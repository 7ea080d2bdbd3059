"""What Keras 3 and tf_keras have in common. This module imports neither."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from bridges.arrays import trees
from bridges.arrays.framework import Array
from bridges.autodiff.weights import Weight
from bridges.models.guest import Inputs, Mode, Outputs
from bridges.models.tracing.watched import WatchedGuest

# What calling, compiling or fitting a model changes, and its results do not depend on.
BOOK_KEEPING = frozenset(
    """
    _losses _loss_ids _losses_override _called _inbound_nodes _outbound_nodes _inbound_nodes_value _outbound_nodes_value
    _tracker _thread_local _torch_params _parameters _modules _buffers _parent_path _path
    optimizer loss history compiled _compile_loss _compile_metrics _compile_config _loss_tracker _metrics
    compiled_loss compiled_metrics _train_counter _test_counter _predict_counter _steps_per_execution
    train_function test_function predict_function train_tf_function stop_training stop_evaluating
    stop_predicting _self_unconditional_checkpoint_dependencies _self_unconditional_dependency_names
    _self_saveable_object_factories _obj_reference_counts_dict _checkpoint _self_setattr_tracking
    """.split()  # noqa: SIM905
)


class LayerGuest(WatchedGuest):
    """A Keras layer or model, or one of its methods."""

    ignored = BOOK_KEEPING
    wants_text_as_array = True
    library: Any  # This is the module `keras` or `tf_keras`.
    takes_values = False  # Whether `call_with` leaves the model's own variables alone.

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.layers: list[Any] = []
        self.weights()

    # What the two libraries spell differently

    def set_mask(self, x: Array, mask: Array | None) -> None:
        x._keras_mask = mask

    def get_mask(self, x: Any) -> Array | None:
        return getattr(x, "_keras_mask", None)

    # The guest

    @property
    def name(self) -> str:
        return type(self.owner).__name__

    @property
    def runs_eagerly(self) -> bool:  # type: ignore[override]
        return bool(getattr(self.owner, "run_eagerly", False))

    def is_layer(self, node: Any) -> bool:
        return isinstance(node, self.library.layers.Layer)

    def is_part(self, node: Any) -> bool:
        return self.is_layer(node) or isinstance(node, self.library.regularizers.Regularizer)

    def named_parts(self, node: Any) -> Mapping[str, Any]:
        return self.graph_layers(node)

    def graph_layers(self, node: Any) -> Mapping[str, Any]:
        """Return the layers of a Sequential or Functional model, by position."""
        if not isinstance(node, self.library.Sequential) and type(node).__name__ != "Functional":
            return {}
        layers = (layer for layer in node.layers if not isinstance(layer, self.library.layers.InputLayer))
        return {str(index): layer for index, layer in enumerate(layers)}

    def find_weights(self) -> dict[str, Weight]:
        self.layers = self.parts(self.is_layer)
        return super().find_weights()

    def is_built(self) -> bool:
        if not self.was_built:  # A subclass can count as built before the layers in it are.
            self.weights()
            # `TextVectorization` never builds its lookup layer, which has no weights anyway.
            lookups = self.library.layers.StringLookup
            self.was_built = self.owner.built and all(
                layer.built or self.was_called or isinstance(layer, lookups) for layer in self.layers
            )
        return self.was_built

    @property
    def was_called(self) -> bool:
        return bool(getattr(self.owner, "_called", True))

    def will_have_narrow_weights(self) -> bool:
        return not self.is_built() and self.owner.variable_dtype != "float64"

    def build(self, inputs: Inputs) -> None:
        self(inputs, Mode(False))
        self.was_built = True

    def entry_point(self) -> Callable[..., Any]:
        return self.model.call if self.model is self.owner else self.model  # type: ignore[no-any-return]

    def takes_masks(self, mode: Mode) -> bool:
        return True

    def keywords(self, inputs: Inputs, mode: Mode) -> dict[str, Any]:
        """Return the caller's keywords, with `training` unless the caller has given it."""
        kwargs = self.with_defaults(inputs, training=mode.training)
        if self.model is self.owner and "training" not in self.arguments[: len(inputs.args)]:
            kwargs.setdefault("training", mode.training)  # A layer hands it on even if it has no use for it.
        return kwargs

    def run_layers(self, inputs: Inputs, mode: Mode) -> Outputs:
        """Call the model with its masks and its mode. The penalty is left to the subclass."""
        marked = []
        if inputs.masks:
            # A mask is an attribute, so it goes on an alias: the caller's tensor may be in other calls.
            leaves, structure = trees.flatten(inputs[:2])
            for index, mask in enumerate(inputs.masks):
                if mask is not None:
                    leaves[index] = leaves[index][...]
                    marked.append(leaves[index])
                    self.set_mask(leaves[index], mask)
            inputs = Inputs(*structure.unflatten(leaves))
        try:
            y = self.model(*inputs.args, **self.keywords(inputs, mode))
            masks = tuple(map(self.get_mask, trees.flatten(y)[0]))
        finally:
            for leaf in marked:  # JAX's alias is the array itself.
                self.set_mask(leaf, None)
        return Outputs(y, None, masks if any(mask is not None for mask in masks) else ())

    def ignores_padding(self) -> bool:
        return self.model is self.owner and self._honours_masks(self.owner)

    def padding_arguments(self) -> Sequence[str]:
        # Containers and Keras's own layers take a mask whether or not they honour it.
        is_own = type(self.owner).__module__.partition(".")[0] == self.library.__name__
        return () if is_own else self.arguments

    def _honours_masks(self, layer: Any) -> bool:
        kinds = self.library.layers
        if inner := self.graph_layers(layer):
            steps = getattr(layer, "operations", None) if type(layer).__name__ == "Functional" else None
            return all(map(self.is_layer, steps or ())) and all(map(self._honours_masks, inner.values()))
        if isinstance(layer, kinds.RNN):
            return not (layer.go_backwards and layer.return_sequences)  # The padding would come first.
        if isinstance(layer, kinds.LayerNormalization | kinds.Softmax):
            axes = layer.axis if isinstance(layer.axis, list | tuple) else [layer.axis]
            return all(axis == -1 or axis >= 2 for axis in axes)
        if isinstance(layer, kinds.Bidirectional | kinds.GlobalAveragePooling1D):
            return True
        if isinstance(layer, kinds.Embedding):
            return False  # It replaces the mask with one of its own, or with none.
        return isinstance(
            layer, kinds.Dense | kinds.Dropout | kinds.Activation | kinds.ReLU | kinds.BatchNormalization
        )
