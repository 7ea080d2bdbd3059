"""Finds the open axes of every array in a model, by running it at several sizes."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from bridges.arrays.memory import HostArray
from bridges.errors import ExportError
from bridges.export.examples import BATCH, Example, other_sizes
from bridges.export.recording import Recording
from bridges.models.model import Model

Shape = tuple[int | str, ...]

_LARGEST_EDGE = 1025  # A pass at a larger size might not fit in memory.


class Trials:
    """Passes on the example, and then with one more open axis resized in each, until all are.

    Attributes:
        sizes: The size of each open axis in each pass.
    """

    def __init__(self, model: Model, example: Example) -> None:
        self._model, self._example = model, example
        self.sizes = [example.sizes]
        self.recordings = [self._record(example.sizes)]
        for name in example.sizes:
            self._resize(name)
        if not example.sizes:  # A second pass still shows what changes from call to call.
            self.sizes.append({})
            self.recordings.append(self._record({}))
        self._name_axes()

    def _record(self, sizes: Mapping[str, int]) -> Recording:
        inputs = self._example.resized(sizes)
        return Recording(self._model, inputs.args, inputs.kwargs)

    def _resize(self, name: str) -> None:
        failures = []
        candidates = other_sizes(self._example.sizes[name])
        for size in candidates:
            sizes = self.sizes[-1] | {name: size}
            try:
                self.recordings.append(self._record(sizes))
            except Exception as error:  # Each framework refuses a shape with errors of its own.
                failures.append(error)
            else:
                self.sizes.append(sizes)
                return
        stage = "".join(f" ({note})" for note in getattr(failures[0], "__notes__", ())[:1])
        raise ExportError(
            f"the axis {name!r} cannot be left open, since the model fails at the sizes {candidates}{stage}. "
            "Say which axes are open with bridges.OpenAxes: OpenAxes(x) fixes all axes of x"
        ) from failures[0]

    def record_edges(self, doubtful: Iterable[tuple[str, int]]) -> Iterator[tuple[dict[str, int], Recording]]:
        """Yield further passes, at a batch of one and at these sizes of axes, where the model runs at all."""
        for name, size in dict.fromkeys([(BATCH, 1), *doubtful]):
            sizes = self.sizes[0] | {name: size}
            if name in self.sizes[0] and sizes not in self.sizes and size <= _LARGEST_EDGE:
                try:
                    recording = self._record(sizes)
                except (
                    Exception
                ):  # The size is beyond the model's own limits, so the file has nothing to match.
                    continue
                yield sizes, recording

    def add(self, sizes: dict[str, int], recording: Recording) -> None:
        """Count another pass among the trials. The last one stays last, since stages are traced at its sizes."""
        self.sizes.insert(1, sizes)
        self.recordings.insert(1, recording)
        self._name_axes()

    def _name_axes(self) -> None:
        self._names = {tuple(sizes[name] for sizes in self.sizes): name for name in self._example.sizes}

    def shape(self, place: str, arrays: Sequence[HostArray]) -> Shape:
        """Return the shape of an array, given its value in each pass. Axes that change alike get one name."""
        if len({array.ndim for array in arrays}) > 1:
            raise ExportError(
                f"{place} has an array whose number of axes changes: {[array.shape for array in arrays]}. "
                "If the model calls squeeze(), tell it which axis to remove"
            )
        return tuple(
            sizes[0] if len(set(sizes)) == 1 else self._names.setdefault(sizes, f"size_{len(self._names)}")
            for sizes in zip(*(array.shape for array in arrays))
        )
