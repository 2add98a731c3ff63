"""out[:, part] = activation(inputs[part.source] @ weight[part]ᵀ), for all parts of a projection in one launch."""

from __future__ import annotations

import torch

from rwkv7.kernels.card import Card, start_next_kernel, wait_for_inputs
from rwkv7.kernels.language import tl, triton
from rwkv7.kernels.projection import Projection, activate, activate_plain, find_tile
from rwkv7.kernels.tiling import Tiling


@triton.jit(do_not_specialize=["rows"])
def _project(
    inputs, input_stride, weight, out, out_stride, rows, width,
    PARTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    LATE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    start_next_kernel(OVERLAP and not LATE)
    # Programs that run together share weights and a band of rows, so both come from the L2 cache.
    row = (tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)) * ROWS + tl.arange(0, ROWS)
    first, end, source, activation = find_tile(tl.program_id(1), PARTS, COLUMNS)
    column = first + tl.arange(0, COLUMNS)
    k = tl.arange(0, DEPTH)
    # Rows and columns past the end repeat the last one, which keeps masks out of the loop.
    inputs += source * input_stride + tl.minimum(row, rows - 1)[:, None] * width + k[None, :]
    weight += tl.minimum(column, end - 1)[None, :] * width + k[:, None]
    wait_for_inputs(OVERLAP)

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, width, DEPTH):
        total = tl.dot(tl.load(inputs + start), tl.load(weight + start), total)
    start_next_kernel(OVERLAP and LATE)
    inside = (row < rows)[:, None] & (column < end)[None, :]
    tl.store(out + row[:, None] * out_stride + column[None, :], activate(total, activation), inside)


def _tiling(card: Card, rows: int, projection: Projection) -> Tiling:
    if rows <= 64:
        return Tiling(max(16, triton.next_power_of_2(rows)), 64, 128, warps=4, stages=4)
    return Tiling(128, 128, 64, warps=8, stages=4)


def project(
    card: Card,
    inputs: torch.Tensor,
    projection: Projection,
    out: torch.Tensor,
    tiling: Tiling | None = None,
    late: bool = True,
) -> None:
    """inputs: (sources, rows, width); out: (rows, outputs)."""
    _, rows, width = inputs.shape
    tiling = (tiling or _tiling(card, rows, projection)).within(card)
    row_tiles = triton.cdiv(rows, tiling.rows)
    band = next(size for size in range(8, 0, -1) if row_tiles % size == 0)
    _project[(band, projection.tiles(tiling.columns), row_tiles // band)](
        inputs, inputs.stride(0), projection.weight, out, out.stride(0), rows, width,
        projection.table(), tiling.rows, tiling.columns, min(tiling.depth, width & -width), late,
        num_warps=tiling.warps, num_stages=tiling.stages, **card.overlap,
    )  # fmt: skip


def project_plain(inputs: torch.Tensor, projection: Projection, out: torch.Tensor) -> None:
    for part, span in projection.spans():
        product = inputs[part.source].float() @ projection.weight[span].float().T
        activate_plain(product, part.activation)
        out[:, span] = product
