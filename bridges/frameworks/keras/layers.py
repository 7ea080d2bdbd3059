"""What Keras 3 and tf_keras have in common. This module imports neither."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from bridges.arrays import trees
from bridges.arrays.framework import Array
from bridges.autodiff.weights import Weight
from bridges.models.guest import Inputs, Mode, Outputs
from bridges.models.watched import WatchedGuest

# What calling, compiling or fitting a model changes, and its results do not depend on.
BOOK_KEEPING = frozenset(
    """
    _losses _loss_ids _called _inbound_nodes _outbound_nodes _inbound_nodes_value _outbound_nodes_value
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
    library: Any  # the module `keras` or `tf_keras`

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._was_built = False
        self.layers: list[Any] = []
        self.weights()

    # What the two libraries spell differently

    def penalty_terms(self, counted: Sequence[Hashable]) -> list[Array]:
        """What the last call gave to `add_loss`, and the values of the regularisers in `counted`."""
        raise NotImplementedError

    def total(self, terms: list[Array]) -> Array:
        """The sum of all entries, in the model's float type."""
        raise NotImplementedError

    def set_mask(self, x: Array, mask: Array) -> None:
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
        """The layers of a Sequential or Functional model, by position."""
        if not isinstance(node, self.library.Sequential) and type(node).__name__ != "Functional":
            return {}
        layers = (layer for layer in node.layers if not isinstance(layer, self.library.layers.InputLayer))
        return {str(index): layer for index, layer in enumerate(layers)}

    def find_weights(self) -> dict[str, Weight]:
        self.layers = self.parts(self.is_layer)
        return super().find_weights()

    def is_built(self) -> bool:
        if not self._was_built:  # a subclass can count as built before the layers in it are
            self.weights()
            self._was_built = self.owner.built and all(
                layer.built or self.was_called for layer in self.layers
            )
        return self._was_built

    @property
    def was_called(self) -> bool:
        return bool(getattr(self.owner, "_called", True))

    def will_have_narrow_weights(self) -> bool:
        return not self.is_built() and self.owner.variable_dtype != "float64"

    def build(self, inputs: Inputs) -> None:
        self(inputs, Mode(False))
        self._was_built = True

    def entry_point(self) -> Callable[..., Any]:
        return self.model.call if self.model is self.owner else self.model  # type: ignore[no-any-return]

    def takes_masks(self, mode: Mode) -> bool:
        return True

    def __call__(self, inputs: Inputs, mode: Mode) -> Outputs:
        if inputs.masks:
            for leaf, mask in zip(trees.flatten(inputs[:2])[0], inputs.masks):
                if mask is not None:
                    self.set_mask(leaf, mask)
        kwargs = self.with_defaults(inputs, training=mode.training)
        if self.model is self.owner and "training" not in self.arguments[: len(inputs.args)]:
            kwargs.setdefault("training", mode.training)  # a layer hands it on even if it has no use for it
        try:
            y = self.model(*inputs.args, **kwargs)
            terms = self.penalty_terms(mode.regularizers) if mode.penalized else []
        finally:
            self.owner._clear_losses()  # they would keep this pass's graph alive
        masks = tuple(map(self.get_mask, trees.flatten(y)[0]))
        return Outputs(
            y, self.total(terms) if terms else None, masks if any(mask is not None for mask in masks) else ()
        )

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
            return not (layer.go_backwards and layer.return_sequences)  # the padding would come first
        if isinstance(layer, kinds.LayerNormalization | kinds.Softmax):
            axes = layer.axis if isinstance(layer.axis, list | tuple) else [layer.axis]
            return all(axis == -1 or axis >= 2 for axis in axes)
        if isinstance(layer, kinds.Bidirectional | kinds.GlobalAveragePooling1D):
            return True
        if isinstance(layer, kinds.Embedding):
            return False  # it replaces the mask with one of its own, or none
        return isinstance(
            layer, kinds.Dense | kinds.Dropout | kinds.Activation | kinds.ReLU | kinds.BatchNormalization
        )
