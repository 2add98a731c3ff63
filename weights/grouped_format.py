"""The grouped weight format: codes of 4, 5, 6 or 8 bits, with a scale for each group of 16 or 32 inputs.

    weight = scale · code + minimum            where there are minimums
    weight = scale · (code − 2^(bits − 1))     where there are none

It holds GGUF's Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q4_K, Q5_K and Q6_K exactly, in at most 3% more bytes.

The codes of 32 inputs, a *run*, take `bits` 32-bit words. Eight-bit codes are plain bytes. Narrower ones are laid out
so that a shift and a mask of one word give the bits of four neighbouring inputs, one in each byte:

    words 0 to 3       the low four bits: byte i holds input i, and above it input 16 + i
    word 4 of 5        the fifth bit: bit j of byte i belongs to input 4j + i
    words 4, 5 of 6    the top two bits of inputs 0 to 15, then 16 to 31: pair j of byte i belongs to input 4j + i
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

RUN = 32

Rows = slice | NDArray[np.integer]


class GroupLayout(NamedTuple):
    """What decides a grouped matrix's size, and which kernel reads it."""

    bits: int
    group_size: int = RUN
    block_size: int | None = None  # inputs that share a base; None where groups have no multipliers
    has_minimums: bool = False

    @property
    def bytes_per_weight(self) -> float:
        inputs = self.block_size or RUN
        return self.nbytes(1, inputs) / inputs

    def nbytes(self, outputs: int, inputs: int) -> int:
        groups = inputs // self.group_size
        values = groups + 2 * (inputs // self.block_size) if self.block_size else 2 * groups
        return outputs * (inputs * self.bits // 8 + values * (1 + self.has_minimums))

    def empty(self, outputs: int, inputs: int) -> Grouped:
        def values() -> GroupValues:
            bases = np.empty((outputs, inputs // (self.block_size or self.group_size)), np.float16)
            multipliers = np.empty((outputs, inputs // self.group_size), np.int8) if self.block_size else None
            return GroupValues(bases, multipliers)

        packed = np.empty((outputs, inputs // RUN, 4 * self.bits), np.uint8)
        return Grouped(packed, values(), values() if self.has_minimums else None)


# The layouts of Q4_K, Q5_K, Q6_K and Q8_0, which `--quantize` writes too.
FOUR_BITS = GroupLayout(4, block_size=256, has_minimums=True)
FIVE_BITS = GroupLayout(5, block_size=256, has_minimums=True)
SIX_BITS = GroupLayout(6, group_size=16, block_size=256)
EIGHT_BITS = GroupLayout(8)


class GroupValues(NamedTuple):
    """A scale or a minimum for each group: the base of the group's block, times the group's multiplier.

    GGUF's K types have blocks of 256 inputs. Without multipliers, each group is a block.
    """

    bases: NDArray[np.float16]  # (outputs, blocks)
    multipliers: NDArray[np.int8] | None = None  # (outputs, groups)

    @property
    def groups(self) -> int:
        return int((self.bases if self.multipliers is None else self.multipliers).shape[1])

    def take(self, rows: Rows) -> GroupValues:
        return GroupValues(self.bases[rows], None if self.multipliers is None else self.multipliers[rows])

    def expand(self) -> NDArray[np.float32]:
        """Return (outputs, groups). The products are exact in float32."""
        bases = self.bases.astype(np.float32)
        if self.multipliers is None:
            return bases
        return bases.repeat(self.groups // bases.shape[1], axis=1) * self.multipliers


@dataclass(frozen=True)
class Grouped:
    """A matrix of (outputs, inputs). Its minimums have the same groups and blocks as its scales."""

    packed: NDArray[np.uint8]  # (outputs, runs, 4 × bits), from `pack_codes`
    scales: GroupValues
    minimums: GroupValues | None = None

    @property
    def bits(self) -> int:
        return int(self.packed.shape[2]) // 4

    @property
    def shape(self) -> tuple[int, int]:
        return self.packed.shape[0], self.packed.shape[1] * RUN

    @property
    def group_size(self) -> int:
        return self.shape[1] // self.scales.groups

    @property
    def zero(self) -> int:
        """What is subtracted from a code before it is scaled."""
        return 0 if self.minimums else 1 << self.bits - 1

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays())

    def arrays(self) -> list[NDArray[Any]]:
        """Everything that is stored. Each array has a row for each output."""
        return [array for array in (self.packed, *self.scales, *(self.minimums or ())) if array is not None]

    def take(self, rows: Rows) -> Grouped:
        """Return the matrix of these outputs."""
        return Grouped(self.packed[rows], self.scales.take(rows), self.minimums.take(rows) if self.minimums else None)

    def codes(self) -> NDArray[np.uint8]:
        """Return (outputs, inputs), a byte for each code."""
        return unpack_codes(self.packed)

    def dequantize(self) -> NDArray[np.float32]:
        """Return (outputs, inputs). To bound the memory, `take` some rows first."""
        weights = self.codes().reshape(-1, self.scales.groups, self.group_size).astype(np.float32)
        weights -= self.zero
        weights *= self.scales.expand()[:, :, None]
        if self.minimums:
            weights += self.minimums.expand()[:, :, None]
        return weights.reshape(self.shape)


def pack_codes(codes: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    """Pack (outputs, inputs) codes below 2^bits into (outputs, runs, 4 × bits) bytes."""
    runs = np.ascontiguousarray(codes).reshape(len(codes), codes.shape[1] // RUN, RUN)
    if bits == 8:
        return runs
    quads = runs.view(np.uint32)
    words = np.zeros((*runs.shape[:2], bits), np.uint32)
    for quad in range(RUN // 4):
        for word, shift, mask, first_bit in _fields(quad, bits):
            words[..., word] |= (quads[..., quad] >> first_bit & mask) << shift
    return words.view(np.uint8)


def unpack_codes(packed: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """The inverse of `pack_codes`."""
    outputs, runs, size = packed.shape
    if size == RUN:
        return packed.reshape(outputs, runs * RUN)
    words = np.ascontiguousarray(packed).view(np.uint32)
    quads = np.zeros((outputs, runs, RUN // 4), np.uint32)
    for quad in range(RUN // 4):
        for word, shift, mask, first_bit in _fields(quad, size // 4):
            quads[..., quad] |= (words[..., word] >> shift & mask) << first_bit
    return quads.view(np.uint8).reshape(outputs, runs * RUN)


def _fields(quad: int, bits: int) -> list[tuple[int, int, int, int]]:
    """Where the codes of inputs 4 × quad to 4 × quad + 3 lie: each field's word, shift, mask and place in the code."""
    half, index = divmod(quad, 4)
    high = {4: [], 5: [(4, quad, 0x01010101, 4)], 6: [(4 + half, 2 * index, 0x03030303, 4)]}
    return [(index, 4 * half, 0x0F0F0F0F, 0), *high[bits]]
