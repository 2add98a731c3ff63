"""A scale for relu² in FP8 that is known before the product, so that each tile can be rounded where it is made.

A row's largest value is known only once all its tiles are done. But for a row k of the key, and any positive c,

    relu(k·x)² ≤ ‖k / c‖² · ‖c · x‖²

The rows are stored so that the first factor is the same for all, and the norm kernel works out the second. c follows
the length of each of the key's columns, so a large input that most rows hardly read does not loosen the bound.
FP8 can afford the slack that remains: for a typical row, its finest steps are about the error from rounding k and x.
"""

from __future__ import annotations

import torch

from rwkv7.kernels.language import tl, triton
from rwkv7.kernels.matmul.reference import block_rows
from rwkv7.kernels.quant.eight_bit import FP8, LARGEST, SMALLEST_SCALE

_LENGTH = 1 / 16  # ‖k / c‖ as stored: short, because small batches keep relu² in fp16, where it must not overflow
# Rounding can lengthen k and x by a sixteenth each. Subnormals can grow more, and then the conversion saturates.
_PER_SQUARE = _LENGTH**2 * (1 + 1 / 16) ** 4 / LARGEST[FP8]
_FACTOR, _SMALLEST = tl.constexpr(_PER_SQUARE), tl.constexpr(SMALLEST_SCALE)


def measure_key(key: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return c, fp32 (width,), and what each row of the key, (hidden, width), is to be divided by."""
    blocks = key.split(block_rows(key))
    columns = _measure_columns(blocks)
    lengths = torch.cat([(rows / columns).norm(dim=1) for rows in blocks])
    return columns, (lengths / _LENGTH).clamp_(min=SMALLEST_SCALE)


def _measure_columns(blocks: tuple[torch.Tensor, ...]) -> torch.Tensor:
    """Return c from sums of squares: a mean magnitude would make k / c huge in the only row that reads a column."""
    lengths = [rows.float().norm(dim=1, keepdim=True) for rows in blocks]
    count = torch.cat(lengths).count_nonzero().clamp(min=1)  # padding is not to change the result
    mean = torch.cat(lengths).sum().div(count).clamp(min=SMALLEST_SCALE)
    # A long row counts as one of the mean length, or its columns alone would set the bound.
    shortened = (rows * (mean / length).clamp(max=1) for rows, length in zip(blocks, lengths, strict=True))
    squares = torch.stack([rows.square().sum(0) for rows in shortened]).sum(0)
    # The width makes a typical ‖k / c‖ about 1, or relu² would sink out of fp16's range in a wide model.
    return (squares * len(squares) / count).sqrt_().clamp_(min=SMALLEST_SCALE)


@triton.jit
def store_hidden_scale(out, x, key_columns, inside):
    """Store the scale of one row's relu². x: the key's fp32 input, zero outside `inside`."""
    x *= tl.load(key_columns, inside, 0.0)
    tl.store(out, tl.sum(x * x) * _FACTOR + _SMALLEST)


def hidden_scales_reference(x: torch.Tensor, key_columns: torch.Tensor) -> torch.Tensor:
    """Return (rows, 1) for x: (rows, width)."""
    return (x * key_columns).square().sum(1, keepdim=True) * _PER_SQUARE + SMALLEST_SCALE
