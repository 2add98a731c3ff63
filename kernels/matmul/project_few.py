"""`project` for the row counts of `few_rows.py`."""

from __future__ import annotations

import torch

from rwkv7.kernels.gpu import Gpu, start_next_kernel, wait_for_inputs
from rwkv7.kernels.language import kernel, tl
from rwkv7.kernels.matmul.few_rows import TILE_COLUMNS, few_rows_tiling, prefetch_first_steps
from rwkv7.kernels.matmul.stacked_weights import Projection, activate, find_tile


@kernel(do_not_specialize=["rows"])
def _project_few(
    inputs, input_stride, weight, out, out_stride, rows, width,
    PARTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    first, end, source, activation = find_tile(tl.program_id(0), PARTS, COLUMNS)
    row, column, k = tl.arange(0, ROWS)[None, :], first + tl.arange(0, COLUMNS)[:, None], tl.arange(0, DEPTH)
    inputs += source * input_stride + row * width + k[:, None]
    weight += tl.minimum(column, end - 1) * width
    if OVERLAP:
        prefetch_first_steps(weight, width // DEPTH, DEPTH)
    weight += k[None, :]
    wait_for_inputs(OVERLAP)

    total = tl.zeros((COLUMNS, ROWS), tl.float32)
    for start in range(0, width, DEPTH):
        total = tl.dot(tl.load(weight + start), tl.load(inputs + start, row < rows, 0.0), total)
    start_next_kernel(OVERLAP)  # any earlier, and its programs would crowd onto the SMs that have room
    tl.store(out + row * out_stride + column, activate(total, activation), (row < rows) & (column < end))


def project_few(gpu: Gpu, inputs: torch.Tensor, projection: Projection[torch.Tensor], out: torch.Tensor) -> None:
    """inputs: (sources, rows, width); out: (rows, outputs)."""
    _, rows, width = inputs.shape
    tiles = projection.tiles(TILE_COLUMNS)
    tiling = few_rows_tiling(gpu, rows, width, tiles)
    if 4 * tiles < gpu.sm_count:  # most SMs would be idle
        tiling = tiling._replace(columns=16, depth=min(256, width & -width), stages=4).within(gpu)
    _project_few[(projection.tiles(tiling.columns),)](
        inputs, inputs.stride(0), projection.weight, out, out.stride(0), rows, width,
        projection.table(), tiling.rows, tiling.columns, tiling.depth,
        num_warps=tiling.warps, num_stages=tiling.stages, **gpu.overlap(rows),
    )  # fmt: skip
