"""x += inputs @ weightᵀ: a product that is added to the residual stream."""

from __future__ import annotations

import torch

from rwkv7.kernels.gpu import Gpu, start_next_kernel, wait_for_inputs
from rwkv7.kernels.language import kernel, tl
from rwkv7.kernels.matmul.split_k import SplitKScratch, add_shares

_MOST_ROWS = 16  # with more, cuBLAS is as fast


@kernel(do_not_specialize=["rows"])
def _accumulate(
    inputs, weight, x, scratch, rows, span, input_stride, column_stride,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, SPLITS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    tile, split = tl.program_id(0), tl.program_id(1)
    row, column = tl.arange(0, ROWS)[:, None], tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    k = split * span + tl.arange(0, DEPTH)
    inputs += row % rows * (SPLITS * span) + k[None, :]
    weight += k[:, None] * input_stride + column * column_stride
    wait_for_inputs(OVERLAP)

    share = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, span, DEPTH):
        share = tl.dot(tl.load(inputs + start), tl.load(weight + start * input_stride), share)
    start_next_kernel(OVERLAP)
    x += row * (tl.num_programs(0) * COLUMNS) + column
    add_shares(x, row < rows, share, row * COLUMNS + tl.arange(0, COLUMNS)[None, :], scratch, tile, split, SPLITS)


def accumulate(gpu: Gpu, scratch: SplitKScratch, inputs: torch.Tensor, weight: torch.Tensor, x: torch.Tensor) -> None:
    """inputs: (rows, inputs); weight: fp16 (width, inputs), in either memory order; x: (rows, width)."""
    rows, width = x.shape
    count = weight.shape[1]
    if rows > _MOST_ROWS:
        x.addmm_(inputs, weight.T)
        return
    # The result has too few tiles to keep every SM reading, so each tile's sum is split.
    columns, depth = 64, min(128, count & -count)
    splits = next(size for size in (4, 3, 2, 1) if count // depth % size == 0)
    _accumulate[(width // columns, splits)](
        inputs, weight, x, scratch, rows, count // splits, *weight.T.stride(),
        _MOST_ROWS, columns, depth, splits, num_stages=4, **gpu.overlap(rows),
    )  # fmt: skip
