"""Eight-bit matrices, with a scale for each row: matrix ≈ codes · scales.

A weight's row is an output, and an activation's a token. Neither scale depends on the index that a product sums over,
so both are applied once, after the sum.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from rwkv7.kernels.gpu import Gpu, start_next_kernel, wait_for_inputs
from rwkv7.kernels.language import INTERPRETED, kernel, tl, triton

FP8 = torch.float8_e4m3fn
LARGEST = {torch.int8: 127.0, FP8: 448.0}
SMALLEST_SCALE = 1e-30  # for a row of zeros
_INT8, _FP8, _SMALLEST = tl.constexpr(LARGEST[torch.int8]), tl.constexpr(LARGEST[FP8]), tl.constexpr(SMALLEST_SCALE)
_INFINITY = tl.constexpr(math.inf)


class Quantized(NamedTuple):
    codes: torch.Tensor  # int8 or FP8
    scales: torch.Tensor  # fp32, of size 1 along the summed axis

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    @property
    def T(self) -> Quantized:
        return Quantized(self.codes.T, self.scales.T)

    def at(self, index: int | slice | torch.Tensor) -> Quantized:
        return Quantized(self.codes[index], self.scales[index])

    def float(self) -> torch.Tensor:
        return self.codes.float() * self.scales


def values_and_scales(matrix: torch.Tensor | Quantized) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Return the two arguments of a kernel that is compiled for both fp16 and eight-bit activations."""
    return (matrix.codes, matrix.scales) if isinstance(matrix, Quantized) else (matrix, None)


@triton.jit
def store_codes(out, values, scales, inside):
    values *= 1 / scales
    if out.dtype.element_ty == tl.int8:  # adding 1.5 · 2²³ rounds to a whole number, and leaves it in the lowest bits
        values = (values + 12582912.0).to(tl.int32, bitcast=True)
    elif INTERPRETED:  # whose own conversion drops carries and subnormals. The factor lines up the two exponents.
        bits = ((tl.abs(values) * 2.0**-120).to(tl.int32, bitcast=True) + 2**19) >> 20
        values = tl.where(values < 0, bits | 128, bits).to(tl.uint8).to(tl.float8e4nv, bitcast=True)
    tl.store(out, values.to(out.dtype.element_ty), inside)


@triton.jit
def store_row(out, scale_out, row, inside):
    """Quantise an fp32 row that is zero outside `inside`. If any of it is not finite, nor is its scale."""
    size = tl.max(tl.where(tl.abs(row) < _INFINITY, tl.abs(row), _INFINITY))  # a maximum would drop a NaN
    scale = tl.maximum(size / (_INT8 if out.dtype.element_ty == tl.int8 else _FP8), _SMALLEST)
    tl.store(scale_out, scale)
    store_codes(out, row, scale, inside)


@kernel()
def _quantize(inputs, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr):
    start_next_kernel(OVERLAP)
    row = tl.program_id(0)
    columns = tl.arange(0, BLOCK)
    at, inside = row * WIDTH + columns, columns < WIDTH
    wait_for_inputs(OVERLAP)
    store_row(out.codes + at, out.scales + row, tl.load(inputs + at, inside, 0.0).to(tl.float32), inside)


def quantize(gpu: Gpu, inputs: torch.Tensor, out: Quantized) -> None:
    """Round each row of `inputs`, (rows, width), to eight bits with a scale of its own."""
    rows, width = inputs.shape
    block = triton.next_power_of_2(width)
    _quantize[(rows,)](inputs, out, width, block, num_warps=min(max(block // 1024, 1), 16), **gpu.overlap(rows))


def quantize_reference(inputs: torch.Tensor, dtype: torch.dtype) -> Quantized:
    inputs = inputs.float()
    scales = inputs.abs().amax(-1, keepdim=True) / LARGEST[dtype]
    return round_reference(inputs, scales.clamp_(min=SMALLEST_SCALE), dtype)


def round_reference(inputs: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> Quantized:
    """Quantise with scales that are given."""
    scaled = inputs / scales
    codes = scaled if dtype == FP8 else scaled.round_()
    return Quantized(codes.to(dtype), scales)
