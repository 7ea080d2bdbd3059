"""Names a file's inputs after the model's arguments, and its outputs after their keys."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from bridges.arrays import trees
from bridges.export.examples import Example
from bridges.export.recording import GuestCall, Recording, array_positions

Path = tuple[Any, ...]


def name_inputs_and_outputs(example: Example, recording: Recording) -> tuple[list[str], list[str]]:
    paths = _paths(example.structure)
    inputs = []
    for index, position in zip(recording.inputs, example.positions):
        kind, argument, *keys = paths[position]
        if kind == "kwargs":
            inputs.append(_name("input", [argument, *keys]))
        else:
            numbered = (
                "input" if len({path[1] for path in paths if path[0] == kind}) == 1 else f"input_{argument}"
            )
            inputs.append(_name(_parameter_taking(index, len(keys), recording) or numbered, keys))
    paths = _paths(recording.structure)
    outputs = [_name("output", paths[position]) for position in array_positions(recording.result)]
    names = _distinct(inputs + outputs)
    return names[: len(inputs)], names[len(inputs) :]


def _paths(structure: trees.Structure) -> list[Path]:
    """Return the keys that lead to each leaf. The fields of a named tuple go by their names."""
    return [
        tuple(getattr(entry, "field", entry.entry) for entry in accessor)
        for accessor in structure.accessors()
    ]


def _name(root: str, keys: Sequence[Any]) -> str:
    """Join the keys. A key that is a word says enough without the root before it."""
    return "_".join(map(str, keys if keys and keys[0] and isinstance(keys[0], str) else [root, *keys]))


def _parameter_taking(index: int, depth: int, recording: Recording) -> str | None:
    """Return the name by which the first stage that takes an array knows the argument that holds it."""
    for step in recording.steps:
        if isinstance(step.action, GuestCall) and index in step.inputs:
            position = step.action.input_positions[step.inputs.index(index)]
            kind, argument, *keys = _paths(step.action.call.structure)[position]
            parameters = list(
                itertools.takewhile(lambda name: name != "args", step.action.shim.guest.arguments)
            )
            if kind == "args" and len(keys) == depth and argument < len(parameters):
                return str(parameters[argument])
            return argument if kind == "kwargs" and len(keys) == depth else None
    return None


def _distinct(names: Iterable[str]) -> list[str]:
    taken: list[str] = []
    for name in names:
        candidates = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(1)))
        taken.append(next(candidate for candidate in candidates if candidate not in taken))
    return taken
