"""Converting eight-bit weights back to fp16, in a buffer that all products share.

From a thousand rows on, this costs less than converting in the product's loop, which then runs at 70% of cuBLAS.
"""

from __future__ import annotations

import torch

from rwkv7.kernels.language import kernel, tl, triton
from rwkv7.kernels.quant.convert import to_half
from rwkv7.kernels.quant.eight_bit import Quantized

FEWEST_ROWS = 1024
_BLOCK = 4096


@kernel()
def _dequantize(weight, out, SIZE: tl.constexpr, LENGTH: tl.constexpr, ALONG: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    scales = tl.load(weight.scales + (at % LENGTH if ALONG else at // LENGTH), at < SIZE)
    tl.store(out + at, to_half(tl.load(weight.codes + at, at < SIZE)).to(tl.float32) * scales, at < SIZE)


def dequantize(weight: Quantized, buffer: torch.Tensor) -> torch.Tensor:
    """Return the fp16 weight at the start of `buffer`, in the same memory order. The reference is `Quantized.float`."""
    if not weight.codes.is_contiguous():
        return dequantize(weight.T, buffer).T
    size, length = weight.codes.numel(), weight.codes.shape[1]
    _dequantize[(triton.cdiv(size, _BLOCK),)](weight, buffer, size, length, weight.scales.shape[1] > 1, _BLOCK)
    return buffer[:size].view_as(weight.codes)
