"""Rounding a product's inputs to int8, with a scale for each of the matrix's groups."""

import numpy as np
from numpy.typing import NDArray

from rwkv7.kernels.cpu.arguments import Constant
from rwkv7.kernels.cpu.buffers import Floats, aligned_zeros, check_room
from rwkv7.kernels.cpu.dot import LARGEST_INPUT, takes_signed_codes
from rwkv7.kernels.cpu.functions import ROUNDER, ROUNDER_BITS
from rwkv7.kernels.cpu.panels import Panels
from rwkv7.kernels.cpu.pointers import as_float32, as_int8, load, store
from rwkv7.kernels.cpu.program import Launch
from rwkv7.kernels.cpu.simd import fma, from_bits, maximum, row_max, row_sum, scalar, to_bits, to_float
from rwkv7.kernels.cpu.target import LANES

# A rounded group is these 32-bit words, and then its codes. SUM is that of its rounded values. The integer sums of its
# products begin at START, which takes the weights' zero point off them.
SCALE, SUM, START, CODES = range(4)

_SMALLEST_GROUP = 16
_SMALLEST_SCALE = 1e-30  # for a group of zeros
_BLOCK_ROWS = 4


def rounding_buffer(rows: int, inputs: int) -> NDArray[np.int32]:
    """Return room for rounded inputs, in groups of any size."""
    groups = -(-inputs // _SMALLEST_GROUP)
    return aligned_zeros((rows, groups * (CODES + _SMALLEST_GROUP // 4)), np.int32)


def round_inputs(inputs: Floats, matrix: Panels, rounded: NDArray[np.int32], *, leaves_error: bool = False) -> Launch:
    """With `leaves_error`, what the rounding lost takes the place of `inputs`."""
    encoding, size = matrix.encoding, matrix.shape[1]
    check_room(inputs, size)
    check_room(rounded, size // encoding.group * (CODES + encoding.group // 4))
    code_offset = 128 * takes_signed_codes(encoding.bits) - encoding.zero  # from a stored code to the one meant
    return Launch(
        _round, 1, _BLOCK_ROWS,
        inputs=inputs, rounded=rounded, code_offset=code_offset, leaves_error=leaves_error,
        groups=size // encoding.group, vectors=Constant(encoding.group // LANES),
    )  # fmt: skip


def _round(task, args):
    size = args.vectors * LANES
    for row in range(task.first_row, task.end_row):
        for group in range(args.groups):
            source = args.inputs[row] + group * size
            record = args.rounded[row] + group * (CODES + size // 4)
            x = load(source, args.vectors)
            largest = from_bits(row_max(to_bits(x) & 0x7FFFFFFF))  # compared as integers, NaN is the largest of all
            scale = maximum(largest * (1 / LARGEST_INPUT), _SMALLEST_SCALE)
            codes = to_bits(fma(x, 1.0 / scale, ROUNDER)) - ROUNDER_BITS
            total = row_sum(codes)
            as_float32(record)[SCALE] = scalar(scale)
            as_float32(record)[SUM] = scalar(to_float(total) * scale)
            record[START] = scalar(total) * args.code_offset
            store(as_int8(record + CODES), codes)
            if args.leaves_error:
                store(source, x - to_float(codes) * scale)
