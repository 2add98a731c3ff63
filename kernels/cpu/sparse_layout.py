"""Matrices whose inputs are mostly zero, laid out so that `sparse` reads only the weights of the others.

A *strip* holds `STRIP` outputs, in *pieces* of eight vectors. An input's weights for a piece lie together:

    float16, eight bits     in the outputs' order
    four to six bits        for each lane a word with the eight vectors' low four bits, then for each lane a byte with
                            their fifth bits, or two bytes with their top two bits

The groups still run along the inputs, so the bases and factors are kept apart, and read whole.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rwkv7.kernels.cpu.buffers import Arena, round_up
from rwkv7.kernels.cpu.panels import outputs_last
from rwkv7.kernels.cpu.target import LANES
from rwkv7.kernels.cpu.weight_format import Encoding, GroupedLike, scale_levels

STRIP = 128
PIECE_VECTORS = 8
PIECE = PIECE_VECTORS * LANES


class Strips(NamedTuple):
    codes: NDArray[np.uint8]  # (strips, inputs, bytes)
    bases: NDArray[np.uint8]  # (strips, blocks, kinds, bytes)
    factors: NDArray[np.uint8]  # (strips, groups, kinds, bytes)
    encoding: Encoding
    shape: tuple[int, int]  # outputs, inputs


def pack_strips(matrix: NDArray[np.float16] | GroupedLike, arena: Arena) -> Strips:
    """Pack a matrix of (outputs, inputs). The last strip is filled up with zeros."""

    def keep(level: NDArray[Any] | None) -> NDArray[np.uint8]:
        if level is None:
            return np.zeros((1, 1, 1, 0), np.uint8)
        return arena.copy(outputs_last(level, STRIP)).view(np.uint8)

    outputs, inputs = matrix.shape
    slices = [slice(first, first + STRIP) for first in range(0, outputs, STRIP)]
    if isinstance(matrix, np.ndarray):
        encoding, (bases, factors) = Encoding(16), (None, None)
        strips = (np.ascontiguousarray(outputs_last(matrix[rows], STRIP)[0]).view(np.uint8) for rows in slices)
    else:
        encoding, (bases, factors) = Encoding.of(matrix), scale_levels(matrix)
        strips = (_pack_codes(matrix.take(rows).codes(), encoding.bits) for rows in slices)
    codes = arena.zeros((round_up(outputs, STRIP) // STRIP, inputs, STRIP * encoding.bits // 8), np.uint8)
    for index, strip in enumerate(strips):
        codes[index] = strip
    return Strips(codes, keep(bases), keep(factors), encoding, (outputs, inputs))


def _pack_codes(codes: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    """Turn a strip's (outputs, inputs) into (inputs, bytes)."""
    codes = np.pad(codes, ((0, STRIP - len(codes)), (0, 0)))
    if bits == 8:
        return codes.T
    vectors = codes.reshape(-1, PIECE_VECTORS, LANES, codes.shape[1])
    planes = [_plane(vectors & 15, 4)]
    if bits > 4:
        planes.append(_plane(vectors >> 4, bits - 4))
    return np.concatenate(planes, axis=2).reshape(codes.shape[1], -1)


def _plane(vectors: NDArray[np.integer[Any]], bits: int) -> NDArray[np.uint8]:
    """Join each lane's eight fields: from (pieces, vectors, lanes, inputs) to (inputs, pieces, bytes)."""
    words = np.zeros_like(vectors[:, 0], f"u{bits}")
    for vector in range(PIECE_VECTORS):
        words |= vectors[:, vector].astype(words.dtype) << vector * bits
    return np.ascontiguousarray(words.transpose(2, 0, 1)).view(np.uint8)
