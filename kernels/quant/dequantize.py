"""Converting quantised weights back to fp16, in a buffer that all products share.

From a thousand rows on, this costs less than converting in the product's loop.
"""

from __future__ import annotations

import torch

from rwkv7.kernels.language import kernel, tl, triton
from rwkv7.kernels.quant.eight_bit import Quantized
from rwkv7.kernels.quant.operand import count_strands, operand
from rwkv7.kernels.quant.planes import Planes
from rwkv7.kernels.quant.tiles import load_strands, merge_strands

FEWEST_ROWS = 1024
_MOST_FOUR_STRAND_ROWS = 256  # their tiles have the registers for only 64 rows, so they convert each weight more often
_LINES = 32  # a tile's side across the order of memory


@kernel()
def _dequantize(
    weight, out,
    OUTPUTS: tl.constexpr, COUNT: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, STRANDS: tl.constexpr,
):  # fmt: skip
    along, across = tl.program_id(0), tl.program_id(1)
    first = (across if STRANDS == 1 else along) * COLUMNS
    start = (along if STRANDS == 1 else across) * DEPTH
    output, k = first + tl.arange(0, COLUMNS)[None, :], start + tl.arange(0, DEPTH)[:, None]
    tile = merge_strands(load_strands(weight, first, start, OUTPUTS, COUNT, COLUMNS, DEPTH, STRANDS))
    if not weight.GROUP:
        tile = tile.to(tl.float32) * tl.load(weight.scales + output, output < OUTPUTS)
    tl.store(out + (output * COUNT + k if STRANDS == 1 else k * OUTPUTS + output), tile, output < OUTPUTS)


def pays_to_dequantize(weight: Quantized | Planes, rows: int) -> bool:
    return rows > _MOST_FOUR_STRAND_ROWS if count_strands(weight) == 4 else rows >= FEWEST_ROWS


def dequantize(weight: Quantized | Planes, buffer: torch.Tensor) -> torch.Tensor:
    """Return the fp16 weight at the start of `buffer`, in the same memory order."""
    (outputs, count), strands = weight.shape, count_strands(weight)
    lines, length = (outputs, count) if strands == 1 else (count, outputs)
    side = min(1024 if strands == 4 else 256, length & -length)
    tile = (_LINES, side) if strands == 1 else (side, _LINES)
    grid = (length // side, triton.cdiv(lines, _LINES))
    _dequantize[grid](operand(weight), buffer, outputs, count, *tile, strands, num_warps=8)
    dense = buffer[: lines * length].view(lines, length)
    return dense if strands == 1 else dense.T
