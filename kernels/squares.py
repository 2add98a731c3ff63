"""A scale for relu² in FP8 that is known before the product, so that each tile can be rounded where it is made.

A row's largest value is known only once all its tiles are done. But for a row k of the key, and any positive c,

    relu(k·x)² ≤ ‖k / c‖² · ‖c · x‖²

The rows are stored so that the first factor is the same for all, and the norm kernel works out the second. c follows
the mean magnitude of each of the key's columns, so a large input that most rows hardly read does not loosen the bound.
FP8 can afford the slack that remains: for a typical row, its finest steps are about the error from rounding k and x.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from rwkv7.kernels.language import tl, triton
from rwkv7.kernels.multiply import block_rows
from rwkv7.kernels.quantized import FP8, LARGEST, SMALLEST_SCALE

_LENGTH = 1 / 16  # ‖k / c‖ as stored: short, because small batches keep relu² in fp16, where it must not overflow
_PER_SQUARE = _LENGTH**2 * (1 + 1 / 16) ** 4 / LARGEST[FP8]  # rounding can lengthen k and x by a sixteenth each
_FACTOR, _SMALLEST = tl.constexpr(_PER_SQUARE), tl.constexpr(SMALLEST_SCALE)


class Squares(NamedTuple):
    columns: torch.Tensor  # c, fp32 (width,)
    scales: torch.Tensor  # fp32 (rows, 1)


def measure_key(key: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """key: (hidden, width). Returns c, and what each row is to be divided by."""
    # The root makes a typical ‖k / c‖ about 1 at any width, or relu² would sink out of fp16's range in a wide model.
    columns = (key.abs().mean(0, dtype=torch.float32) * key.shape[1] ** 0.5).clamp_(min=SMALLEST_SCALE)
    lengths = torch.cat([(rows / columns).norm(dim=1) for rows in key.split(block_rows(key))])
    return columns, (lengths / _LENGTH).clamp_(min=SMALLEST_SCALE)


@triton.jit
def store_scale(squares, row, x, channel, inside):
    """x: the key's fp32 input, zero outside `inside`."""
    x *= tl.load(squares.columns + channel, inside, 0.0)
    tl.store(squares.scales + row, tl.sum(x * x) * _FACTOR + _SMALLEST)


def store_scales_plain(x: torch.Tensor, squares: Squares) -> None:
    """x: (rows, width)."""
    squares.scales.copy_((x * squares.columns).square().sum(1, keepdim=True) * _PER_SQUARE + SMALLEST_SCALE)
