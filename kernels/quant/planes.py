"""Grouped weights as the Triton kernels read them: weight = scale · unit + offset, for each group of inputs.

A *unit* is a code that is centred and scaled to lie within ±1/16, so that no sum of 16 products overflows in fp16.

The codes form *lines*: one for each output or, in an input-major matrix, for each input. A *run* of 32 codes takes
eight 16-bit words of the low plane. Nibble j of word i has the low four bits of code 8j + i, which is how a tensor core
deals a line out to threads. Any further bits lie in the same nibble of the high plane, which neighbouring runs share.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rwkv7.kernels.language import tl, triton
from rwkv7.kernels.quant.grouped import RUN, GroupedWeight, group_values, unpack_codes
from rwkv7.kernels.quant.int8_to_float import nibbles_to_units

BUNDLE = 8  # outputs whose scales lie together, so that one load fetches those of a group


class Planes(NamedTuple):
    low: Tensor  # int16 (lines, words)
    high: Tensor | None  # int16 (lines, words × (bits − 4) / 4, in whole runs)
    shifts: Tensor | None  # int16 (32,), if runs share the high plane: where in a nibble each word's bits lie
    scales: Tensor  # fp16 (bundles, groups, BUNDLE)
    offsets: Tensor | None
    bits: int
    input_major: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        """(outputs, inputs)"""
        lines, length = len(self.low), 4 * self.low.shape[1]
        return (length, lines) if self.input_major else (lines, length)

    @property
    def group_size(self) -> int:
        return self.shape[1] // self.scales.shape[1]

    @property
    def loaded_bytes(self) -> float:
        """What a kernel loads for each weight: a word of each plane for four, and their share of the scales."""
        values = 1 if self.offsets is None else 2
        return (0.5 if self.high is None else 1) + 2 * values / self.group_size


def to_planes(weight: GroupedWeight) -> Planes:
    scales, offsets = group_values(weight.scale_bases, weight.scale_multipliers), None
    if weight.minimum_bases is not None:
        minimums = group_values(weight.minimum_bases, weight.minimum_multipliers)
        offsets = bundle(minimums + scales * 2 ** (weight.bits - 1))
    low, high = pack_lines(unpack_codes(weight.packed), weight.bits)
    shifts = (torch.arange(32, device=low.device) // 8 * (weight.bits - 4) % 4).short() if weight.bits % 4 else None
    return Planes(low, high, shifts, bundle(scales * 2 ** (weight.bits + 3)), offsets, weight.bits)


def bundle(values: Tensor) -> Tensor:
    """Arrange scales or offsets, given as (outputs, groups)."""
    return F.pad(values.half(), (0, 0, 0, -len(values) % BUNDLE)).reshape(-1, BUNDLE, values.shape[1]).mT.contiguous()


def unbundle(bundles: Tensor, outputs: Tensor) -> Tensor:
    """Return (outputs, groups)."""
    return bundles[outputs // BUNDLE, :, outputs % BUNDLE]


def pack_lines(codes: Tensor, bits: int) -> tuple[Tensor, Tensor | None]:
    """Return the low and the high plane of uint8 (lines, length)."""
    low = _to_words(codes & 15)
    if bits == 4:
        return low, None
    sharing = 4 // (bits - 4)
    high = F.pad(codes >> 4, (0, -codes.shape[1] % (sharing * RUN))).unflatten(1, (-1, sharing, RUN))
    return low, _to_words((high << _high_shifts(bits, codes.device)).sum(2, dtype=torch.uint8).flatten(1))


def unpack_lines(low: Tensor, high: Tensor | None, bits: int) -> Tensor:
    """The inverse of `pack_lines`."""
    codes = _to_nibbles(low)
    if high is not None:
        fields = _to_nibbles(high).unflatten(1, (-1, 1, RUN)) >> _high_shifts(bits, low.device)
        codes |= (fields << 4 & 2**bits - 1).flatten(1)[:, : codes.shape[1]]
    return codes


def _high_shifts(bits: int, device: torch.device) -> Tensor:
    return torch.arange(0, 4, bits - 4, dtype=torch.uint8, device=device)[:, None]


def _to_words(nibbles: Tensor) -> Tensor:
    first, second, third, fourth = nibbles.unflatten(1, (-1, 4, 8)).unbind(2)
    return torch.stack([first | second << 4, third | fourth << 4], 3).flatten(1).view(torch.int16)


def _to_nibbles(words: Tensor) -> Tensor:
    lower, upper = words.contiguous().view(torch.uint8).unflatten(1, (-1, 8, 2)).unbind(3)
    return torch.stack([lower & 15, lower >> 4, upper & 15, upper >> 4], 2).flatten(1)


@triton.jit
def load_words(weight, line, word, LENGTH: tl.constexpr, inside):
    """Return those words of each plane. `inside` is a mask, or None."""
    other: tl.constexpr = None if inside is None else 0
    words = (tl.load(weight.data + line * (LENGTH // 4) + word, inside, other),)
    if weight.high is not None:
        SHARED: tl.constexpr = 32 // (weight.BITS - 4)  # words of the low plane for eight of the high one
        at = line * ((LENGTH // 4 + SHARED - 1) // SHARED * 8) + word // SHARED * 8 + word % 8
        words += (tl.load(weight.high + at, inside, other),)
    return words


@triton.jit
def to_units(weight, words, word):
    """Return four fp16 tensors, one for each nibble."""
    high = words[-1]
    if weight.shifts is not None:
        high >>= (word // 8 * (weight.BITS - 4) % 4).to(tl.int16)
    return nibbles_to_units(words[0], high, weight.BITS)


@triton.jit
def join_nibbles(parts):
    """Merge the four nibbles' (lines, words) into (lines, codes)."""
    LINES: tl.constexpr = parts[0].shape[0]
    RUNS: tl.constexpr = parts[0].shape[1] // 8
    joined = tl.join(tl.join(parts[0], parts[2]), tl.join(parts[1], parts[3]))
    return joined.reshape(LINES, RUNS, 8, 4).permute(0, 1, 3, 2).reshape(LINES, 32 * RUNS)


@triton.jit
def split_nibbles(values):
    """The inverse of `join_nibbles`: return the inputs that each nibble's weights meet."""
    LINES: tl.constexpr = values.shape[0]
    RUNS: tl.constexpr = values.shape[1] // 32
    even, odd = values.reshape(LINES, RUNS, 4, 8).permute(0, 1, 3, 2).reshape(LINES, 8 * RUNS, 2, 2).split()
    first, third = even.split()
    second, fourth = odd.split()
    return first, second, third, fourth


@triton.jit
def load_scales(weight, bundle, member, group, COUNT: tl.constexpr, inside):
    """Return the scales, and the offsets if there are any. COUNT is the number of inputs."""
    other: tl.constexpr = None if inside is None else 0.0
    at = (bundle * (COUNT // weight.GROUP) + group) * 8 + member
    values = (tl.load(weight.scales + at, inside, other),)
    if weight.offsets is not None:
        values += (tl.load(weight.offsets + at, inside, other),)
    return values


@triton.jit
def load_nibble_scales(weight, word, group, COUNT: tl.constexpr, inside):
    """`load_scales` for the output in each nibble of an input-major matrix's words."""
    scales = ()
    for j in tl.static_range(4):
        scales += (load_scales(weight, word // 8 * 4 + j, word % 8, group, COUNT, inside),)
    return scales
