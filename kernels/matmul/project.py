"""out[:, part] = activation(inputs[part.source] @ weight[part]ᵀ), for all parts of a projection in one launch."""

from __future__ import annotations

import torch

from rwkv7.kernels.gpu import Gpu, start_next_kernel, wait_for_inputs
from rwkv7.kernels.language import kernel, tl, triton
from rwkv7.kernels.matmul.few_rows import FEW_ROWS
from rwkv7.kernels.matmul.project_few import project_few
from rwkv7.kernels.matmul.project_tma import TILING, project_tma
from rwkv7.kernels.matmul.stacked_weights import Projection, ProjectionPart, activate, find_tile
from rwkv7.kernels.matmul.tiling import Tiling

_MANY_ROWS = 320  # from here on arithmetic is all that counts, and cuBLAS does it best
_TILINGS = (
    Tiling(128, 128, 64, warps=8, stages=6),
    Tiling(128, 64, 64, warps=4, stages=6),
    Tiling(64, 64, 64, warps=4, stages=6),
    Tiling(64, 32, 128, warps=4, stages=4),
)


@kernel(do_not_specialize=["rows"])
def _project(
    inputs, input_stride, weight, out, out_stride, rows, width,
    PARTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    # Programs that run together share weights and a band of rows, so both come from the L2 cache.
    row = (tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)) * ROWS + tl.arange(0, ROWS)
    first, end, source, activation = find_tile(tl.program_id(1), PARTS, COLUMNS)
    column = first + tl.arange(0, COLUMNS)
    k = tl.arange(0, DEPTH)
    # Rows past the end wrap around, which keeps masks out of the loop. If all read one row, they would queue for it.
    inputs += source * input_stride + (row % rows)[:, None] * width + k[None, :]
    weight += tl.minimum(column, end - 1)[None, :] * width + k[:, None]
    wait_for_inputs(OVERLAP)

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, width, DEPTH):
        total = tl.dot(tl.load(inputs + start), tl.load(weight + start), total)
    start_next_kernel(OVERLAP)  # any earlier, and its programs would crowd onto the SMs that have room
    inside = (row < rows)[:, None] & (column < end)[None, :]
    tl.store(out + row[:, None] * out_stride + column[None, :], activate(total, activation), inside)


def project(gpu: Gpu, inputs: torch.Tensor, projection: Projection[torch.Tensor], out: torch.Tensor) -> None:
    """Choose the kernel that suits the sizes, and launch it. inputs: (sources, rows, width); out: (rows, outputs)."""
    weight, parts = projection
    _, rows, width = inputs.shape
    if rows <= FEW_ROWS:
        project_few(gpu, inputs, projection, out)
        return
    starts_with_rkv = parts[:3] == tuple(ProjectionPart(width, source) for source in range(3))
    if rows >= _MANY_ROWS and starts_with_rkv:
        # r, k and v are one batched product, which leaves only the low-rank parts.
        rkv = out[:, : 3 * width].view(rows, 3, width).transpose(0, 1)
        torch.bmm(inputs[:3], weight[: 3 * width].view(3, width, width).mT, out=rkv)
        if parts[3:]:
            _launch(gpu, inputs, Projection(weight[3 * width :], parts[3:]), out[:, 3 * width :])
        return
    if out.dtype == torch.float32 and out.is_cuda:  # the head; a CPU has no mixed product
        torch.mm(inputs[0], weight.T, out_dtype=out.dtype, out=out)
        return
    suits_tma = _suits_tma(gpu, rows, projection) and out.dtype == torch.float16
    if suits_tma and project_tma(gpu, inputs[parts[0].source], weight, parts[0].activation, out):
        return
    _launch(gpu, inputs, projection, out)


def _suits_tma(gpu: Gpu, rows: int, projection: Projection[torch.Tensor]) -> bool:
    tiles = triton.cdiv(rows, TILING.rows) * projection.tiles(TILING.columns)
    fills_gpu = rows > TILING.rows and 3 * tiles >= 2 * gpu.sm_count
    return gpu.has_hopper_features and len(projection.parts) == 1 and fills_gpu


def _tiling(gpu: Gpu, rows: int, projection: Projection[torch.Tensor]) -> Tiling:
    """Return the largest tile that leaves few SMs idle. A program that is alone on one needs a deep pipeline."""
    for tiling in _TILINGS:
        programs = triton.cdiv(rows, tiling.rows) * projection.tiles(tiling.columns)
        if 3 * programs >= 2 * gpu.sm_count:
            break
    return tiling._replace(stages=3) if programs > gpu.sm_count else tiling


def _launch(gpu: Gpu, inputs: torch.Tensor, projection: Projection[torch.Tensor], out: torch.Tensor) -> None:
    _, rows, width = inputs.shape
    tiling = _tiling(gpu, rows, projection).within(gpu)
    row_tiles = triton.cdiv(rows, tiling.rows)
    band = next(size for size in range(8, 0, -1) if row_tiles % size == 0)
    _project[(band, projection.tiles(tiling.columns), row_tiles // band)](
        inputs, inputs.stride(0), projection.weight, out, out.stride(0), rows, width,
        projection.table(), tiling.rows, tiling.columns, min(tiling.depth, width & -width),
        num_warps=tiling.warps, num_stages=tiling.stages, **gpu.overlap(rows),
    )  # fmt: skip
