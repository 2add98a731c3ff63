"""`project` of one part for many rows: a persistent kernel, in which each SM loads its tiles through the TMA."""

from __future__ import annotations

import torch

from rwkv7.kernels.gpu import Gpu
from rwkv7.kernels.language import INTERPRETED, TensorDescriptor, kernel, tl, triton
from rwkv7.kernels.matmul.stacked_weights import activate
from rwkv7.kernels.matmul.tiling import Tiling

TILING = Tiling(128, 256, 64, warps=8, stages=4)
_FEWEST_STAGES = 3
_BAND = tl.constexpr(16)


@triton.jit
def _locate(tile, row_tiles, column_tiles):
    """Return a tile's row and column.

    Tiles are numbered down a band of rows first, so those that run together share both operands in the L2 cache.
    """
    first = tile // (column_tiles * _BAND) * _BAND
    height = tl.minimum(row_tiles - first, _BAND)
    within = tile % (column_tiles * _BAND)
    return first + within % height, within // height


@kernel(do_not_specialize=["row_tiles", "column_tiles"])
def _project_tma(
    inputs, weight, out, row_tiles, column_tiles, width,
    ACTIVATION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    # The epilogue counts for itself, which lets the compiler load the next tile while this one is stored.
    finished = tl.program_id(0)
    for tile in tl.range(tl.program_id(0), row_tiles * column_tiles, tl.num_programs(0), flatten=True):
        row, column = _locate(tile, row_tiles, column_tiles)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for start in range(0, width, DEPTH):
            total = tl.dot(inputs.load([row * ROWS, start]), weight.load([column * COLUMNS, start]).T, total)

        row, column = _locate(finished, row_tiles, column_tiles)
        finished += tl.num_programs(0)
        left, right = activate(total, ACTIVATION).to(tl.float16).reshape(ROWS, 2, COLUMNS // 2).permute(0, 2, 1).split()
        out.store([row * ROWS, column * COLUMNS], left)
        out.store([row * ROWS, column * COLUMNS + COLUMNS // 2], right)


def project_tma(gpu: Gpu, inputs: torch.Tensor, weight: torch.Tensor, activation: int, out: torch.Tensor) -> bool:
    """Launch the deepest pipeline that fits the GPU's shared memory, and return whether one does.

    inputs: (rows, width); weight: (outputs, width); out: fp16 (rows, outputs).
    """
    rows, columns, depth, warps, most_stages = TILING.within(gpu)
    row_tiles, column_tiles = triton.cdiv(len(inputs), rows), triton.cdiv(len(weight), columns)
    grid = (min(gpu.sm_count, row_tiles * column_tiles),)
    arguments = (
        TensorDescriptor.from_tensor(inputs, [rows, depth]),
        TensorDescriptor.from_tensor(weight, [columns, depth]),
        TensorDescriptor.from_tensor(out, [rows, columns // 2]),
        row_tiles, column_tiles, inputs.shape[1], activation, rows, columns, depth,
    )  # fmt: skip
    for stages in range(most_stages, _FEWEST_STAGES - 1, -1):
        # What the epilogue needs beside the stages depends on the architecture, so only the compiler knows the total.
        compiled = _project_tma.run(*arguments, grid=grid, warmup=True, num_warps=warps, num_stages=stages)
        if INTERPRETED or compiled.metadata.shared <= gpu.shared_memory:
            _project_tma[grid](*arguments, num_warps=warps, num_stages=stages)
            return True
    return False
