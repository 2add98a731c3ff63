"""Rearranging GGUF's quantised blocks into the grouped format, without changing a value.

Each function takes (outputs, blocks, bytes), and its docstring lists the fields of a block.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from gguf import GGMLQuantizationType
from gguf.quants import Q4_K
from numpy.typing import NDArray

from rwkv7.weights.grouped_format import (
    EIGHT_BITS,
    FIVE_BITS,
    FOUR_BITS,
    SIX_BITS,
    Grouped,
    GroupLayout,
    GroupValues,
    pack_codes,
)

Bytes = NDArray[Any]  # of uint8, which NumPy's annotations lose in a shift


class BlockType(NamedTuple):
    layout: GroupLayout
    convert: Callable[[Bytes], Grouped]


def _q8_0(blocks: Bytes) -> Grouped:
    """A scale, and 32 signed bytes."""
    return Grouped(np.bitwise_xor(blocks[..., 2:], 128), GroupValues(_half(blocks, 0)))


def _q4_q5(blocks: Bytes, bits: int, has_minimums: bool) -> Grouped:
    """A scale, perhaps a minimum, perhaps 32 fifth bits, and 16 bytes of low bits."""
    packed = blocks[..., -16:]  # four-bit codes lie as the grouped format has them
    if bits == 5:
        fifth = np.unpackbits(blocks[..., -20:-16], axis=-1, bitorder="little")
        packed = pack_codes(_joined(_split(packed, 16, 4), fifth.reshape(len(blocks), -1)), bits)
    return Grouped(packed, GroupValues(_half(blocks, 0)), GroupValues(_half(blocks, 2)) if has_minimums else None)


def _q4_q5_k(blocks: Bytes, bits: int) -> Grouped:
    """Bases of the scales and the negated minimums, 12 bytes of multipliers, perhaps 32 of fifth bits, 128 of low."""
    codes = _split(blocks[..., -128:], 32, 4)
    if bits == 5:
        codes = _joined(codes, _split(blocks[..., 16:48], 32, 1))
    multipliers = Q4_K.get_scale_min(blocks[..., 4:16].reshape(-1, 12))
    scales, minimums = (values.view(np.int8).reshape(len(blocks), -1) for values in multipliers)
    return Grouped(
        pack_codes(codes, bits), GroupValues(_half(blocks, 0), scales), GroupValues(-_half(blocks, 2), minimums)
    )


def _q6_k(blocks: Bytes) -> Grouped:
    """128 bytes of low bits, 64 of high bits, 16 signed multipliers, and their base."""
    codes = _joined(_split(blocks[..., :128], 64, 4), _split(blocks[..., 128:192], 32, 2))
    multipliers = blocks[..., 192:208].view(np.int8).reshape(len(blocks), -1)
    return Grouped(pack_codes(codes, 6), GroupValues(_half(blocks, 208), multipliers))


def _joined(low: Bytes, high: Bytes) -> Bytes:
    codes: Bytes = low | high << 4
    return codes


def _half(blocks: Bytes, offset: int) -> NDArray[np.float16]:
    return blocks[..., offset : offset + 2].view(np.float16)[..., 0]


def _split(data: Bytes, span: int, bits: int) -> Bytes:
    """Return (outputs, inputs). Each `span` bytes hold one input each in their lowest `bits`, then the next inputs."""
    spans = np.ascontiguousarray(data).reshape(len(data), -1, span)
    fields = [spans >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return np.stack(fields, axis=2).reshape(len(data), -1)


BLOCK_TYPES = {
    GGMLQuantizationType.Q8_0: BlockType(EIGHT_BITS, _q8_0),
    GGMLQuantizationType.Q4_0: BlockType(GroupLayout(4), partial(_q4_q5, bits=4, has_minimums=False)),
    GGMLQuantizationType.Q5_0: BlockType(GroupLayout(5), partial(_q4_q5, bits=5, has_minimums=False)),
    GGMLQuantizationType.Q4_1: BlockType(GroupLayout(4, has_minimums=True), partial(_q4_q5, bits=4, has_minimums=True)),
    GGMLQuantizationType.Q5_1: BlockType(GroupLayout(5, has_minimums=True), partial(_q4_q5, bits=5, has_minimums=True)),
    GGMLQuantizationType.Q4_K: BlockType(FOUR_BITS, partial(_q4_q5_k, bits=4)),
    GGMLQuantizationType.Q5_K: BlockType(FIVE_BITS, partial(_q4_q5_k, bits=5)),
    GGMLQuantizationType.Q6_K: BlockType(SIX_BITS, _q6_k),
}
