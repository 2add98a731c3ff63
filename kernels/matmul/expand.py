"""The second halves of the low-rank projections, in one launch: out[:, i] = inner[:, span i] @ weight[:, span i]ᵀ."""

from __future__ import annotations

from itertools import accumulate, pairwise
from typing import NamedTuple

import torch

from rwkv7.kernels.gpu import Gpu, prefetch, start_next_kernel, wait_for_inputs
from rwkv7.kernels.language import kernel, tl, triton
from rwkv7.kernels.matmul.reference import multiply
from rwkv7.kernels.matmul.tiling import Tiling

RANK_MULTIPLE = 32


class Expansion(NamedTuple):
    """The second halves of the low-rank projections, side by side."""

    weight: torch.Tensor  # (width, sum of ranks)
    ranks: tuple[int, ...]  # multiples of RANK_MULTIPLE

    def bounds(self) -> tuple[int, ...]:
        return tuple(accumulate(self.ranks, initial=0))


@kernel(do_not_specialize=["rows"])
def _expand(
    inner, inner_stride, weight, out, rows,
    BOUNDS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    start_next_kernel(OVERLAP)
    RANKS: tl.constexpr = BOUNDS[len(BOUNDS) - 1]
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    part = tl.program_id(1)
    row = tl.program_id(2) * ROWS + tl.arange(0, ROWS)
    begin, end = 0, 0
    for i in tl.static_range(len(BOUNDS) - 1):
        begin = tl.where(part == i, BOUNDS[i], begin)
        end = tl.where(part == i, BOUNDS[i + 1], end)
    if OVERLAP and part == 0:
        prefetch(weight + tl.program_id(0) * (COLUMNS * RANKS), 2 * COLUMNS * RANKS)
    k = tl.arange(0, DEPTH)
    inner += (row % rows)[:, None] * inner_stride + k[None, :]
    weight += k[:, None] + column[None, :] * RANKS
    wait_for_inputs(OVERLAP)

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(begin, end, DEPTH):
        total = tl.dot(tl.load(inner + start), tl.load(weight + start), total)
    out += (row[:, None] * (len(BOUNDS) - 1) + part) * WIDTH + column[None, :]
    tl.store(out, total, (row < rows)[:, None])


def _tiling(rows: int) -> Tiling:
    if rows <= 64:
        return Tiling(max(16, triton.next_power_of_2(rows)), 64, RANK_MULTIPLE, warps=4, stages=8)
    return Tiling(128, 128, RANK_MULTIPLE, warps=8, stages=4)


def expand(gpu: Gpu, inner: torch.Tensor, expansion: Expansion, out: torch.Tensor) -> None:
    """inner: (rows, sum of ranks); out: (rows, parts, width)."""
    rows, parts, width = out.shape
    tiling = _tiling(rows).within(gpu)
    columns = min(tiling.columns, width & -width)
    _expand[(width // columns, parts, triton.cdiv(rows, tiling.rows))](
        inner, inner.stride(0), expansion.weight, out, rows,
        expansion.bounds(), width, tiling.rows, columns, tiling.depth,
        num_warps=tiling.warps, num_stages=tiling.stages, **gpu.overlap(rows),
    )  # fmt: skip


def expand_reference(inner: torch.Tensor, expansion: Expansion) -> torch.Tensor:
    spans = [slice(begin, end) for begin, end in pairwise(expansion.bounds())]
    return torch.stack([multiply(inner[:, span], expansion.weight[:, span]) for span in spans], 1)
