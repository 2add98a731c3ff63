"""x += inputs @ weightᵀ: a product that is added to the residual stream.

With few rows the result has too few tiles to keep every SM reading, so its sum is split into shares. The first share
includes x. The kernel that needs the new x adds them up as it reads them, so the programs that write them need not
wait for each other.
"""

from __future__ import annotations

import torch

from rwkv7.kernels.gpu import Gpu, start_next_kernel, wait_for_inputs
from rwkv7.kernels.language import kernel, tl, triton
from rwkv7.kernels.matmul.few_rows import FEW_ROWS, TILE_COLUMNS, few_rows_tiling, prefetch_first_steps
from rwkv7.kernels.matmul.split_k import SplitKScratch, sum_shares

_MOST_SKIPPING_ROWS = 8  # after relu², four rows need two weights in five, eight need two in three, and more nearly all
_MOST_SKIPPING_STEPS = 32  # the bits of a mask
_SPLITS = 4


@triton.jit
def _find_needed(inputs, rows, count, steps, ROWS: tl.constexpr, STEPS: tl.constexpr):
    """Return a mask for each input of a step. Its i-th bit says whether any row is not zero there in step i."""
    step = tl.arange(0, STEPS)[:, None]
    inputs = inputs[None, :] + step * inputs.shape[0]
    bits = tl.zeros(inputs.shape, tl.int16)
    for row in tl.static_range(ROWS):
        bits |= tl.load(inputs + row * count, (step < steps) & (row < rows), 0.0).to(tl.int16, bitcast=True)
    return tl.sum((bits != 0).to(tl.int32) << step, 0)


@kernel(do_not_specialize=["rows"])
def _split_product(
    inputs, weight, x, shares, rows, count, width, steps, input_stride, column_stride,
    SKIPPING_ROWS: tl.constexpr, SKIPPING_STEPS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    split = tl.program_id(1)
    row, column = tl.arange(0, ROWS)[None, :], tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    first = split * steps * DEPTH
    k, steps = first + tl.arange(0, DEPTH), tl.minimum(steps, (count - first) // DEPTH)
    weight += column * column_stride
    if OVERLAP and input_stride == 1:
        prefetch_first_steps(weight + first, steps, DEPTH)
    weight += k[None, :] * input_stride
    wait_for_inputs(OVERLAP)
    start_next_kernel(OVERLAP)

    before = tl.load(x + row * width + column, (row < rows) & (split == 0), 0.0)
    if SKIPPING_ROWS:
        needed = _find_needed(inputs + k, rows, count, steps, SKIPPING_ROWS, SKIPPING_STEPS)[None, :]
    inputs += row * count + k[:, None]
    share = tl.zeros((COLUMNS, ROWS), tl.float32)
    for step in range(steps):
        if SKIPPING_ROWS:
            weights = tl.load(weight + step * DEPTH * input_stride, needed >> step & 1 != 0, 0.0)
        else:
            weights = tl.load(weight + step * DEPTH * input_stride)
        share = tl.dot(weights, tl.load(inputs + step * DEPTH, row < rows, 0.0), share)
    tl.store(shares + (split * rows + row) * width + column, share + before.to(tl.float32), row < rows)


@kernel()
def _add_up(shares, x, size, SPLITS: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr):
    start_next_kernel(OVERLAP)
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    wait_for_inputs(OVERLAP)
    tl.store(x + at, sum_shares(shares + at, size, at < size, SPLITS), at < size)


def split_product(
    gpu: Gpu, scratch: SplitKScratch, inputs: torch.Tensor, weight: torch.Tensor, x: torch.Tensor
) -> torch.Tensor:
    """Return the shares of x + inputs @ weightᵀ, fp32 (splits, rows, width), for at most FEW_ROWS. x stays as it is.

    An input-major weight is read only where some row's input is not zero, if the rows are few enough for that to pay.
    """
    rows, (width, count) = len(x), weight.shape
    tiles = width // TILE_COLUMNS
    tiling = few_rows_tiling(gpu, rows, count, tiles * _SPLITS)
    steps = triton.cdiv(count // tiling.depth, _SPLITS)
    skipping = 0, 0
    if weight.stride(0) == 1 and rows <= _MOST_SKIPPING_ROWS:
        steps = min(steps, _MOST_SKIPPING_STEPS)
        skipping = triton.next_power_of_2(rows), triton.next_power_of_2(steps)
    splits = triton.cdiv(count // tiling.depth, steps)
    shares = scratch.shares[: splits * rows * width].view(splits, rows, width)
    _split_product[(tiles, splits)](
        inputs, weight, x, shares, rows, count, width, steps, *weight.T.stride(),
        *skipping, tiling.rows, tiling.columns, tiling.depth,
        num_warps=tiling.warps, num_stages=tiling.stages, **gpu.overlap(rows),
    )  # fmt: skip
    return shares


def add_up(gpu: Gpu, shares: torch.Tensor, x: torch.Tensor) -> None:
    """x = the sum of the shares."""
    block = 512
    _add_up[(triton.cdiv(x.numel(), block),)](shares, x, x.numel(), len(shares), block, **gpu.overlap(len(x)))


def accumulate(gpu: Gpu, scratch: SplitKScratch, inputs: torch.Tensor, weight: torch.Tensor, x: torch.Tensor) -> None:
    """inputs: (rows, inputs); weight: fp16 (width, inputs), in either memory order; x: (rows, width)."""
    if len(x) > FEW_ROWS:
        x.addmm_(inputs, weight.T)
    else:
        add_up(gpu, split_product(gpu, scratch, inputs, weight, x), x)
