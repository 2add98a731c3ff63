"""Matrices in the grouped format, as tensors. `weights/grouped_format.py` defines it, and the order of its bits."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

RUN = 32  # inputs whose codes are packed together


class GroupedWeight(NamedTuple):
    """A group's scale, like its minimum, is its block's base times its own multiplier."""

    packed: Tensor  # uint8 (outputs, runs, 4 × bits)
    scale_bases: Tensor  # fp16 (outputs, blocks)
    scale_multipliers: Tensor | None = None  # int8 (outputs, groups); without them, each group is a block
    minimum_bases: Tensor | None = None
    minimum_multipliers: Tensor | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.packed.shape[0], self.packed.shape[1] * RUN

    @property
    def bits(self) -> int:
        return self.packed.shape[2] // 4

    def tensors(self) -> list[Tensor]:
        return [tensor for tensor in self if tensor is not None]

    def map(self, change: Callable[..., Tensor], *others: GroupedWeight) -> GroupedWeight:
        """Apply `change` to each tensor, together with its counterparts in `others`."""
        changed: list[Any] = [None if same[0] is None else change(*same) for same in zip(self, *others, strict=True)]
        return GroupedWeight(*changed)


def dequantize_reference(weight: GroupedWeight) -> Tensor:
    """Return (outputs, inputs) in fp32."""
    scales = group_values(weight.scale_bases, weight.scale_multipliers)[..., None]
    codes = unpack_codes(weight.packed).view(len(scales), scales.shape[1], -1).float()
    if weight.minimum_bases is None:
        return codes.sub_(1 << weight.bits - 1).mul_(scales).flatten(1)
    minimums = group_values(weight.minimum_bases, weight.minimum_multipliers)[..., None]
    return codes.mul_(scales).add_(minimums).flatten(1)


def group_values(bases: Tensor, multipliers: Tensor | None) -> Tensor:
    """Return the scales or the minimums: (outputs, groups), in fp32."""
    if multipliers is None:
        return bases.float()
    return (bases.float()[..., None] * multipliers.view(*bases.shape, -1)).flatten(1)


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    """Pack contiguous uint8 (outputs, inputs) into (outputs, runs, 4 × bits)."""
    runs = codes.view(len(codes), -1, RUN)
    if bits == 8:
        return runs
    quads = runs.view(torch.int32).unbind(2)  # four neighbours' codes each
    words = [quads[i] & 0x0F0F0F0F | (quads[4 + i] & 0x0F0F0F0F) << 4 for i in range(4)]
    words += [torch.zeros_like(quads[0]) for _ in range(bits - 4)]
    for quad, (word, shift, mask) in zip(quads, _high_fields(bits), strict=False):
        words[word] |= (quad >> 4 & mask) << shift
    return torch.stack(words, 2).view(torch.uint8)


def unpack_codes(packed: Tensor) -> Tensor:
    """The inverse of `pack_codes`."""
    bits = packed.shape[2] // 4
    if bits == 8:
        return packed.flatten(1)
    words = packed.view(torch.int32).unbind(2)
    quads = [words[i] >> shift & 0x0F0F0F0F for shift in (0, 4) for i in range(4)]
    for quad, (word, shift, mask) in zip(quads, _high_fields(bits), strict=False):
        quad |= (words[word] >> shift & mask) << 4
    return torch.stack(quads, 2).view(torch.uint8).flatten(1)


def _high_fields(bits: int) -> list[tuple[int, int, int]]:
    """Return the word, shift and mask of each quad's bits above the fourth."""
    extra = bits - 4
    mask = 0x01010101 * ((1 << extra) - 1)
    return [(4 + place // 8, place % 8, mask) for place in range(0, 8 * extra, extra)] if extra else []
