"""`project` and `accumulate` for quantised weights, with scales, activation and residual in the same launch.

Eight-bit inputs are multiplied as they are. For fp16 inputs the weights are converted in registers, and the product is
taken transposed, because Hopper's tensor cores read only their left operand from there.
"""

from __future__ import annotations

import torch

from rwkv7.kernels.gpu import Gpu, start_next_kernel, wait_for_inputs
from rwkv7.kernels.language import INTERPRETED, kernel, tl, triton
from rwkv7.kernels.matmul.split_k import SplitKScratch, add_shares
from rwkv7.kernels.matmul.stacked_weights import LINEAR, Projection, ProjectionPart, activate
from rwkv7.kernels.quant.eight_bit import Quantized, store_codes, values_and_scales
from rwkv7.kernels.quant.operand import count_strands, operand
from rwkv7.kernels.quant.planes import Planes, split_nibbles
from rwkv7.kernels.quant.tiles import load_nibbles, load_strands, merge_strands
from rwkv7.kernels.quant.tilings import choose_tiling


@triton.jit
def _add_products(strands, tile, totals):
    added = ()
    for i in tl.static_range(len(strands)):
        total = tl.dot(strands[i], tile, totals[i])
        added += (_wait_for_dots(total) if i == len(strands) - 1 else total,)
    return added


@triton.jit
def _wait_for_dots(last):
    """Wait for all products. Triton would let them run on, and convert the next weights into registers they read."""
    return last if INTERPRETED else tl.inline_asm_elementwise("", "=r,0", [last], tl.float32, True, pack=1)


@triton.jit
def _sum_eight_bit(inputs, codes, SPAN: tl.constexpr, DEPTH: tl.constexpr):
    k = tl.arange(0, DEPTH)
    inputs, codes = inputs[:, None] + k[None, :], codes[None, :] + k[:, None]
    total = tl.zeros((inputs.shape[0], codes.shape[1]), tl.int32 if codes.dtype.element_ty == tl.int8 else tl.float32)
    for start in range(0, SPAN, DEPTH):
        total = tl.dot(tl.load(inputs + start), tl.load(codes + start), total, out_dtype=total.dtype)
    return total.to(tl.float32)


@triton.jit
def _sum_converted(
    inputs, weight, first, begin, OUTPUTS: tl.constexpr, COUNT: tl.constexpr, SPAN: tl.constexpr,
    COLUMNS: tl.constexpr, DEPTH: tl.constexpr, STRANDS: tl.constexpr, BY_NIBBLE: tl.constexpr,
):  # fmt: skip
    inputs = inputs[None, :] + tl.arange(0, DEPTH)[:, None]
    totals = ()
    for _ in tl.static_range(STRANDS):
        totals += (tl.zeros((COLUMNS // STRANDS, inputs.shape[1]), tl.float32),)
    for start in range(0, SPAN, DEPTH):
        if BY_NIBBLE:
            nibbles = load_nibbles(weight, first, begin + start, OUTPUTS, COUNT, COLUMNS, DEPTH)
            tiles = split_nibbles(tl.load(inputs + start).T)
            for j in tl.static_range(4):
                totals = _add_products((nibbles[j],), tiles[j].T, totals)
        else:
            strands = load_strands(weight, first, begin + start, OUTPUTS, COUNT, COLUMNS, DEPTH, STRANDS)
            totals = _add_products(strands, tl.load(inputs + start), totals)
    return merge_strands(totals)


@kernel(do_not_specialize=["rows"])
def _quantized_matmul(
    inputs, input_scales, source_stride, weight, out, out_scales, out_stride, scratch, rows,
    COUNT: tl.constexpr, OUTPUTS: tl.constexpr, PART: tl.constexpr, ACTIVATION: tl.constexpr,
    STRANDS: tl.constexpr, BY_NIBBLE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    SPLITS: tl.constexpr, OVERLAP: tl.constexpr,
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
        total = _sum_eight_bit(inputs, weight.data + output * COUNT + split * SPAN, SPAN, DEPTH)
        total *= tl.load(input_scales + token)[:, None]
    else:
        total = _sum_converted(
            inputs, weight, first, split * SPAN, OUTPUTS, COUNT, SPAN, COLUMNS, DEPTH, STRANDS, BY_NIBBLE
        )
    start_next_kernel(OVERLAP)

    if not weight.GROUP:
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
    gpu: Gpu,
    inputs: torch.Tensor | Quantized,
    projection: Projection[Quantized | Planes],
    out: torch.Tensor | Quantized,
) -> None:
    """`project` for parts that are alike, of which each takes the next source.

    An eight-bit `out` comes with scales that leave room for the result.
    """
    part = projection.parts[0]
    sources = inputs.at(slice(part.source, None)) if isinstance(inputs, Quantized) else inputs[part.source :]
    _launch(gpu, sources, projection.weight, part, out, None)


def accumulate_quantized(
    gpu: Gpu, scratch: SplitKScratch, inputs: torch.Tensor | Quantized, weight: Quantized | Planes, x: torch.Tensor
) -> None:
    """`accumulate` for a quantised weight. Only fp16 inputs can meet an input-major one."""
    _launch(gpu, inputs, weight, ProjectionPart(x.shape[1], 0, LINEAR), x, scratch)


def _launch(
    gpu: Gpu,
    inputs: torch.Tensor | Quantized,
    weight: Quantized | Planes,
    part: ProjectionPart,
    out: torch.Tensor | Quantized,
    scratch: SplitKScratch | None,
) -> None:
    """With `scratch`, the product is added to `out`."""
    values, scales = values_and_scales(inputs)
    out, out_scales = values_and_scales(out)
    rows, (outputs, count) = len(out), weight.shape
    tiling, splits = choose_tiling(gpu, rows, values.dtype, weight, part.size, accumulates=scratch is not None)
    # Where both operands pass through registers, Triton would send joined nibbles through shared memory.
    by_nibble = isinstance(weight, Planes) and not weight.input_major and not gpu.multiplies_from_shared_memory
    row_tiles = triton.cdiv(rows, tiling.rows)
    band = next(size for size in range(8, 0, -1) if row_tiles % size == 0)
    _quantized_matmul[(band, triton.cdiv(outputs, tiling.columns), row_tiles // band * splits)](
        values, scales, values.stride(0), operand(weight), out, out_scales, out.stride(0), scratch, rows,
        count, outputs, part.size, part.activation, count_strands(weight), by_nibble,
        tiling.rows, tiling.columns, tiling.depth, splits,
        num_warps=tiling.warps, num_stages=tiling.stages, **gpu.overlap(rows),
    )  # fmt: skip
