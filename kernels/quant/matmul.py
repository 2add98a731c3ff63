"""`project` and `accumulate` for eight-bit weights. Scales, activation and residual are applied to the finished sums.

Eight-bit inputs are multiplied as they are. For fp16 inputs the weights are converted in registers, and the product is
taken transposed, because Hopper's tensor cores read only their left operand from there.
"""

from __future__ import annotations

import torch

from rwkv7.kernels.gpu import Gpu, start_next_kernel, wait_for_inputs
from rwkv7.kernels.language import INTERPRETED, kernel, tl, triton
from rwkv7.kernels.matmul.projection import LINEAR, Projection, ProjectionPart, activate
from rwkv7.kernels.matmul.split_k import SHARE_ROWS, SplitKScratch, add_shares
from rwkv7.kernels.matmul.tiling import Tiling
from rwkv7.kernels.quant.convert import pairs_to_half, to_half
from rwkv7.kernels.quant.eight_bit import FP8, Quantized, store_codes, values_and_scales

_MOST_SPLITS = 8


@triton.jit
def _wait_for_dot(total):
    """Wait for a product. Triton would let it run on, and convert the next weights into the registers that it reads."""
    return total if INTERPRETED else tl.inline_asm_elementwise("", "=r,0", [total], tl.float32, True, pack=1)


@triton.jit
def _sum_eight_bit(inputs, codes, SPAN: tl.constexpr, DEPTH: tl.constexpr):
    k = tl.arange(0, DEPTH)
    inputs, codes = inputs[:, None] + k[None, :], codes[None, :] + k[:, None]
    total = tl.zeros((inputs.shape[0], codes.shape[1]), tl.int32 if codes.dtype.element_ty == tl.int8 else tl.float32)
    for start in range(0, SPAN, DEPTH):
        total = tl.dot(tl.load(inputs + start), tl.load(codes + start), total, out_dtype=total.dtype)
    return total.to(tl.float32)


@triton.jit
def _sum_converted(inputs, codes, SPAN: tl.constexpr, DEPTH: tl.constexpr):
    k = tl.arange(0, DEPTH)
    inputs, codes = inputs[None, :] + k[:, None], codes[:, None] + k[None, :]
    total = tl.zeros((codes.shape[0], inputs.shape[1]), tl.float32)
    for start in range(0, SPAN, DEPTH):
        total = _wait_for_dot(tl.dot(to_half(tl.load(codes + start)), tl.load(inputs + start), total))
    return total.T


@triton.jit
def _sum_pairs(inputs, pairs, STRIDE: tl.constexpr, SPAN: tl.constexpr, DEPTH: tl.constexpr):
    """Sum over weights whose outputs are contiguous. A GPU transposes only 16-bit elements, so two travel as one."""
    k = tl.arange(0, DEPTH)
    inputs, pairs = inputs[None, :] + k[:, None], pairs[:, None] + k[None, :] * STRIDE
    even = tl.zeros((pairs.shape[0], inputs.shape[1]), tl.float32)
    odd = tl.zeros((pairs.shape[0], inputs.shape[1]), tl.float32)
    for start in range(0, SPAN, DEPTH):
        first, second = pairs_to_half(tl.load(pairs + start * STRIDE))
        tile = tl.load(inputs + start)
        even, odd = tl.dot(first, tile, even), tl.dot(second, tile, odd)
        even, odd = _wait_for_dot(even), _wait_for_dot(odd)
    return tl.interleave(even.T, odd.T)


@kernel(do_not_specialize=["rows"])
def _quantized_matmul(
    inputs, input_scales, source_stride, weight, out, out_scales, out_stride, scratch, rows,
    COUNT: tl.constexpr, OUTPUTS: tl.constexpr, PART: tl.constexpr, ACTIVATION: tl.constexpr, PAIRS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, SPLITS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    # Programs that run together share weights and a band of rows, so both come from the L2 cache.
    row_tile, split = tl.program_id(2) // SPLITS * tl.num_programs(0) + tl.program_id(0), tl.program_id(2) % SPLITS
    row, first = row_tile * ROWS + tl.arange(0, ROWS), tl.program_id(1) * COLUMNS
    column = first + tl.arange(0, COLUMNS)
    SPAN: tl.constexpr = COUNT // SPLITS
    token = first // PART * (source_stride // COUNT) + row % rows  # as in `project`, with no masks in the loop
    output = column if OUTPUTS % COLUMNS == 0 else tl.minimum(column, OUTPUTS - 1)
    inputs += token * COUNT + split * SPAN
    wait_for_inputs(OVERLAP)

    if input_scales is not None:
        total = _sum_eight_bit(inputs, weight.codes + output * COUNT + split * SPAN, SPAN, DEPTH)
        total *= tl.load(input_scales + token)[:, None]
    elif PAIRS:
        pair = split * SPAN * (OUTPUTS // 2) + tl.program_id(1) * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)
        total = _sum_pairs(inputs, weight.codes.to(tl.pointer_type(tl.int16)) + pair, OUTPUTS // 2, SPAN, DEPTH)
    else:
        total = _sum_converted(inputs, weight.codes + output * COUNT + split * SPAN, SPAN, DEPTH)
    start_next_kernel(OVERLAP)

    total *= tl.load(weight.scales + output)[None, :]
    out += row[:, None] * out_stride + column[None, :]
    inside = (row < rows)[:, None] & (column < OUTPUTS)[None, :]
    if out_scales is not None:
        store_codes(out, activate(total, ACTIVATION), tl.load(out_scales + row % rows)[:, None], inside)
    elif scratch is None:
        tl.store(out, activate(total, ACTIVATION), inside)
    else:
        places = tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        add_shares(out, inside, total, places, scratch, row_tile * tl.num_programs(1) + tl.program_id(1), split, SPLITS)


def project_quantized(
    gpu: Gpu, inputs: torch.Tensor | Quantized, projection: Projection[Quantized], out: torch.Tensor | Quantized
) -> None:
    """`project` for parts that are alike, of which each takes the next source.

    An eight-bit `out` comes with scales that leave room for the result.
    """
    _launch(gpu, inputs, projection.weight.T, projection.parts[0], out, None)


def accumulate_quantized(
    gpu: Gpu, scratch: SplitKScratch, inputs: torch.Tensor | Quantized, weight: Quantized, x: torch.Tensor
) -> None:
    """`accumulate` for a weight with contiguous columns, or with contiguous rows if it is int8 and the inputs fp16."""
    _launch(gpu, inputs, weight, ProjectionPart(x.shape[1], 0, LINEAR), x, scratch)


def _tilings(rows: int, dtype: torch.dtype, pairs: bool) -> list[Tiling]:
    """Return the tilings to try for inputs of that type, the largest first."""
    if dtype != torch.float16:
        largest = Tiling(128, 256, 128, warps=8, stages=4) if dtype == FP8 else Tiling(128, 128, 128, 4, 3)
        return [largest, Tiling(128, 128, 128, 8, 3), Tiling(128, 64, 128, 4, 6), Tiling(64, 64, 128, 4, 6)]
    few = max(16, triton.next_power_of_2(rows))
    if pairs:
        return [Tiling(min(few, 64), 128, 128, 4, 4)]
    if rows <= 32:
        return [Tiling(few, 32, 256, 4, 4)]
    larger = [Tiling(256, 128, 64, 8, 4), Tiling(128, 64, 64, 4, 4)]
    return [tiling for tiling in larger if tiling.rows <= few] + [Tiling(64, 64, 128, 4, 4)]


def _launch(
    gpu: Gpu,
    inputs: torch.Tensor | Quantized,
    weight: Quantized,
    part: ProjectionPart,
    out: torch.Tensor | Quantized,
    scratch: SplitKScratch | None,
) -> None:
    """weight: (inputs, outputs). With `scratch`, the product is added to `out`."""
    values, scales = values_and_scales(inputs)
    out, out_scales = values_and_scales(out)
    rows, outputs = out.shape
    count = len(weight.codes)
    pairs = weight.codes.is_contiguous()
    can_split = scratch is not None and scales is None and (pairs or rows <= 64)
    for tiling in _tilings(rows, values.dtype, pairs):
        columns = min(tiling.columns, part.size & -part.size) if scratch or part.size < outputs else tiling.columns
        row_tiles, column_tiles = triton.cdiv(rows, tiling.rows), triton.cdiv(outputs, columns)
        depth, splits = min(tiling.depth, count & -count), 1
        steps = count // depth
        most = min(_MOST_SPLITS, SHARE_ROWS // (row_tiles * tiling.rows), steps & -steps)
        while can_split and 2 * splits <= most and 4 * row_tiles * column_tiles * splits < 3 * gpu.sm_count:
            splits *= 2
        if 4 * row_tiles * column_tiles * splits >= 3 * gpu.sm_count:
            break
    stage = depth * (tiling.rows * values.itemsize + columns)
    band = next(size for size in range(8, 0, -1) if row_tiles % size == 0)
    _quantized_matmul[(band, column_tiles, row_tiles // band * splits)](
        values, scales, values.stride(0), weight, out, out_scales, out.stride(0), scratch, rows,
        count, outputs, part.size, part.activation, pairs, tiling.rows, columns, depth, splits,
        num_warps=tiling.warps, num_stages=min(tiling.stages, gpu.shared_memory // stage), **gpu.overlap(rows),
    )  # fmt: skip
