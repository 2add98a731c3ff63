"""x += inputs @ weight: a block's last product, added to the residual stream."""

from __future__ import annotations

import torch

from rwkv7.kernels.card import Card, start_next_kernel, wait_for_inputs
from rwkv7.kernels.language import kernel, tl
from rwkv7.kernels.multiply import multiply
from rwkv7.kernels.quantized import Quantized, stored
from rwkv7.kernels.quantized_product import accumulate_quantized
from rwkv7.kernels.split_sum import SplitScratch, add_shares
from rwkv7.kernels.tiled import Tiled, Weight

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


def accumulate(
    card: Card, scratch: SplitScratch, inputs: torch.Tensor | Quantized, weight: Weight, x: torch.Tensor
) -> None:
    """inputs: (rows, inputs); weight: (inputs, width), in either memory order; x: (rows, width)."""
    if isinstance(weight, Quantized):
        accumulate_quantized(card, scratch, inputs, weight, x)
        return
    inputs, weight = stored(inputs)[0], stored(weight)[0]
    (rows, width), count = x.shape, len(weight)
    if rows > _MOST_ROWS:
        x.addmm_(inputs, weight)
        return
    # The result has too few tiles to keep every processor reading, so each tile's sum is split.
    columns, depth = 64, min(128, count & -count)
    splits = next(size for size in (4, 3, 2, 1) if count // depth % size == 0)
    _accumulate[(width // columns, splits)](
        inputs, weight, x, scratch, rows, count // splits, *weight.stride(),
        _MOST_ROWS, columns, depth, splits, num_stages=4, **card.overlap(rows),
    )  # fmt: skip


def accumulate_plain(inputs: torch.Tensor | Quantized, weight: Weight, x: torch.Tensor) -> None:
    x += weight.multiply(inputs.float()) if isinstance(weight, Tiled) else multiply(inputs, weight.T)
