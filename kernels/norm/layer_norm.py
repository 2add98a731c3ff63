"""Layer norm of chosen rows: out[i] = LN(x[rows[i]])."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F

from rwkv7.kernels.functions import moments
from rwkv7.kernels.gpu import Gpu, start_next_kernel
from rwkv7.kernels.language import kernel, tl, triton

EPSILON = 1e-5
_EPSILON = tl.constexpr(EPSILON)


class Norm(NamedTuple):
    weight: torch.Tensor
    bias: torch.Tensor


@triton.jit
def layer_norm(x, weight, bias, WIDTH: tl.constexpr):
    """Normalise a row that is zero past its WIDTH, in fp32."""
    x = x.to(tl.float32)
    mean, variance = moments(x, WIDTH)
    return (x - mean) * tl.rsqrt(variance + _EPSILON) * weight.to(tl.float32) + bias.to(tl.float32)


def layer_norm_reference(x: torch.Tensor, norm: Norm) -> torch.Tensor:
    return F.layer_norm(x.float(), x.shape[-1:], norm.weight.float(), norm.bias.float(), EPSILON)


@kernel()
def _norm_rows(x, rows, norm, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr):
    start_next_kernel(OVERLAP)
    index = tl.program_id(0)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    row = tl.load(x + tl.load(rows + index) * WIDTH + columns, inside, other=0.0)
    weight, bias = tl.load(norm.weight + columns, inside), tl.load(norm.bias + columns, inside)
    tl.store(out + index * WIDTH + columns, layer_norm(row, weight, bias, WIDTH), inside)


def norm_rows(gpu: Gpu, x: torch.Tensor, rows: torch.Tensor, norm: Norm, out: torch.Tensor) -> None:
    count, width = out.shape
    _norm_rows[(count,)](x, rows, norm, out, width, triton.next_power_of_2(width), gpu.has_hopper_features)
