"""Calls that cannot run off the user's object. They change it under its lock, and change it back."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TypeVar

from bridges.arrays.framework import Array
from bridges.autodiff.tape import Gradients, Pullback
from bridges.autodiff.values import Value
from bridges.autodiff.weights import Weight, bound
from bridges.models.calls import Call, CannotBatch, Result
from bridges.models.isolation.locks import Change, ModelLock

_Result = TypeVar("_Result")


def run_in_place(
    lock: ModelLock, call: Call, work: Callable[[Call], Result | None], switch: Change | None
) -> Result | None:
    """Call `work` with the call's values in the user's model.

    Threads that run on the model's own weights, in one mode, do so side by side.

    Args:
        switch: Sets the model's flags for the call's mode.
    """
    if call.batch is not None:
        raise CannotBatch
    lock.is_run_in_place = True
    # Calls of one group need the same flags on the same model.
    group = lock, call.mode[:2], call.is_direct and not call.is_pinned, bool(call.tracked or call.weights)
    why = "the model may write to its weights"
    values = {w: Value(x, w.arrays).to(w.arrays, w.device, why=why) for w, x in call.values.items()}
    setting = _Setting(lock, None if values or call.is_trial else group, values, switch)

    def forward() -> Result | None:
        result = work(call._replace(values={}))
        call.values.update({weight: weight.read() for weight in values if not weight.is_parameter})
        return result

    result = setting.run(forward)
    if result is None or result.pullback is None:
        return result
    if call.replayable:  # Its backward pass puts the model's own gradients aside.
        setting = _Setting(lock, None, values, switch)
    return result._replace(pullback=_InPlacePullback(result.pullback, setting))


class _Setting:
    def __init__(
        self, lock: ModelLock, group: object, values: dict[Weight, Array], switch: Change | None
    ) -> None:
        self.lock, self.group, self.values, self.switch = lock, group, values, switch

    def run(self, work: Callable[[], _Result]) -> _Result:
        return self.lock.running.run(self.group, work, self._change if self.values or self.switch else None)

    def _change(self) -> Callable[[], object]:
        with ExitStack() as undo:
            undo.enter_context(bound(self.values))
            if self.switch is not None:
                undo.callback(self.switch())
            return undo.pop_all().close


class _InPlacePullback(Pullback):
    """Backward may run parts of the model again, as a checkpoint does, so it has the setting of forward."""

    def __init__(self, inner: Pullback, setting: _Setting) -> None:
        self.inner, self.setting = inner, setting
        self.arrays, self.writes, self.keeps = inner.arrays, inner.writes, inner.keeps

    def __call__(self, cotangents: Gradients, wanted: Sequence[bool], retain: bool) -> Gradients:
        return self.setting.run(lambda: self.inner(cotangents, wanted, retain))

    def store(self, cotangents: Gradients, wanted: Sequence[bool], retain: bool) -> Gradients:
        return self.setting.run(lambda: self.inner.store(cotangents, wanted, retain))

    def differentiate(self, cotangents: Gradients, wanted: Sequence[bool]) -> tuple[Gradients, Pullback]:
        gradients, second = self.setting.run(lambda: self.inner.differentiate(cotangents, wanted))
        return gradients, _InPlacePullback(second, self.setting)

    def is_fresh(self, gradient: Array) -> bool:
        return self.inner.is_fresh(gradient)

    def nbytes(self) -> int:
        return self.inner.nbytes()
