"""Models made of models. They only run forward; the tape does the rest."""

import copy
from collections.abc import Mapping
from typing import Any, Self

from bridges.arrays import trees
from bridges.arrays.devices import parse_device
from bridges.autodiff import ops
from bridges.autodiff.values import Value
from bridges.errors import ArgumentError
from bridges.models.arguments import ArgsKwargs
from bridges.models.model import Args, Kwargs, Model
from bridges.models.passes import Pass
from bridges.models.wrap import wrap


class Combinator(Model):
    def __init__(self, name: str, positional: Args, named: Kwargs) -> None:
        if not positional and not named:
            raise ArgumentError(f"{name} needs at least one stage")
        for key in named:
            if not key.isidentifier():
                raise ArgumentError(f"a stage's name must be an identifier, not {key!r}")
        self.name = name
        given = {str(index): stage for index, stage in enumerate(positional)} | named
        wrapped = {id(stage): wrap(stage) for stage in given.values()}
        self._stages = {key: wrapped[id(stage)] for key, stage in given.items()}

    def stages(self) -> Mapping[str, Model]:
        return self._stages

    def with_stages(self, stages: Mapping[str, Model]) -> Self:
        changed = copy.copy(self)
        changed._stages = dict(stages)
        return changed

    def __getitem__(self, key: int | str) -> Model:
        return self._stages[key] if isinstance(key, str) else list(self._stages.values())[key]

    def run_stage(self, key: str, run: Pass, args: Args, kwargs: Kwargs) -> Any:
        outer, run.path = run.path, f"{run.path}{key}."
        try:
            return self._stages[key].run(run, args, kwargs)
        finally:
            run.path = outer


class Wrapper(Model):
    """A combinator around one stage, whose weights keep their names, so that its checkpoints still fit."""

    def __init__(self, stage: Any) -> None:
        self.stage = wrap(stage)

    def stages(self) -> Mapping[str, Model]:
        return {"": self.stage}

    def with_stages(self, stages: Mapping[str, Model]) -> Self:
        changed = copy.copy(self)
        changed.stage = stages[""]
        return changed


class Chain(Combinator):
    def run(self, run: Pass, args: Args, kwargs: Kwargs) -> Any:
        for key in self._stages:
            args, kwargs = (self.run_stage(key, run, args, kwargs),), {}
        return args[0]


def chain(*stages: Any, **named: Any) -> Combinator:
    """The first stage gets the arguments, and each later one the previous output as one argument.

    Stages given as keywords go by that name, the others by their position.
    """
    return Chain("chain", stages, named)


class Select(Model):
    def __init__(self, keys: tuple[Any, ...]) -> None:
        self.keys, self.name = keys, f"select({', '.join(map(repr, keys))})"

    def run(self, run: Pass, args: Args, kwargs: Kwargs) -> Any:
        node = (
            ArgsKwargs(args, kwargs) if args and kwargs else kwargs or (args[0] if len(args) == 1 else args)
        )
        for key in self.keys:
            offered = trees.children(node) or {}
            if key not in offered and isinstance(key, int) and -len(offered) <= key < len(offered):
                key = list(offered)[key]
            if key not in offered:
                found = f"has the keys {list(offered)}" if offered else "is no container"
                raise ArgumentError(f"stage {run.label(self.name)} cannot find {key!r}: its input {found}")
            node = offered[key]
        return node

    def __repr__(self) -> str:
        return self.name


def select(key: Any, *deeper: Any) -> Model:
    """A stage that picks an item or field of its input, by key or index. Of several arguments it picks one."""
    return Select((key, *deeper))


class Permute(Model):
    def __init__(self, axes: tuple[int, ...]) -> None:
        self.name = f"permute({', '.join(map(repr, axes))})"
        is_whole = all(type(axis) is int and -len(axes) <= axis < len(axes) for axis in axes)
        if not is_whole or len({axis % len(axes) for axis in axes}) < max(len(axes), 1):
            raise ArgumentError(f"{self.name} must name each axis once, as in permute(0, 2, 3, 1)")
        self.axes = tuple(axis % len(axes) for axis in axes)

    def run(self, run: Pass, args: Args, kwargs: Kwargs) -> Any:
        x = args[0] if len(args) == 1 and not kwargs else None
        axes = self.axes if run.batch is None else (0, *(axis + 1 for axis in self.axes))
        if type(x) is not Value or len(x.shape) != len(axes):
            found = f"shape {x.shape}" if type(x) is Value else "something else. Pick it with bridges.select"
            raise ArgumentError(
                f"stage {run.label(self.name)} needs one array with {len(self.axes)} axes, but got {found}"
            )
        y = ops.permute(run.tape, x, axes)
        if x.mask is not None and axes[: len(x.mask.shape)] == tuple(range(len(x.mask.shape))):
            y.mask = x.mask
        if run.observer is not None and y is not x:
            run.observer.operation("permute", [x], [y], axes=axes)
        return y

    def __repr__(self) -> str:
        return self.name


def permute(*axes: int) -> Model:
    """A stage that reorders the axes of its input, as `numpy.transpose` does.

    `permute(0, 2, 3, 1)` takes torch's channels-first images to Keras's channels-last, and
    `permute(0, 3, 1, 2)` takes them back. Nothing is copied if the memory already lies that way.
    """
    return Permute(tuple(axes[0]) if len(axes) == 1 and isinstance(axes[0], tuple | list) else axes)


class Unpack(Wrapper):
    name = "unpack"

    def run(self, run: Pass, args: Args, kwargs: Kwargs) -> Any:
        packed = args[0] if len(args) == 1 else None
        if isinstance(packed, ArgsKwargs):
            return self.stage.run(run, tuple(packed.args), packed.kwargs | kwargs)
        if isinstance(packed, list | tuple):
            return self.stage.run(run, tuple(packed), kwargs)
        if (fields := trees.children(packed)) is None:
            raise ArgumentError(f"stage {run.label(self.name)} needs one tuple, list, mapping or ArgsKwargs")
        return self.stage.run(run, (), fields | kwargs)


def unpack(stage: Any) -> Model:
    """Spread a tuple or list over the stage's positional arguments, or a mapping over its keywords."""
    return Unpack(stage)


class Frozen(Wrapper):
    name = "frozen"
    freezes = True

    def run(self, run: Pass, args: Args, kwargs: Kwargs) -> Any:
        return self.stage.run(run.but(frozen=True), args, kwargs)


def frozen(stage: Any) -> Model:
    """Run the stage in eval mode, with no gradients for its parameters. Gradients still pass through it."""
    return Frozen(stage)


class OnDevice(Wrapper):
    def __init__(self, stage: Any, device: Any) -> None:
        super().__init__(stage)
        self.device = parse_device(device)
        self.name = "with_cpu" if self.device == "cpu" else "with_device"
        self.stage.move(self.device)

    def move(self, device: str) -> None:
        pass

    def run(self, run: Pass, args: Args, kwargs: Kwargs) -> Any:
        first = next((leaf for leaf in trees.flatten((args, kwargs))[0] if type(leaf) is Value), None)
        y = self.stage.run(run.but(device=self.device), args, kwargs)

        def bring_back(leaf: Any) -> Any:
            if first is None or type(leaf) is not Value or leaf.device == first.device:
                return leaf
            moved = leaf.moved(
                leaf.arrays if leaf.arrays.reaches(first.device) else first.arrays, first.device
            )
            if run.observer is not None:
                run.observer.operation("identity", [leaf], [moved])
            return moved

        return trees.map_leaves(bring_back, y)


def with_device(stage: Any, device: Any) -> Model:
    """Move the stage to a device and keep it there. Outputs and gradients return to where the inputs were."""
    return OnDevice(stage, device)


def with_cpu(stage: Any) -> Model:
    """Short for `with_device(stage, "cpu")`."""
    return OnDevice(stage, "cpu")
