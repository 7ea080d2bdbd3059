"""torch's modules are pickled as they are, apart from TorchScript, which has a file format of its own."""

import io
from collections.abc import Callable

import torch

from bridges.models.guest import Guest
from bridges.models.pickling import Packing, Reduction, refusal


class TorchPacking(Packing):
    def reducer(self, guest: Guest) -> Callable[[], Reduction] | None:
        if any(cls.__module__.startswith("torch.export.") for cls in type(guest.owner).__mro__):
            raise refusal(guest.name, "torch serialises an exported program, but not the module made from it")
        if not isinstance(guest.owner, getattr(torch.jit, "ScriptModule", ())):
            return None

        def reduce() -> Reduction:
            file = io.BytesIO()
            torch.jit.save(guest.owner, file)
            return _load_script, (file.getvalue(),)

        return reduce


def _load_script(content: bytes) -> object:
    return torch.jit.load(io.BytesIO(content))


PACKING = TorchPacking()
