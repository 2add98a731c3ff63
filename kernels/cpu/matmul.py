"""Dense products: out = activation(inputs @ matrixᵀ), or out += inputs @ matrixᵀ.

Float16 weights are widened and multiplied in float32. For grouped weights the inputs are rounded to int8 first, with a
scale for each group, and the codes meet them in `dot`:

    Σ weight · x  =  Σ over groups of  scale · x_scale · Σ (code − zero) · x_code  +  minimum · x_scale · Σ x_code

A task multiplies one panel by a block of rows, a few rows at a time.
"""

import numpy as np
from numpy.typing import NDArray

from rwkv7.kernels.cpu.arguments import Constant
from rwkv7.kernels.cpu.buffers import Floats, aligned_zeros, check_room
from rwkv7.kernels.cpu.compiler import inline
from rwkv7.kernels.cpu.dot import LARGEST_INPUT, dot, takes_signed_codes
from rwkv7.kernels.cpu.encoding import RUN, load_level
from rwkv7.kernels.cpu.functions import ROUNDER, ROUNDER_BITS, sigmoid
from rwkv7.kernels.cpu.panels import PANEL, VECTORS, Panels
from rwkv7.kernels.cpu.pointers import as_float32, as_int8, as_int32, load, load_column, prefetch, store
from rwkv7.kernels.cpu.program import Launch, Stage
from rwkv7.kernels.cpu.target import CACHE_LINE, LANES, TARGET
from rwkv7.kernels.cpu.tiles import (
    fma,
    from_bits,
    maximum,
    row_max,
    row_numbers,
    row_sum,
    scalar,
    to_bits,
    to_float,
    where,
    zeros,
)

STORE, ADD, TANH, SIGMOID, RELU_SQUARED = range(5)  # what becomes of a product

_BLOCK_ROWS = 96  # whose inputs stay in the L2 cache while the panels pass
_FLOAT_ROWS = 16 // VECTORS if TARGET.registers == 32 else 6  # as many as have registers for their totals
_CODE_ROWS = 4

# A rounded group is these 32-bit words, then its codes. START is what its integer sums begin at.
_SCALE, _SUM, _START, _CODES = range(4)
_SMALLEST_SCALE = 1e-30  # for a group of zeros


def rounding_buffer(rows: int, inputs: int) -> NDArray[np.int32]:
    """Return room for rounded inputs, in groups of any size."""
    return aligned_zeros((rows, -(-inputs // 16) * (_CODES + 4)), np.int32)


def multiply(
    inputs: Floats, matrix: Panels, out: Floats, rounded: NDArray[np.int32], action: int = STORE
) -> tuple[Stage, Stage]:
    """Return two stages: the rounding, which is empty for float16 weights, and the product."""
    if matrix.encoding.is_float16:
        return [], [multiply_floats(inputs, matrix, out, action)]
    return [_rounding(inputs, matrix, rounded, leaves_error=False)], [_multiply_codes(rounded, matrix, out, action)]


def add_precisely(inputs: Floats, matrix: Panels, out: Floats, rounded: NDArray[np.int32]) -> list[Stage]:
    """Add a product whose inputs have outliers, beside which int8 would lose the rest of their groups.

    The rounding leaves its error in `inputs`, and a second pass multiplies that, which gives them about 15 bits.
    """
    if matrix.encoding.is_float16:
        return [[multiply_floats(inputs, matrix, out, ADD)]]
    return [[_rounding(inputs, matrix, rounded, leaves_error=True)], [_multiply_codes(rounded, matrix, out, ADD)]] * 2


def multiply_floats(inputs: Floats, matrix: Panels, out: Floats, action: int = STORE) -> Launch:
    """Multiply by float16 weights."""
    panels, size = len(matrix.data), matrix.shape[1]
    check_room(inputs, size)
    check_room(out, panels * PANEL)
    return Launch(
        _float_product, panels, _BLOCK_ROWS, inputs=inputs, weights=matrix.data, size=size, out=out, action=action
    )


def _multiply_codes(rounded: NDArray[np.int32], matrix: Panels, out: Floats, action: int) -> Launch:
    panels = len(matrix.data)
    check_room(out, panels * PANEL)
    return Launch(
        _code_product, panels, _BLOCK_ROWS,
        inputs=rounded, weights=matrix.data, out=out, action=action,
        blocks=matrix.blocks, runs=matrix.shape[1] // RUN // matrix.blocks, encoding=Constant(matrix.encoding),
    )  # fmt: skip


def _rounding(inputs: Floats, matrix: Panels, rounded: NDArray[np.int32], *, leaves_error: bool) -> Launch:
    encoding, size = matrix.encoding, matrix.shape[1]
    check_room(inputs, size)
    check_room(rounded, size // encoding.group * (_CODES + encoding.group // 4))
    code_offset = 128 * takes_signed_codes(encoding.bits) - encoding.zero  # from a stored code to the one meant
    return Launch(
        _round, 1, 4,
        inputs=inputs, rounded=rounded, code_offset=code_offset, leaves_error=leaves_error,
        groups=size // encoding.group, vectors=Constant(encoding.group // LANES),
    )  # fmt: skip


def _round(task, args):
    size = args.vectors * LANES
    for row in range(task.first_row, task.end_row):
        for group in range(args.groups):
            source = args.inputs[row] + group * size
            record = args.rounded[row] + group * (_CODES + size // 4)
            x = load(source, args.vectors)
            largest = from_bits(row_max(to_bits(x) & 0x7FFFFFFF))  # compared as integers, NaN is the largest of all
            scale = maximum(largest * (1 / LARGEST_INPUT), _SMALLEST_SCALE)
            codes = to_bits(fma(x, 1.0 / scale, ROUNDER)) - ROUNDER_BITS
            total = row_sum(codes)
            as_float32(record)[_SCALE] = scalar(scale)
            as_float32(record)[_SUM] = scalar(to_float(total) * scale)
            record[_START] = scalar(total) * args.code_offset
            store(as_int8(record + _CODES), codes)
            if args.leaves_error:
                store(source, x - to_float(codes) * scale)


def _float_product(task, args):
    row = task.first_row
    while row + _FLOAT_ROWS <= task.end_row:
        _float_rows(task, args, row, _FLOAT_ROWS)
        row += _FLOAT_ROWS
    while row + 2 <= task.end_row:
        _float_rows(task, args, row, 2)
        row += 2
    if row < task.end_row:
        _float_rows(task, args, row, 1)
    _finish(task, args.out, args.action)


@inline
def _float_rows(task, args, row, rows):
    weights, inputs = args.weights[task.part], args.inputs[row]
    upcoming, step = _share_of_next_panel(task, args.weights, row, rows, PANEL)
    _prefetch_outputs(task, args.out, row, rows)
    totals = zeros(rows, VECTORS)
    for index in range(args.size):
        prefetch(upcoming + index * step)
        totals = fma(load_column(inputs + index, rows, args.inputs.stride), load(weights, VECTORS), totals)
        weights += PANEL
    store(task.scratch + (row - task.first_row) * PANEL, totals)


def _code_product(task, args):
    row = task.first_row
    while row + _CODE_ROWS <= task.end_row:
        _code_rows(task, args, row, _CODE_ROWS)
        row += _CODE_ROWS
    while row + 2 <= task.end_row:
        _code_rows(task, args, row, 2)
        row += 2
    if row < task.end_row:
        _code_rows(task, args, row, 1)
    _finish(task, args.out, args.action)


@inline
def _code_rows(task, args, row, rows):
    encoding, weights, inputs, stride = args.encoding, args.weights[task.part], args.inputs[row], args.inputs.stride
    base_size, factor_size = encoding.base_bytes * PANEL, encoding.factor_bytes * PANEL
    groups = RUN // encoding.group
    run_size = groups * encoding.kinds * factor_size + encoding.bits * 4 * PANEL
    upcoming, step = _share_of_next_panel(task, args.weights, row, rows, run_size)
    _prefetch_outputs(task, args.out, row, rows)
    totals = zeros(rows, VECTORS)
    for _ in range(args.blocks):
        scale_base = load_level(weights, encoding.base_bytes, VECTORS)
        minimum_base = load_level(weights + (encoding.kinds - 1) * base_size, encoding.base_bytes, VECTORS)
        weights += encoding.kinds * base_size
        for _ in range(args.runs):
            if rows > 1:  # one row is bound by memory, where the processor's own prefetching does better
                for line in range(0, step, CACHE_LINE):
                    prefetch(upcoming + line)
                upcoming += step
            words = as_int32(weights + groups * encoding.kinds * factor_size)
            for group in range(groups):
                sums = load_column(inputs + _START, rows, stride)
                sums = dot(sums, _unpack(words, group, encoding.bits), inputs + _CODES, stride, encoding.bits)
                if groups == 1:
                    sums = dot(
                        sums, _unpack(words, group + 1, encoding.bits), inputs + _CODES + 4, stride, encoding.bits
                    )
                factors = weights + group * encoding.kinds * factor_size
                scale = scale_base * load_level(factors, encoding.factor_bytes, VECTORS)
                totals = fma(to_float(sums) * load_column(as_float32(inputs + _SCALE), rows, stride), scale, totals)
                if encoding.has_minimums:
                    minimum = minimum_base * load_level(factors + factor_size, encoding.factor_bytes, VECTORS)
                    totals = fma(load_column(as_float32(inputs + _SUM), rows, stride), minimum, totals)
                inputs += _CODES + encoding.group // 4
            weights += run_size
    store(task.scratch + (row - task.first_row) * PANEL, totals)


@inline
def _unpack(words, half, bits):
    """Return the codes of a run's first or second 16 inputs, a byte each: a row for every four inputs."""
    if bits == 8:
        return load(words + half * 4 * PANEL, 4, VECTORS)
    codes = (load(words, 4, VECTORS) >> 4 * half) & 0x0F0F0F0F
    if bits == 5:
        codes |= ((load(words + 4 * PANEL, VECTORS) >> row_numbers(4) + 4 * half) & 0x01010101) << 4
    if bits == 6:
        codes |= ((load(words + (4 + half) * PANEL, VECTORS) >> row_numbers(4) * 2) & 0x03030303) << 4
    return codes


@inline
def _share_of_next_panel(task, panels, row, rows, step):
    """Return where a pass of `rows` starts to prefetch, and how far it gets while it reads `step` elements.

    The task's passes fetch the next panel between them, so that reading memory overlaps with all their arithmetic.
    """
    all_rows = task.end_row - task.first_row
    return panels[task.part + 1] + panels.stride * (row - task.first_row) // all_rows, -(-step * rows // all_rows)


@inline
def _prefetch_outputs(task, out, first, rows):
    for row in range(first, first + rows):
        for column in range(0, PANEL, CACHE_LINE // 4):
            prefetch(out[row] + task.part * PANEL + column)


@inline
def _finish(task, out, action):
    """Move the task's totals from its scratch memory to `out`."""
    for row in range(task.first_row, task.end_row):
        target = out[row] + task.part * PANEL
        x = load(task.scratch + (row - task.first_row) * PANEL, VECTORS)
        if action == ADD:
            x += load(target, VECTORS)
        elif action == RELU_SQUARED:
            x = where(x < 0.0, 0.0, x * x)  # unlike a maximum with zero, this passes NaN on
        elif action == SIGMOID:
            x = sigmoid(x)
        elif action == TANH:
            x = sigmoid(x * 2.0) * 2.0 - 1.0
        store(target, x)
