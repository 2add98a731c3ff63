"""Several copies of rows in one launch, each through up to two layer norms: out[i] = then(norm(source[rows[i]]))."""

from __future__ import annotations

from typing import NamedTuple

import torch

from rwkv7.kernels.gpu import Gpu, start_next_kernel, wait_for_inputs
from rwkv7.kernels.language import kernel, tl, triton
from rwkv7.kernels.norm.layer_norm import Norm, layer_norm, layer_norm_reference


class RowCopy(NamedTuple):
    out: torch.Tensor  # (rows, width), with any stride between rows
    source: torch.Tensor  # the same
    norm: Norm | None = None
    then: Norm | None = None
    rows: torch.Tensor | None = None  # without them, all in their order

    @property
    def norms(self) -> tuple[Norm, ...]:
        return tuple(filter(None, (self.norm, self.then)))


@triton.jit
def _copy_row(copy, out_stride, source_stride, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr):
    out, source, norms, rows = copy
    index, column = tl.program_id(0), tl.arange(0, BLOCK)
    inside = column < WIDTH
    weights, biases = (), ()
    for i in tl.static_range(len(norms)):
        weights += (tl.load(norms[i].weight + column, inside),)
        biases += (tl.load(norms[i].bias + column, inside),)
    wait_for_inputs(OVERLAP)

    row = tl.load(rows[0] + index) if len(rows) else index
    values = tl.load(source + row * source_stride + column, inside, 0.0)
    for i in tl.static_range(len(norms)):
        values = tl.where(inside, layer_norm(values, weights[i], biases[i], WIDTH), 0.0)
    tl.store(out + index * out_stride + column, values, inside)


@kernel()
def _copy_rows(copies, STRIDES: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr):
    start_next_kernel(OVERLAP)
    for i in tl.static_range(len(copies)):
        if tl.program_id(1) == i:
            _copy_row(copies[i], STRIDES[i][0], STRIDES[i][1], WIDTH, BLOCK, OVERLAP)


def copy_rows(gpu: Gpu, *copies: RowCopy) -> None:
    """The outputs have one shape. The copies run at the same time, so none may write what another reads."""
    rows, width = copies[0].out.shape
    # Triton 3.6 takes an empty tuple within a tuple, but no None.
    operands = tuple((copy.out, copy.source, copy.norms, () if copy.rows is None else (copy.rows,)) for copy in copies)
    strides = tuple((copy.out.stride(0), copy.source.stride(0)) for copy in copies)
    block = triton.next_power_of_2(width)
    warps = min(max(block // 512, 1), 8)
    _copy_rows[(rows, len(copies))](operands, strides, width, block, num_warps=warps, **gpu.overlap(rows))


def copy_rows_reference(*copies: RowCopy) -> None:
    for copy in copies:
        values = copy.source if copy.rows is None else copy.source[copy.rows]
        for norm in copy.norms:
            values = layer_norm_reference(values, norm)
        copy.out.copy_(values)
