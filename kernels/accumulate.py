"""x += inputs @ weight: a block's last product, added to the residual stream."""

from __future__ import annotations

import torch

from rwkv7.kernels.card import Card, start_next_kernel, wait_for_inputs
from rwkv7.kernels.language import tl, triton
from rwkv7.kernels.split_sum import SplitScratch, add_shares
from rwkv7.kernels.tiling import Tiling


@triton.jit(do_not_specialize=["rows"])
def _accumulate(
    inputs, weight, x, scratch, rows, span,
    INPUTS: tl.constexpr, WIDTH: tl.constexpr, INPUT_STRIDE: tl.constexpr, COLUMN_STRIDE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, SPLITS: tl.constexpr, LATE: tl.constexpr, SKIP: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    start_next_kernel(OVERLAP and not LATE)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    split = tl.program_id(2)
    k = split * span + tl.arange(0, DEPTH)
    inputs += tl.minimum(row, rows - 1)[:, None] * INPUTS + k[None, :]
    weight += k[:, None] * INPUT_STRIDE + column[None, :] * COLUMN_STRIDE
    wait_for_inputs(OVERLAP)

    share = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, span, DEPTH):
        if SKIP:
            needed = tl.max(tl.load(inputs + start).to(tl.int16, bitcast=True), 0) != 0
            share = tl.dot(tl.load(inputs + start), tl.load(weight + start * INPUT_STRIDE, needed[:, None], 0.0), share)
        else:
            share = tl.dot(tl.load(inputs + start), tl.load(weight + start * INPUT_STRIDE), share)
    start_next_kernel(OVERLAP and LATE)
    tile = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    places = tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    x += row[:, None] * WIDTH + column[None, :]
    add_shares(x, (row < rows)[:, None], share, places, scratch, tile, split, SPLITS)


def _tiling(card: Card, rows: int, width: int) -> Tiling | None:
    if rows <= 64:
        return Tiling(max(16, triton.next_power_of_2(rows)), 64, 128, warps=4, stages=4, splits=4)
    return None


def accumulate(
    card: Card,
    scratch: SplitScratch,
    inputs: torch.Tensor,
    weight: torch.Tensor,
    x: torch.Tensor,
    tiling: Tiling | None = None,
    late: bool = True, zeros: bool = False,
) -> None:
    """inputs: (rows, inputs); weight: (inputs, width), in either memory order; x: (rows, width)."""
    (rows, width), count = x.shape, len(weight)
    if (tiling := tiling or _tiling(card, rows, width)) is None:
        x.addmm_(inputs, weight)
        return
    tiling = tiling.within(card)
    columns, depth = min(tiling.columns, width & -width), min(tiling.depth, count & -count)
    splits = next(size for size in range(tiling.splits, 0, -1) if count // depth % size == 0)
    _accumulate[(triton.cdiv(rows, tiling.rows), width // columns, splits)](
        inputs, weight, x, scratch, rows, count // splits,
        count, width, *weight.stride(), tiling.rows, columns, depth, splits, late, zeros,
        num_warps=tiling.warps, num_stages=tiling.stages, **card.overlap,
    )  # fmt: skip


def accumulate_plain(inputs: torch.Tensor, weight: torch.Tensor, x: torch.Tensor) -> None:
    x.copy_(torch.addmm(x.float(), inputs.float(), weight.float()))
