"""Products for a row or two, which are bound by reading the weights and by the gaps between launches.

Each program holds a few whole rows of the matrix in registers, loaded while the kernel before it still runs.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from rwkv7.kernels.gpu import Gpu, start_next_kernel, wait_for_inputs
from rwkv7.kernels.language import kernel, tl, triton
from rwkv7.kernels.matmul.projection import Projection, activate, find_tile
from rwkv7.kernels.norm.layer_norm import layer_norm
from rwkv7.kernels.norm.token_shift import TokenShift
from rwkv7.kernels.quant.convert import RAISED_BY, to_float
from rwkv7.kernels.quant.eight_bit import Weight, values_and_scales

_OUTPUTS = 8  # a program: enough to spread the cost of its layer norm
_EIGHT_BIT_ROUNDS = 2  # eight-bit rows are half as long, so a program takes that many twice


class PendingShift(NamedTuple):
    """A token-shift state that every program of `shift_matvec` reads, so that a later kernel has to write it."""

    state: torch.Tensor  # (slots, width)
    normed: torch.Tensor  # (rows, width): what is to be written
    slots: torch.Tensor


@triton.jit
def finish_shift(pending, row, slot, column, WIDTH: tl.constexpr):
    normed = tl.load(pending.normed + row * WIDTH + column)
    tl.store(pending.state + slot.to(tl.int64) * WIDTH + column, normed, column < tl.where(slot >= 0, WIDTH, 0))


@triton.jit
def _load_rows(weight, rows, k, COUNT: tl.constexpr):
    """Load whole rows, eight weights at a time like the fp16 vector. Sixteen would be reshuffled in shared memory."""
    at = tl.max_contiguous(rows[:, None] * COUNT + k, (1, 8))
    return tl.load(weight + at, k < COUNT, 0.0, eviction_policy="evict_first")


@triton.jit
def _excess(matrix, vector):
    """Return what `to_float` adds to each row's product."""
    return RAISED_BY * tl.sum(vector) if matrix.dtype == tl.int8 else 0.0


@triton.jit
def _shift_tile(
    tile, x, norm, mixes, pending, weight, scales, out,
    PARTS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OUTPUTS: tl.constexpr, ROUNDS: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    first, _, source, activation = find_tile(tile, PARTS, OUTPUTS * ROUNDS)
    output = first + tl.arange(0, OUTPUTS)
    k = tl.arange(0, BLOCK)[None, :]
    inside = k < WIDTH
    slot = tl.load(pending.slots + row)
    matrix = _load_rows(weight, output, k, WIDTH)
    row_scales = 1.0 if scales is None else tl.load(scales + output)
    scale, bias = tl.load(norm.weight + k, inside, 0.0), tl.load(norm.bias + k, inside, 0.0)
    mix = tl.load(mixes + source * WIDTH + k, inside, 0.0)
    previous = tl.load(pending.state + slot.to(tl.int64) * WIDTH + k, k < tl.where(slot >= 0, WIDTH, 0), 0.0)
    wait_for_inputs(OVERLAP)

    u = layer_norm(tl.load(x + row * WIDTH + k, inside, 0.0), scale, bias, inside, WIDTH)
    if tl.program_id(1) == 0:
        tl.store(pending.normed + row * WIDTH + k, u, inside)
    mixed = u + (previous.to(tl.float32) - u) * mix.to(tl.float32)
    excess = _excess(matrix, mixed)
    for _ in tl.static_range(ROUNDS - 1):  # each loads the next rows while it multiplies
        following = _load_rows(weight, output + OUTPUTS, k, WIDTH)
        following_scales = tl.load(scales + output + OUTPUTS)
        tl.store(out + output, activate((tl.sum(to_float(matrix) * mixed, 1) - excess) * row_scales, activation))
        matrix, row_scales, output = following, following_scales, output + OUTPUTS
    tl.store(out + output, activate((tl.sum(to_float(matrix) * mixed, 1) - excess) * row_scales, activation))


@kernel()
def _shift_matvec(
    x, norm, mixes, pending, weight, scales, low_rank, out,
    PARTS: tl.constexpr, LOW_RANK_PARTS: tl.constexpr, LOW_RANK_TILES: tl.constexpr, WIDTH: tl.constexpr,
    STRIDE: tl.constexpr, BLOCK: tl.constexpr, OUTPUTS: tl.constexpr, ROUNDS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    start_next_kernel(OVERLAP)
    tile = tl.program_id(1)
    out += tl.program_id(0) * STRIDE
    if low_rank is None:
        _shift_tile(tile, x, norm, mixes, pending, weight, scales, out, PARTS, WIDTH, BLOCK, OUTPUTS, ROUNDS, OVERLAP)
    elif tile < LOW_RANK_TILES:
        out += 3 * WIDTH
        _shift_tile(
            tile, x, norm, mixes, pending, low_rank, None, out, LOW_RANK_PARTS, WIDTH, BLOCK, OUTPUTS, 1, OVERLAP
        )
    else:
        tile -= LOW_RANK_TILES
        _shift_tile(tile, x, norm, mixes, pending, weight, scales, out, PARTS, WIDTH, BLOCK, OUTPUTS, ROUNDS, OVERLAP)


@kernel()
def _add_matvec(
    inputs, weight, scales, x, pending,
    COUNT: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OUTPUTS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    start_next_kernel(OVERLAP)
    row = tl.program_id(0)
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    k = tl.arange(0, BLOCK)[None, :]
    inside = k < COUNT
    matrix = _load_rows(weight, output, k, COUNT)
    row_scales = 1.0 if scales is None else tl.load(scales + output)
    wait_for_inputs(OVERLAP)

    x += row * WIDTH + output
    vector, before = tl.load(inputs + row * COUNT + k, inside, 0.0), tl.load(x)
    if pending is not None:
        finish_shift(pending, row, tl.load(pending.slots + row), output, WIDTH)
    vector = vector.to(tl.float32)
    tl.store(x, before.to(tl.float32) + (tl.sum(to_float(matrix) * vector, 1) - _excess(matrix, vector)) * row_scales)


def shift_matvec(
    gpu: Gpu,
    x: torch.Tensor,
    shift: TokenShift,
    pending: PendingShift,
    projection: Projection[Weight],
    out: torch.Tensor,
    low_rank: Projection[Weight] | None = None,
) -> None:
    """`norm_shift` and `project` in one launch, for a batch of decodes, leaving the state's update `pending`.

    The outputs of `low_rank` follow r, k and v.
    """
    rows, width = x.shape
    matrix, scales = values_and_scales(projection.weight)
    block = triton.next_power_of_2(width)
    rounds = 1 if scales is None else _EIGHT_BIT_ROUNDS
    table, tiles = (low_rank.table(), low_rank.tiles(_OUTPUTS)) if low_rank else (None, 0)
    _shift_matvec[(rows, tiles + projection.tiles(_OUTPUTS * rounds))](
        x, shift.norm, shift.mixes, pending, matrix, scales, low_rank and low_rank.weight, out,
        projection.table(), table, tiles, width, out.stride(0), block, _OUTPUTS, rounds,
        num_warps=_warps(block), **gpu.overlap(rows),
    )  # fmt: skip


def add_matvec(
    gpu: Gpu, inputs: torch.Tensor, weight: Weight, x: torch.Tensor, pending: PendingShift | None = None
) -> None:
    """`accumulate` for a weight whose columns are contiguous."""
    rows, width = x.shape
    matrix, scales = values_and_scales(weight)
    block = triton.next_power_of_2(len(matrix))
    outputs = _OUTPUTS if len(matrix) == width else _OUTPUTS // 2
    _add_matvec[(rows, width // outputs)](
        inputs, matrix, scales, x, pending,
        len(matrix), width, block, outputs, num_warps=min(_warps(block), 8), **gpu.overlap(rows),
    )  # fmt: skip


def _warps(block: int) -> int:
    """Return enough warps that a thread's share of the weights fits its registers."""
    return max(4, block // 1024)
