"""Random matrices in each format that the CPU kernels take, made with NumPy alone."""

import numpy as np

from rwkv7.weights.grouped_format import Grouped, GroupValues, pack_codes

# name: bits, inputs to a group, inputs to a block that has multipliers, whether there are minimums
GROUPED = {
    "Q4_0": (4, 32, None, False),
    "Q4_1": (4, 32, None, True),
    "Q5_0": (5, 32, None, False),
    "Q5_1": (5, 32, None, True),
    "Q8_0": (8, 32, None, False),
    "Q4_K": (4, 32, 256, True),
    "Q5_K": (5, 32, 256, True),
    "Q6_K": (6, 16, 256, False),
    "eight bits with minimums for 16": (8, 16, None, True),
}


def random_matrix(name, outputs, inputs, rng):
    """Return the matrix as the kernels take it, and its weights in float64."""
    if name == "float16":
        matrix = (rng.standard_normal((outputs, inputs)) * 10.0 ** rng.uniform(-6, 0, inputs)).astype(np.float16)
        return matrix, matrix.astype(np.float64)
    if name == "int8":
        scales = GroupValues(rng.uniform(0.5, 1.5, (outputs, 1)).astype(np.float32) / 128)
        matrix = Grouped(pack_codes(rng.integers(0, 256, (outputs, inputs), np.uint8), 8), scales)
        return matrix, matrix.dequantize().astype(np.float64)
    bits, group, block, has_minimums = GROUPED[name]

    def group_values(size):
        if not block:
            return GroupValues((rng.uniform(-1, 1, (outputs, inputs // group)) * size).astype(np.float16))
        bases = (rng.uniform(-1, 1, (outputs, inputs // block)) * size / 128).astype(np.float16)
        return GroupValues(bases, rng.integers(-128, 128, (outputs, inputs // group), np.int8))

    packed = pack_codes(rng.integers(0, 2**bits, (outputs, inputs), np.uint8), bits)
    matrix = Grouped(packed, group_values(2.0**-bits), group_values(0.5) if has_minimums else None)
    return matrix, matrix.dequantize().astype(np.float64)
