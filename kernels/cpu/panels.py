"""Dense matrices, laid out in the order in which `matmul` reads them.

A *panel* holds `PANEL` outputs, one for each lane of a few registers, and is read from its first byte to its last:

    float16     for each input: the weights
    grouped     for each block: the bases, then for each run: its groups' factors, then its words of codes
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rwkv7.kernels.cpu.buffers import Arena, round_up
from rwkv7.kernels.cpu.dot import takes_signed_codes
from rwkv7.kernels.cpu.target import LANES, TARGET
from rwkv7.kernels.cpu.weight_format import RUN, Encoding, GroupedLike, scale_levels

VECTORS = 4 if (LANES, TARGET.registers) == (4, 32) else 2
PANEL = VECTORS * LANES

_SLICE = 1024  # outputs packed at a time, which bounds the temporaries


class Panels(NamedTuple):
    data: NDArray[Any]  # (panels, float16 weights or bytes)
    encoding: Encoding
    shape: tuple[int, int]  # outputs, inputs
    blocks: int = 1


def pack_panels(matrix: NDArray[np.float16] | GroupedLike, arena: Arena) -> Panels:
    """Pack a matrix of (outputs, inputs). The last panel is filled up with zeros."""
    outputs, inputs = matrix.shape
    count = round_up(outputs, PANEL) // PANEL
    slices = [slice(first, first + _SLICE) for first in range(0, outputs, _SLICE)]
    if isinstance(matrix, np.ndarray):
        panels = Panels(arena.zeros((count, inputs * PANEL), np.float16), Encoding(16), (outputs, inputs))
        pieces = (outputs_last(matrix[rows], PANEL) for rows in slices)
    else:
        sample = matrix.take(slice(1))
        _, blocks, block_bytes = _interleave(sample).shape
        data = arena.zeros((count, blocks * block_bytes), np.uint8)
        panels = Panels(data, Encoding.of(sample), (outputs, inputs), blocks)
        pieces = (_interleave(matrix.take(rows)) for rows in slices)
    for rows, piece in zip(slices, pieces, strict=True):
        panels.data[rows.start // PANEL : rows.stop // PANEL].reshape(piece.shape)[:] = piece
    return panels


def outputs_last(array: NDArray[Any], width: int) -> NDArray[Any]:
    """Turn (outputs, ...) into (outputs / width, ..., width), with zeros for the missing outputs."""
    if missing := -len(array) % width:
        array = np.concatenate([array, np.zeros_like(array, shape=(missing, *array.shape[1:]))])
    return np.moveaxis(array.reshape(-1, width, *array.shape[1:]), 1, -1)


def _interleave(matrix: GroupedLike) -> NDArray[np.uint8]:
    """Return (panels, blocks, bytes)."""

    def field(array: NDArray[Any], count: int) -> NDArray[np.uint8]:
        lanes = np.ascontiguousarray(outputs_last(array, PANEL))
        return lanes.view(np.uint8).reshape(len(lanes), count, -1)

    bases, factors = scale_levels(matrix)
    packed = matrix.packed ^ 128 if takes_signed_codes(Encoding.of(matrix).bits) else matrix.packed
    count = matrix.shape[1] // RUN
    runs = field(np.ascontiguousarray(packed).view(np.uint32), count)
    if factors is not None:
        runs = np.concatenate([field(factors, count), runs], axis=2)
    if bases is None:
        return runs.reshape(len(runs), 1, -1)
    blocks = bases.shape[1]
    return np.concatenate([field(bases, blocks), runs.reshape(len(runs), blocks, -1)], axis=2)
