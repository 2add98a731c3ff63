"""`project` for many rows on cards with a tensor copy engine: each processor streams through its share of the tiles."""

from __future__ import annotations

import torch

from rwkv7.kernels.card import Card
from rwkv7.kernels.language import TensorDescriptor, tl, triton
from rwkv7.kernels.projection import Projection, activate, find_tile
from rwkv7.kernels.tiling import Tiling

_BAND = tl.constexpr(16)


@triton.jit
def _locate(tile, row_tiles, column_tiles):
    """Tiles are numbered down a band of rows first, so those that run together share both operands in the L2 cache."""
    first = tile // (column_tiles * _BAND) * _BAND
    height = tl.minimum(row_tiles - first, _BAND)
    within = tile % (column_tiles * _BAND)
    return first + within % height, within // height


@triton.jit(do_not_specialize=["rows"])
def _project_wide(
    inputs, weight, out, out_stride, rows, width, column_tiles,
    PARTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, TMA: tl.constexpr,
):  # fmt: skip
    row_tiles = tl.cdiv(rows, ROWS)
    # The epilogue counts for itself, which lets the compiler load the next tile while this one is stored.
    finished = tl.program_id(0)
    for tile in tl.range(tl.program_id(0), row_tiles * column_tiles, tl.num_programs(0), flatten=True):
        row_tile, column_tile = _locate(tile, row_tiles, column_tiles)
        first, _, source, _ = find_tile(column_tile, PARTS, COLUMNS)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for start in range(0, width, DEPTH):
            block = inputs.load([source, row_tile * ROWS, start]).reshape(ROWS, DEPTH)
            total = tl.dot(block, weight.load([first, start]).T, total)

        row_tile, column_tile = _locate(finished, row_tiles, column_tiles)
        first, end, _, activation = find_tile(column_tile, PARTS, COLUMNS)
        finished += tl.num_programs(0)
        halves = tl.split(tl.permute(tl.reshape(activate(total, activation), (ROWS, 2, COLUMNS // 2)), (0, 2, 1)))
        for i in tl.static_range(2):
            if TMA:
                out.store([row_tile * ROWS, first + i * (COLUMNS // 2)], halves[i].to(out.dtype))
            else:
                row = row_tile * ROWS + tl.arange(0, ROWS)[:, None]
                column = first + i * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)[None, :]
                tl.store(out + row * out_stride + column, halves[i], (row < rows) & (column < end))


def project_wide(card: Card, inputs: torch.Tensor, projection: Projection, out: torch.Tensor, tiling: Tiling, tma: bool = False) -> None:
    _, rows, width = inputs.shape
    column_tiles = projection.tiles(tiling.columns)
    _project_wide[(min(card.processors, triton.cdiv(rows, tiling.rows) * column_tiles),)](
        TensorDescriptor.from_tensor(inputs, [1, tiling.rows, tiling.depth]),
        TensorDescriptor.from_tensor(projection.weight, [tiling.columns, tiling.depth]),
        TensorDescriptor.from_tensor(out, [tiling.rows, tiling.columns // 2]) if tma else out,
        out.stride(0), rows, width, column_tiles,
        projection.table(), tiling.rows, tiling.columns, tiling.depth, tma,
        num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
