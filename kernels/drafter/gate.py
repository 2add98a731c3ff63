"""The gate on attention's result: y ← y · σ(gates)."""

from __future__ import annotations

import torch

from rwkv7.kernels.functions import sigmoid
from rwkv7.kernels.gpu import Gpu, start_next_kernel, wait_for_inputs
from rwkv7.kernels.language import kernel, tl, triton

_BLOCK = 1024


@kernel()
def _gate(y, gates, WIDTH: tl.constexpr, STRIDE: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr):
    start_next_kernel(OVERLAP)
    row, column = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    y += row * WIDTH + column
    wait_for_inputs(OVERLAP)
    opening = sigmoid(tl.load(gates + row * STRIDE + column, inside).to(tl.float32))
    tl.store(y, tl.load(y, inside) * opening, inside)


def gate(gpu: Gpu, y: torch.Tensor, gates: torch.Tensor) -> None:
    """Both are (rows, width), and y is contiguous."""
    rows, width = y.shape
    _gate[(rows, triton.cdiv(width, _BLOCK))](y, gates, width, gates.stride(0), _BLOCK, **gpu.overlap(rows))


def gate_reference(y: torch.Tensor, gates: torch.Tensor) -> None:
    y.mul_(gates.sigmoid())
