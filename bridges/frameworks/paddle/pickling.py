"""Paddle's layers are pickled as they are."""

from bridges.models.guest import Guest
from bridges.models.pickling import Packing, refusal


class PaddlePacking(Packing):
    def optimizer(self, optimizer: object, guest: Guest, packed_owner: object) -> object:
        raise refusal(guest.name, "a Paddle optimizer knows its parameters by names that a pickle loses")


PACKING = PaddlePacking()
