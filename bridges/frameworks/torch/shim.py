"""torch's autograd behind the contract."""

import functools
import re
import traceback
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from itertools import filterfalse
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from bridges.arrays.memory import HostArray
from bridges.errors import UnsupportedOperationError
from bridges.frameworks.torch import internals
from bridges.frameworks.torch.arrays import ARRAYS
from bridges.frameworks.torch.batching import Runner, Tensors, run_batched
from bridges.frameworks.torch.guests import ModuleGuest
from bridges.frameworks.torch.isolation import Isolation, call_replica
from bridges.frameworks.torch.pullback import TorchPullback, writable
from bridges.frameworks.torch.trials import try_out
from bridges.frameworks.torch.weights import versions
from bridges.models.calls import Call, Result
from bridges.models.guest import Guest, Inputs, Outputs, owner_of
from bridges.models.isolation.modules import IS_TRAINING
from bridges.models.isolation.replicas import flags_off_the_model, on_view
from bridges.models.shim import Shim

_HOLDER, _REQUIRES_GRAD = attrgetter("holder"), attrgetter("holder.requires_grad")
CUDNN_DEVICES = ("cuda",)
_AUTOGRAD_CALLS = (torch.autograd.grad.__code__, torch.autograd.backward.__code__)


class _GlobalGenerators:
    def read(self) -> dict[str, bytes]:
        states = {"cpu": torch.get_rng_state()}
        if torch.cuda.is_initialized():
            states |= {f"cuda:{index}": state for index, state in enumerate(torch.cuda.get_rng_state_all())}
        return {device: state.numpy().tobytes() for device, state in states.items()}

    def write(self, state: Mapping[str, bytes]) -> None:
        for device, data in state.items():
            tensor = torch.frombuffer(bytearray(data), dtype=torch.uint8)
            if device == "cpu":
                torch.set_rng_state(tensor)
            elif ARRAYS.reaches(device):
                torch.cuda.set_rng_state(tensor, device)

    def seed(self, seed: int) -> None:
        # `torch.manual_seed` would also queue a seed for GPUs that are not in use yet.
        torch.default_generator.manual_seed(seed)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(seed)


class PyTorchShim(Shim):
    """A torch module, one of its methods, or a function of tensors."""

    arrays = ARRAYS
    isolates = batches = True
    global_generators = (_GlobalGenerators(),)

    def guest_for(self, model: Any) -> Guest:
        return ModuleGuest(model) if is_model(owner_of(model)) else Guest(model)

    def forget_traces(self) -> None:
        self._isolation = Isolation()
        self._differentiates = False  # Whether the guest calls autograd itself, as a force field does.

    def execute(self, call: Call) -> Result | None:
        """Choose what to run: the user's own object if the call needs nothing else, or a view or replica."""
        guest = self.guest
        try:
            if not isinstance(guest, ModuleGuest):
                return self._execute_foreign(call)
            tree, training = guest.tree, call.mode.training
            own = tuple(map(IS_TRAINING, tree.modules))
            is_in_mode = (call.is_direct and not call.is_pinned) or (own[0] if training else not any(own))
            # Gradients must not reach the user's parameters from a pure call, or from a frozen stage.
            needs_leaves = bool(call.tracked or call.weights) and (
                call.replayable or len(call.weights) < sum(map(_REQUIRES_GRAD, call.parameters))
            )
            waking = _sleeping_rnns(guest, call) if guest.recurrent else []
            needs_replica = needs_leaves or call.values or call.is_trial or waking or call.batch is not None
            if is_in_mode and not needs_replica and not self.lock.is_run_in_place:
                return self._run(call, guest.owner, None)
            if self.lock.is_run_in_place or not tree.is_replicable:
                return self._execute_in_place(guest, call, waking)
            flags = own if is_in_mode else flags_off_the_model(tree, training, own)
            if flags is None:
                return self._execute_in_place(guest, call, waking)
            if needs_replica or any(tree.links):
                return self._execute_replica(guest, call, flags, needs_leaves or call.is_trial, waking)
            return on_view(tree, flags, functools.partial(self._run, call, runner=None))
        except RuntimeError as error:
            if self._differentiates or call.is_direct or not _came_from_autograd(error):
                _explain(error)
                raise
            self._differentiates = True
            return None

    def _execute_replica(
        self, guest: ModuleGuest, call: Call, flags: tuple[bool, ...], needs_leaves: bool, waking: list[int]
    ) -> Result | None:
        def runner(inputs: Inputs, tensors: Tensors) -> tuple[Outputs, Tensors]:
            return call_replica(guest, call, inputs, flags, tensors, waking)

        def work() -> Result | None:
            return self._run(call, None, runner, needs_leaves)

        if not call.is_trial:
            return work()
        # Loading fake tensors takes a second, and ones are as good for torch's own layers, apart from losses.
        is_abstract = not guest.is_stock or "Loss" in guest.name
        return try_out(work, guest.owner, guest.tree.modules, is_abstract and not call.needs_values)

    def _execute_in_place(self, guest: ModuleGuest, call: Call, waking: list[int]) -> Result | None:
        def switch() -> Callable[[], object]:
            with ExitStack() as undo:
                if call.is_pinned or not call.is_direct:
                    undo.callback(guest.tree.switch(call.mode.training))
                for rnn in map(guest.tree.modules.__getitem__, waking):
                    undo.callback(vars(rnn).update, training=rnn.training, dropout=rnn.dropout)
                    vars(rnn).update(training=True, dropout=0.0)
                return undo.pop_all().close

        def work(call: Call) -> Result | None:
            run = functools.partial(self._run, call, guest.owner, None)
            return try_out(run, guest.owner, (), False) if call.is_trial else run()

        if call.is_trial:  # The trial may write to any weight.
            call = call._replace(values={weight: weight.read() for weight in guest.places} | call.values)
        return self.in_place(call, work, switch)

    def _execute_foreign(self, call: Call) -> Result | None:
        """Run a plain function, or the guest of a library that computes with torch, as Keras does."""
        guest: Any = self.guest

        def runner(inputs: Inputs, tensors: Tensors) -> tuple[Outputs, Tensors]:
            if not tensors:
                return guest(inputs, call.mode), {}
            outputs, after = guest.call_with(tensors, inputs, call.mode)
            return outputs, {weight: new for weight, new in zip(tensors, after) if not weight.is_parameter}

        if not getattr(guest, "takes_values", True):
            return self.in_place(call, lambda call: self._run(call, None, runner))
        needs_leaves = bool(call.tracked or call.weights) and call.replayable
        work = functools.partial(self._run, call, None, runner, needs_leaves)
        is_abstract = type(guest) is Guest and not call.needs_values
        return try_out(work, guest.model, (), is_abstract) if call.is_trial else work()

    def _run(self, call: Call, root: Any, runner: Runner | None, needs_leaves: bool = False) -> Result | None:
        """Call a module's `root`, or else the `runner`, under torch's autograd."""
        guest: Any = self.guest
        # A module that has no parameters yet may be about to create them.
        may_be_first = call.add_new_weights is not None and (call.builds or not call.parameters)
        records = bool(call.tracked or call.weights or may_be_first)
        with_graph = torch.is_grad_enabled() if call.is_direct else records or self._differentiates
        if with_graph and torch.is_inference_mode_enabled():
            with torch.inference_mode(False):
                leaves = [x.clone() if torch.is_tensor(x) and x.is_inference() else x for x in call.leaves]
                return self._run(call._replace(leaves=leaves), root, runner, needs_leaves)
        if with_graph != torch.is_grad_enabled():
            try:
                internals.set_grad_enabled(with_graph)
                return self._run(call, root, runner, needs_leaves)
            finally:
                internals.set_grad_enabled(not with_graph)
        precision = call.mode.precision
        if precision is not None and not guest.casts_itself:
            with torch.autocast(call.device.partition(":")[0], getattr(torch, precision)):
                return self._run(
                    call._replace(mode=call.mode._replace(precision=None)), root, runner, needs_leaves
                )

        leaves, sources = list(call.leaves), []
        for index in range(len(leaves)) if self._differentiates else call.tracked:
            x = leaves[index]
            if index in call.tracked or (isinstance(x, torch.Tensor) and x.is_floating_point()):
                x = (x.clone() if x.is_inference() else x.detach()).requires_grad_()
                leaves[index] = writable(x) if call.writes else x
                sources += [x] if index in call.tracked else []
        if runner is None:
            outputs, structure = guest.call_on(root, call.structure.unflatten(leaves)).flatten()
            tensors = {}
        else:
            tensors = self._isolation.tensors_for(call, call.parameters if needs_leaves else ())
            before = [] if call.is_direct or call.is_trial else versions(tensors.values())
            if call.batch is None:
                returned, state = runner(call.structure.unflatten(leaves), tensors)
                outputs, structure = returned.flatten()
            else:
                outputs, structure, state = run_batched(runner, call, leaves, tensors)
            if before:
                self._isolation.after_call(call, tensors, before)
            call.values.update(zip(state, map(torch.Tensor.detach, state.values())))
        if call.is_direct:
            return Result(outputs, structure)
        is_module = isinstance(guest, ModuleGuest)
        has_gained = call.add_new_weights is not None and call.add_new_weights()
        if has_gained and not (records and is_module and call.batch is None):
            return None  # This run has no graph that leads to the new parameters.

        pullback = None
        if call.tracked or call.weights:
            sources += map(tensors.get, call.weights, map(_HOLDER, call.weights))
            own = filterfalse(call.values.__contains__, call.parameters)
            is_frozen = not needs_leaves and len(call.weights) < sum(map(_REQUIRES_GRAD, call.parameters))
            reaches_further = is_frozen or self._differentiates or not call.parameters
            is_stock = is_module and guest.is_stock
            pullback = TorchPullback(
                outputs, sources, len(call.tracked), list(map(_HOLDER, own)), is_stock, reaches_further
            )
        for index, y in enumerate(outputs):
            if isinstance(y, torch.Tensor):
                outputs[index] = y.detach()
        return Result(outputs, structure, pullback)

    def is_repeatable(self) -> bool:
        return isinstance(self.guest, ModuleGuest) and self.guest.is_stock

    def random_state(self) -> dict[str, HostArray]:
        return {device: np.frombuffer(data, "uint8") for device, data in _GlobalGenerators().read().items()}

    def set_random_state(self, state: Mapping[str, HostArray]) -> None:
        _GlobalGenerators().write({device: data.tobytes() for device, data in state.items()})

    def move_weights(self, device: str) -> None:
        if is_model(self.guest.owner):
            self.guest.owner.to(device)
        super().move_weights(device)


def _sleeping_rnns(guest: ModuleGuest, call: Call) -> list[int]:
    """Return the recurrent layers that would run in eval mode on a GPU, where cuDNN then refuses backward."""
    needs_backward = torch.is_grad_enabled() if call.is_direct else call.tracked or call.weights
    if not needs_backward or not call.device.startswith(CUDNN_DEVICES):
        return []
    flags = tuple(map(IS_TRAINING, guest.tree.modules))
    if call.is_pinned or not call.is_direct:
        flags = guest.tree.flags_for(call.mode.training, flags)
    return [index for index in guest.recurrent if not flags[index]]


def _came_from_autograd(error: BaseException) -> bool:
    return any(frame.f_code in _AUTOGRAD_CALLS for frame, _ in traceback.walk_tb(error.__traceback__))


def _explain(error: RuntimeError) -> None:
    """torch has no class of error for an input that it cannot differentiate by, only these words."""
    if found := re.search(r"not differentiable with respect to argument '(\w+)'", str(error)):
        raise UnsupportedOperationError(
            f"{error} Name that argument of the model in wrap(..., no_grad={found[1]!r})"
        ) from error


def is_model(candidate: Any) -> bool:
    return isinstance(candidate, torch.nn.Module)


wrap = PyTorchShim
