"""Rotating both operands of an int8 product, so that a few large inputs do not leave the others without steps.

With H the orthogonal Hadamard matrix of each 64 inputs, x Wᵀ = (x H)(W H)ᵀ, and x H has a large input spread over all
64 at an eighth of its size. It also has no zeros. So the stored weights stay as they are, for the small batches that
skip inputs, and a large batch folds H into a copy of them, at about a hundredth of its own cost.
"""

from __future__ import annotations

import torch

from rwkv7.kernels.language import kernel, tl, triton
from rwkv7.kernels.quant.eight_bit import Quantized, store_codes, store_row
from rwkv7.kernels.quant.operand import count_strands, operand
from rwkv7.kernels.quant.tiles import load_strands

SIZE = 64
_SIZE = tl.constexpr(SIZE)
_FEWEST_BLOCKS = 16  # that a tensor core multiplies


@triton.jit
def _hadamard():
    """An entry is negative where its row and column have an odd number of bits in common."""
    common = tl.arange(0, _SIZE)[:, None] & tl.arange(0, _SIZE)[None, :]
    parity = 0x6996 >> ((common ^ common >> 4) & 15) & 1
    return tl.where(parity == 0, 0.125, -0.125).to(tl.float16)


@kernel()
def _rotate_inputs(inputs, out, COUNT: tl.constexpr, BLOCKS: tl.constexpr):
    row = tl.program_id(0)
    k = tl.arange(0, BLOCKS)[:, None] * _SIZE + tl.arange(0, _SIZE)[None, :]
    at, inside = row * COUNT + k, k < COUNT
    store_row(out.codes + at, out.scales + row, tl.dot(tl.load(inputs + at, inside, 0.0), _hadamard()), inside)


@kernel()
def _rotate_weight(
    weight, out, OUTPUTS: tl.constexpr, COUNT: tl.constexpr, COLUMNS: tl.constexpr, STRANDS: tl.constexpr
):
    start, first = tl.program_id(0) * _SIZE, tl.program_id(1) * COLUMNS
    strands, hadamard = load_strands(weight, first, start, OUTPUTS, COUNT, COLUMNS, _SIZE, STRANDS), _hadamard()
    out += (first + STRANDS * tl.arange(0, COLUMNS // STRANDS)[:, None]) * COUNT + start + tl.arange(0, _SIZE)[None, :]
    for i in tl.static_range(STRANDS):
        store_codes(out + i * COUNT, tl.clamp(tl.dot(strands[i], hadamard), -127.0, 127.0), 1.0, None)


def rotate_inputs(inputs: torch.Tensor, out: Quantized) -> None:
    """Rotate each row of `inputs`, (rows, count), and round it to int8 with a scale of its own."""
    rows, count = inputs.shape
    blocks = max(triton.next_power_of_2(count // SIZE), _FEWEST_BLOCKS)
    _rotate_inputs[(rows,)](inputs, out, count, blocks, num_warps=min(max(blocks // 32, 4), 16))


def rotate_weight(weight: Quantized, buffer: torch.Tensor) -> Quantized:
    """Return the rotated weight, output-major, in `buffer`. It keeps its scales, which must leave room for that."""
    outputs, count = weight.shape
    codes = buffer.view(torch.int8)[: outputs * count].view(outputs, count)
    columns = min(256, outputs & -outputs)
    grid = (count // SIZE, outputs // columns)
    _rotate_weight[grid](operand(weight), codes, outputs, count, columns, count_strands(weight))
    return Quantized(codes, weight.scales)


def rotate_reference(rows: torch.Tensor) -> torch.Tensor:
    """Return rows · H. Inputs past the last whole 64 stay as they are."""
    rotated = rows.float().clone(memory_format=torch.contiguous_format)
    blocks = rotated[:, : rows.shape[1] // SIZE * SIZE]
    for level in range(SIZE.bit_length() - 1):
        first, second = blocks.unflatten(1, (-1, 2, 2**level)).unbind(2)
        difference = first - second
        first += second
        second.copy_(difference)
    blocks *= SIZE**-0.5
    return rotated
