"""A scale for relu² in FP8 that is known before the product, so that each tile can be rounded where it is made.

A row's largest value is known only once all its tiles are done. But the key's rows are stored with length 1, so
relu(key·x)² ≤ ‖x‖², whatever the outliers. FP8 can afford so loose a bound: it keeps its precision down to a cosine of
0.007 between the two, and below that its steps are finer than what rounding `key` and `x` has already cost.
"""

from __future__ import annotations

import torch

from rwkv7.kernels.language import tl, triton
from rwkv7.kernels.quantized import FP8, LARGEST, SMALLEST_SCALE

_PER_SQUARE = (1 + 1 / 16) ** 4 / LARGEST[FP8]  # rounding can lengthen each of the two by a sixteenth
_FACTOR, _SMALLEST = tl.constexpr(_PER_SQUARE), tl.constexpr(SMALLEST_SCALE)


@triton.jit
def scale_of_squares(x):
    return tl.sum(x * x) * _FACTOR + _SMALLEST


def scale_of_squares_plain(x: torch.Tensor) -> torch.Tensor:
    """x: (rows, width). Returns (rows, 1)."""
    return x.float().square().sum(1, keepdim=True) * _PER_SQUARE + SMALLEST_SCALE
