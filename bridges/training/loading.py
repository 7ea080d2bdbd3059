"""Puts a checkpoint into a model, entirely or not at all.

A load has no room in memory for a second copy of the weights. So it checks every entry first, and only then
writes them one by one. Where a model's own code takes part, which can fail at any point, the old weights
wait in a temporary file.
"""

import functools
from collections.abc import Callable, Mapping
from typing import IO

from bridges.autodiff.weights import Weight
from bridges.errors import BridgesError, CheckpointError
from bridges.interrupts import uninterrupted
from bridges.models.model import Model
from bridges.training import archive
from bridges.training.archive import Archive
from bridges.training.entries import Change, Entry, check_fit, shims_of, under
from bridges.training.files import scratch_file
from bridges.training.keepers import Keeper, keepers_of
from bridges.training.migrations import migrated
from bridges.training.nestings import decode
from bridges.training.optimizers import Optimizer
from bridges.training.saving import saved_weights, weight_entries


class Load:
    """One load into the stages that are built.

    Args:
        may_wait: Whether a stage that is not built takes its part later.
        only: The prefix of a stage that was not built when `load` was called, and now takes its part.
    """

    def __init__(
        self,
        stored: Archive,
        model: Model,
        optimizer: Optimizer | None,
        may_wait: bool,
        only: str | None = None,
    ) -> None:
        self.model, self.optimizer, self.only = model, optimizer, only
        self.stored = migrated(stored, saved_weights(model)) if stored.version == 1 else stored
        self.shims = {prefix: shim for prefix, shim in shims_of(model).items() if only in (None, prefix)}
        self.unbuilt = tuple(prefix for prefix, shim in self.shims.items() if not shim.guest.is_built())
        self.waiting = self.unbuilt if may_wait else ()
        self.values = {
            name: entry for name, entry in self.stored_under("weights/").items() if self.covers(name)
        }
        self.weights = self.find_weights()

    def run(self) -> None:
        self.check_optimizer()
        states = self.plan_keepers()
        # A keeper may create or resize weights, so those of its stage are checked once it has run.
        flexible = tuple(keeper.stage for keeper, _ in states.values())
        self.check_weights(lambda name: not name.startswith(flexible))
        uninterrupted(self.commit, states)

    def commit(self, states: Mapping[str, tuple[Keeper, object]]) -> None:
        undo: list[Change] = []
        with scratch_file() as backup:
            try:
                self.set_generators(undo)
                if states:
                    old = [keeper.snapshot() for keeper, _ in states.values()]
                    archive.write(backup, weight_entries(self.weights), {})
                    # The keepers need the old weights in order to go back, and may then disturb them.
                    put_back = functools.partial(self.put_back, backup)
                    undo += [put_back, *old, put_back]
                    self.write_through_keepers(states)
                for change in self.plan_rest():
                    change()
                if not states:
                    _write_fitting(self.weights, self.values)
            except BaseException as error:
                _roll_back(undo, error)
                raise

    # Finding the parts

    def stored_under(self, prefix: str) -> dict[str, Entry]:
        return under(self.stored.entries, prefix)

    def covers(self, name: str) -> bool:
        return name.startswith(self.only or "") and not name.startswith(self.waiting)

    def find_weights(self) -> dict[str, Weight]:
        return {name: weight for name, weight in saved_weights(self.model).items() if self.covers(name)}

    # Checking

    def check_optimizer(self) -> None:
        held, wanted = self.stored.description.get("optimizer"), type(self.optimizer).__name__
        if self.optimizer is not None and held != wanted:
            raise CheckpointError(
                f"the checkpoint holds {f'the state of {held}' if held else 'no optimizer'}, not of "
                f"{wanted}. Leave optimizer= out to load the weights alone"
            )
        if held and not isinstance(self.stored.description.get("steps"), int):
            raise CheckpointError("the checkpoint has no step count, so it is damaged. Copy or save it again")

    def check_weights(self, is_final: Callable[[str], bool]) -> None:
        for name in filter(is_final, self.values):
            if name not in self.weights and name.startswith(self.unbuilt):
                raise CheckpointError(
                    f"the model has no weight {name!r} yet. Call it once before loading, or load into what "
                    "bridges.wrap returned and then call that"
                )
            if name not in self.weights:
                raise CheckpointError(
                    f"the checkpoint has the entry {name!r}, but the model has no such weight"
                )
        for name, weight in self.weights.items():
            if is_final(name):
                check_fit(self.values.get(name), repr(name), weight, weight.dtype)

    def plan_keepers(self) -> dict[str, tuple[Keeper, object]]:
        """Return the keepers that run now, each with its stored state."""
        parts: dict[str, dict[str, Entry]] = {}
        for name, entry in self.stored_under("state/").items():
            path, _, key = name.rpartition("/")
            parts.setdefault(path + "/", {})[key] = entry
        keepers, states = keepers_of(self.shims), {}
        for path in parts.keys() - keepers.keys():
            if self.covers(path):
                raise CheckpointError(
                    f"the checkpoint has the state {path!r}, but the model has no such part"
                )
        for path, keeper in keepers.items():
            if not (self.covers(path) or (keeper.precedes_weights and path in parts)):
                continue
            if path not in parts and self.stored.version > 1 and keeper.collect() is not None:
                raise CheckpointError(
                    f"the checkpoint has no state {path!r}. Was it saved from another model?"
                )
            states[path] = keeper, decode(parts[path], keeper) if path in parts else None
        return states

    def plan_rest(self) -> list[Change]:
        """Check what comes after the weights, and return the changes that it makes."""
        changes: list[Change] = [functools.partial(_drop_gradients, self.weights)]
        if self.optimizer is not None:
            shims = {prefix: shim for prefix, shim in self.shims.items() if prefix not in self.waiting}
            changes = self.optimizer.history.plan_load(self.stored.entries, self.weights, shims) + changes
            if self.only is None:
                changes.append(functools.partial(self.set_counters, self.optimizer))
        for prefix in self.waiting:
            held = {
                name: Entry.of_array(entry.read())
                for name, entry in self.stored.entries.items()
                if name.partition("/")[2].startswith(prefix)
            }
            finish = functools.partial(self.finish, self.stored._replace(entries=held), prefix)
            changes.append(functools.partial(setattr, self.shims[prefix], "on_built", finish))
        return changes

    # Writing

    def finish(self, stored: Archive, prefix: str) -> None:
        Load(stored, self.model, self.optimizer, False, prefix).run()

    def write_through_keepers(self, states: Mapping[str, tuple[Keeper, object]]) -> None:
        try:
            misfits = _write_fitting(self.weights, self.values)
        except BridgesError:
            self.check_weights(lambda name: True)  # This names the entry.
            raise
        for path, (keeper, state) in states.items():
            try:
                keeper.restore(state, under(misfits, keeper.stage))
            except Exception as error:
                self.check_weights(misfits.__contains__)
                raise CheckpointError(f"the model refuses the state {path!r}: {error}") from error
        self.weights = self.find_weights()
        self.check_weights(lambda name: True)
        _write_fitting(self.weights, misfits)

    def put_back(self, backup: IO[bytes]) -> None:
        backup.seek(0)
        weights, old = self.find_weights(), under(archive.read(backup, "the backup").entries, "weights/")
        for name, entry in _write_fitting(weights, old).items():
            if name in weights:  # A keeper has resized it.
                weights[name].bind(entry.fit(weights[name], entry.dtype))

    def set_generators(self, undo: list[Change]) -> None:
        if self.optimizer is not None and self.only is None:
            undo += [functools.partial(s.set_random_state, s.random_state()) for s in self.shims.values()]
            for prefix, shim in self.shims.items():
                states = self.stored_under(f"random/{prefix}/")
                shim.set_random_state({name: entry.read() for name, entry in states.items()})

    def set_counters(self, optimizer: Optimizer) -> None:
        optimizer.steps = int(self.stored.description["steps"])
        for prefix, shim in self.shims.items():
            if shim.loss_scale and (entry := self.stored.entries.get(f"scale/{prefix}")):
                scale, passes = entry.read()
                shim.loss_scale.scale, shim.loss_scale.clean_passes = float(scale), int(passes)


def _write_fitting(weights: Mapping[str, Weight], entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """Write each entry that has a weight of its shape, and return the others."""
    misfits = {}
    for name, entry in entries.items():
        if (weight := weights.get(name)) is not None and weight.shape == entry.shape:
            weight.write(entry.fit(weight, weight.dtype))
        else:
            misfits[name] = entry
    return misfits


def _drop_gradients(weights: Mapping[str, Weight]) -> None:
    for weight in weights.values():
        weight.gradient = None


def _roll_back(undo: list[Change], error: BaseException) -> None:
    for change in undo:
        try:
            change()
        except Exception as failure:  # The other parts must still come back.
            error.add_note(f"bridges: a part of the model also refused its own old state: {failure}")
