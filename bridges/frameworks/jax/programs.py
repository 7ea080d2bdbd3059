"""A guest as a pure function of flat lists, with its compiled forward and backward passes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from bridges.arrays import trees
from bridges.arrays.framework import Array
from bridges.autodiff.tape import Flags, Gradients, Pullback
from bridges.autodiff.weights import Weight
from bridges.frameworks.jax.arrays import ARRAYS
from bridges.models.calls import Call
from bridges.models.watched import WatchedGuest


@jax.tree_util.register_static
@dataclass(eq=False)
class Layout:
    """What a trace learned. It leaves `jit` as a static output, so each compiled shape has its own."""

    structure: trees.Structure
    constants: list[Any]  # the leaves that are no arrays
    updated: list[int]  # the weights whose new values follow the outputs
    vjp: Any = None
    forwarded: tuple[int | None, ...] = ()  # for each residual, the primal that it is, if it is one


def _replaced(items: Sequence[Any], indices: Sequence[int], values: Sequence[Any]) -> list[Any]:
    result = list(items)
    for index, value in zip(indices, values):
        result[index] = value
    return result


def _is_inexact(x: Any) -> bool:
    return x is not None and bool(jnp.issubdtype(x.dtype, jnp.inexact))


def conjugated(arrays: Sequence[Array | None]) -> list[Array | None]:
    """JAX's complex gradients are the conjugates of the other frameworks'."""
    return [jnp.conj(x) if x is not None and x.dtype.kind == "c" else x for x in arrays]


def are_new(results: Sequence[Array | None], arguments: Sequence[Array]) -> bool:
    """XLA gives each result of a compiled call a buffer of its own, but JAX may hand an argument back."""
    return not jax.config.jax_disable_jit and set(map(id, results)).isdisjoint(map(id, arguments))


class Function:
    """From a list of arrays to a list of arrays or Nones. Its gradient is a `Function` again."""

    def __init__(self, function: Callable[[list[Any]], list[Any]], sources: list[int], compile: bool) -> None:
        self.function, self.sources, self.compile = function, sources, compile
        self.run = jax.jit(function) if compile else function
        self._gradients: dict[tuple[Flags, Flags], Function] = {}

    def gradient(self, count: int, given: Flags, wanted: Flags) -> "Function":
        """Takes this function's `count` arguments and then the cotangents. It computes the outputs anew."""
        if (given, wanted) not in self._gradients:
            chosen = [source for source, flag in zip(self.sources, wanted) if flag]

            def gradient(arguments: list[Any]) -> list[Any]:
                primals, cotangents = arguments[:count], [x for x in arguments[count:] if x is not None]

                def outputs(sources: list[Array]) -> list[Array]:
                    results = self.function(_replaced(primals, chosen, sources))
                    return [y for y, flag in zip(results, given) if flag]

                pull = jax.vjp(outputs, [primals[index] for index in chosen])[1]
                found = iter(conjugated(pull(conjugated(cotangents))[0]))
                return [next(found) if flag else None for flag in wanted]

            sources = [*self.sources, *range(count, count + len(given))]
            self._gradients[given, wanted] = Function(gradient, sources, self.compile)
        return self._gradients[given, wanted]


class Program:
    """The primals are the input arrays, and then the values of all weights."""

    def __init__(self, guest: WatchedGuest, call: Call, positions: list[int], watcher: Any) -> None:
        compile = watcher is not None
        self.guest, self.mode, self.structure, self.positions = guest, call.mode, call.structure, positions
        self.constants = _replaced(call.leaves, positions, [None] * len(positions))
        self.weights: list[Weight] = list(guest.known_weights.values())
        places = {key: place for place, key in enumerate([*positions, *self.weights])}
        self.sources = [places[key] for key in (*call.tracked, *call.weights)]
        self.compilations = 0
        jit = jax.jit if compile else lambda function, **options: function
        self.forward = (
            jit(lambda primals: watcher.run(lambda: self._forward(primals))) if compile else self._forward
        )
        self.backward = jit(self._backward, static_argnums=2)
        self.again = Function(lambda primals: self._pure(primals)[0], self.sources, compile)

    def _pure(self, primals: list[Array]) -> tuple[list[Array | None], list[Array], Layout]:
        count = len(self.positions)
        tensors, values = primals[:count], primals[count:]
        if self.mode.precision and not self.guest.casts_itself:
            tensors = [self._narrowed(x) for x in tensors]
            values = [self._narrowed(x) if w.is_parameter else x for w, x in zip(self.weights, values)]
        inputs = self.structure.unflatten(_replaced(self.constants, self.positions, tensors))
        outputs, after = self.guest.call_with(dict(zip(self.weights, values)), inputs, self.mode)
        leaves, structure = trees.flatten(outputs)
        updated = [
            i
            for i, weight in enumerate(self.weights)
            if not weight.is_parameter and after[i] is not values[i]
        ]
        arrays = [y if isinstance(y, jax.Array) else None for y in leaves]
        constants = [None if isinstance(y, jax.Array) else y for y in leaves]
        return (
            arrays,
            [after[i].astype(values[i].dtype) for i in updated],
            Layout(structure, constants, updated),
        )

    def _narrowed(self, x: Array) -> Array:
        return x.astype(self.mode.precision) if x.dtype == "float32" else x

    def _forward(self, primals: list[Array]) -> tuple[list[Array | None], list[Array], Layout, list[Array]]:
        self.compilations += 1
        if not self.sources:
            return *self._pure(primals), []

        def differentiable(sources: list[Array]) -> tuple[list[Array], Any]:
            results = self._pure(_replaced(primals, self.sources, sources))
            return list(filter(_is_inexact, results[0])), results

        _, vjp, (arrays, state, layout) = jax.vjp(
            differentiable, [primals[i] for i in self.sources], has_aux=True
        )
        residuals, layout.vjp = jax.tree.flatten(vjp)
        # XLA would copy an argument that is returned, which is every weight matrix.
        places = {id(primal): place for place, primal in enumerate(primals)}
        layout.forwarded = tuple(places.get(id(residual)) for residual in residuals)
        return arrays, state, layout, [r for r, place in zip(residuals, layout.forwarded) if place is None]

    def _backward(
        self, held: tuple[Layout, list[Array]], cotangents: list[Array], wanted: Flags
    ) -> Gradients:
        layout, residuals = held
        [gradients] = layout.vjp.unflatten(residuals)(conjugated(cotangents))
        return conjugated([gradient if flag else None for gradient, flag in zip(gradients, wanted)])


class RecomputingPullback(Pullback):
    arrays = ARRAYS

    def __init__(self, function: Function, primals: list[Any]) -> None:
        self.function, self.primals = function, primals

    def __call__(self, cotangents: Gradients, wanted: Sequence[bool], retain: bool) -> Gradients:
        return self.differentiate(cotangents, wanted)[0]

    def differentiate(self, cotangents: Gradients, wanted: Sequence[bool]) -> tuple[Gradients, Pullback]:
        given = tuple(array is not None for array in cotangents)
        gradient = self.function.gradient(len(self.primals), given, tuple(wanted))
        arguments = [*self.primals, *cotangents]
        return gradient.run(arguments), RecomputingPullback(gradient, arguments)


class ResidualPullback(RecomputingPullback):
    def __init__(
        self,
        program: Program,
        primals: list[Array],
        layout: Layout,
        residuals: list[Array],
        floats: list[bool],
    ) -> None:
        super().__init__(program.again, primals)
        self.program, self.layout, self.residuals, self.floats = program, layout, residuals, floats

    def __call__(self, cotangents: Gradients, wanted: Sequence[bool], retain: bool) -> Gradients:
        # Leaving out an output is not the same as zeros: zero times an infinite derivative is NaN.
        if [array is not None for array in cotangents] != self.floats:
            return super().__call__(cotangents, wanted, retain)
        own = iter(self.residuals)
        residuals = [next(own) if place is None else self.primals[place] for place in self.layout.forwarded]
        given = [array for array in cotangents if array is not None]
        gradients: Gradients = self.program.backward((self.layout, residuals), given, tuple(wanted))
        self.gave_new = self.program.again.compile and are_new(gradients, given + residuals)
        return gradients

    def differentiate(self, cotangents: Gradients, wanted: Sequence[bool]) -> tuple[Gradients, Pullback]:
        self.gave_new = False  # the second derivative may hold them
        return super().differentiate(cotangents, wanted)

    def is_fresh(self, gradient: Array) -> bool:
        return self.gave_new
