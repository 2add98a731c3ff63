"""The recurrent states of all sequences, one slot each."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from rwkv7.kernels.copy_slots import copy_slots, copy_slots_plain
from rwkv7.kernels.rounding import LARGEST
from rwkv7.model.placement import Placement
from rwkv7.model.transfer import to_device
from rwkv7.weights.shape import ModelShape


class LayerState(NamedTuple):
    time_shift: torch.Tensor  # (slots, width)
    wkv: torch.Tensor  # (slots, heads, values, keys)
    channel_shift: torch.Tensor  # (slots, width)


class StatePool:
    """A slot holds nothing meaningful until it is cleared or copied to."""

    def __init__(self, shape: ModelShape, placement: Placement, slots: int) -> None:
        device, size = placement.device, shape.head_size
        self.slots = slots
        self.state_bytes = self.slot_bytes(shape, placement)
        self.shifts = torch.empty(shape.layers, 2, slots, shape.width, dtype=placement.activation_dtype, device=device)
        self.wkv = torch.empty(shape.layers, slots, shape.heads, size, size, dtype=placement.state_dtype, device=device)
        self.sampled = torch.zeros(slots, dtype=torch.int32, device=device)  # chosen, but not read yet
        self._copy_slots = copy_slots if placement.card else copy_slots_plain
        self.layers = [LayerState(shifts[0], wkv, shifts[1]) for shifts, wkv in zip(self.shifts, self.wkv, strict=True)]

    @staticmethod
    def slot_bytes(shape: ModelShape, placement: Placement) -> int:
        per_channel = 2 * placement.activation_dtype.itemsize + shape.head_size * placement.state_dtype.itemsize
        return shape.layers * shape.width * per_channel

    def clear(self, slots: Sequence[int]) -> None:
        index = to_device(slots, torch.int64, self.wkv.device)
        self.shifts.index_fill_(2, index, 0)
        self.wkv.index_fill_(1, index, 0)

    def parts(self, slot: int) -> list[torch.Tensor]:
        """Views of a slot's shifts, (layers, 2, width), and its WKV state, (layers, heads, values, keys)."""
        return [self.shifts[:, :, slot], self.wkv[:, slot]]

    def start_from(self, slot: int, wkv: torch.Tensor) -> None:
        self.shifts[:, :, slot] = 0
        self.wkv[:, slot] = wkv.clamp(-LARGEST, LARGEST)

    def copy(self, sources: Mapping[int, int]) -> None:
        """Give each slot the state of its source, which is not among them."""
        pairs = to_device([(source, target) for target, source in sources.items()], torch.int64, self.wkv.device)
        for pool in (self.shifts.flatten(0, 1), self.wkv.flatten(2)):
            self._copy_slots(pool, pairs)
