"""Dense products: out = activation(inputs @ matrixᵀ), or out += inputs @ matrixᵀ.

Float16 weights are widened and multiplied in float32. For grouped weights the inputs are rounded to int8 first, with a
scale for each group, and the codes meet them in `dot`:

    Σ weight · x  =  Σ over groups of  scale · x_scale · Σ (code − zero) · x_code  +  minimum · x_scale · Σ x_code

A task multiplies one panel by a block of rows, a few rows at a time. Up to four rows always take a single pass over
it, which is what makes a few guesses cheap to verify.
"""

import numpy as np
from numpy.typing import NDArray

from rwkv7.kernels.cpu.arguments import Constant
from rwkv7.kernels.cpu.buffers import Floats, check_room
from rwkv7.kernels.cpu.compiler import inline
from rwkv7.kernels.cpu.dot import dot
from rwkv7.kernels.cpu.functions import sigmoid
from rwkv7.kernels.cpu.panels import PANEL, VECTORS, Panels
from rwkv7.kernels.cpu.pointers import as_float32, as_int32, load, load_column, prefetch, store
from rwkv7.kernels.cpu.program import Launch, Stage
from rwkv7.kernels.cpu.quantize_inputs import CODES, SCALE, START, SUM, round_inputs
from rwkv7.kernels.cpu.simd import fma, row_numbers, to_float, where, zeros
from rwkv7.kernels.cpu.target import CACHE_LINE, TARGET
from rwkv7.kernels.cpu.weight_format import RUN, load_level

STORE, ADD, TANH, SIGMOID, RELU_SQUARED = range(5)  # what becomes of a product

_BLOCK_ROWS = 96  # whose inputs stay in the L2 cache while the panels pass
_FLOAT_ROWS = 16 // VECTORS if TARGET.registers == 32 else 6  # as many as have registers for their totals
_CODE_ROWS = 4
_AHEAD = 4096  # bytes between what a task of one pass reads and what it prefetches


def multiply(
    inputs: Floats, matrix: Panels, out: Floats, rounded: NDArray[np.int32], action: int = STORE
) -> tuple[Stage, Stage]:
    """Return two stages: the rounding, which is empty for float16 weights, and the product."""
    if matrix.encoding.is_float16:
        return [], [multiply_floats(inputs, matrix, out, action)]
    return [round_inputs(inputs, matrix, rounded)], [_multiply_codes(rounded, matrix, out, action)]


def add_precisely(inputs: Floats, matrix: Panels, out: Floats, rounded: NDArray[np.int32]) -> list[Stage]:
    """Add a product whose inputs have outliers, beside which int8 would lose the rest of their groups.

    The rounding leaves its error in `inputs`, and a second pass multiplies that, which gives them about 15 bits.
    """
    if matrix.encoding.is_float16:
        return [[multiply_floats(inputs, matrix, out, ADD)]]
    return [
        [round_inputs(inputs, matrix, rounded, leaves_error=True)],
        [_multiply_codes(rounded, matrix, out, ADD)],
    ] * 2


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


def _float_product(task, args):
    row = task.first_row
    while row + _FLOAT_ROWS <= task.end_row:
        _float_rows(task, args, row, _FLOAT_ROWS)
        row += _FLOAT_ROWS
    if _FLOAT_ROWS > 4 and row + 4 <= task.end_row:
        _float_rows(task, args, row, 4)
        row += 4
    left = task.end_row - row
    if left == 3:
        _float_rows(task, args, row, 3)
    elif left == 2:
        _float_rows(task, args, row, 2)
    elif left == 1:
        _float_rows(task, args, row, 1)
    _finish(task, args.out, args.action)


@inline
def _float_rows(task, args, row, rows):
    weights, inputs = args.weights[task.part], args.inputs[row]
    upcoming, step = _plan_prefetch(task, args.weights, row, rows, PANEL, _AHEAD // 2)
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
    left = task.end_row - row
    if left == 3:
        _code_rows(task, args, row, 3)
    elif left == 2:
        _code_rows(task, args, row, 2)
    elif left == 1:
        _code_rows(task, args, row, 1)
    _finish(task, args.out, args.action)


@inline
def _code_rows(task, args, row, rows):
    encoding, weights, inputs, stride = args.encoding, args.weights[task.part], args.inputs[row], args.inputs.stride
    base_size, factor_size = encoding.base_bytes * PANEL, encoding.factor_bytes * PANEL
    bits, groups = encoding.bits, RUN // encoding.group
    run_size = groups * encoding.kinds * factor_size + bits * 4 * PANEL
    upcoming, step = _plan_prefetch(task, args.weights, row, rows, run_size, _AHEAD)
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
                sums = load_column(inputs + START, rows, stride)
                sums = dot(sums, _unpack(words, group, bits), inputs + CODES, stride, bits)
                if groups == 1:  # it covers both halves of the run
                    sums = dot(sums, _unpack(words, group + 1, bits), inputs + CODES + 4, stride, bits)
                factors = weights + group * encoding.kinds * factor_size
                scale = scale_base * load_level(factors, encoding.factor_bytes, VECTORS)
                totals = fma(to_float(sums) * load_column(as_float32(inputs + SCALE), rows, stride), scale, totals)
                if encoding.has_minimums:
                    minimum = minimum_base * load_level(factors + factor_size, encoding.factor_bytes, VECTORS)
                    totals = fma(load_column(as_float32(inputs + SUM), rows, stride), minimum, totals)
                inputs += CODES + encoding.group // 4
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
def _plan_prefetch(task, panels, row, rows, step, ahead):
    """Return where a pass of `rows` starts to prefetch, and how far it gets while it reads `step` elements.

    The task's passes fetch the next panel between them, so that reading memory overlaps with all their arithmetic.
    A single pass stays just `ahead` of itself, since a whole panel would not fit the nearest cache.
    """
    all_rows = task.end_row - task.first_row
    if rows == all_rows:
        return panels[task.part] + ahead, step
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
