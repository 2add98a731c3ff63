"""Products for a row or two, which are bound by reading the weights and by the gaps between launches.

Each program holds a few whole rows of the matrix in registers, loaded while the kernel before it still runs.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from rwkv7.kernels.card import Card, start_next_kernel, wait_for_inputs
from rwkv7.kernels.language import tl, triton
from rwkv7.kernels.norm import layer_norm
from rwkv7.kernels.norm_shift import Shift
from rwkv7.kernels.projection import Projection, activate, find_tile

_OUTPUTS = 8  # a program: enough to spread the cost of its layer norm


class PendingShift(NamedTuple):
    """A token-shift state that every program of `shift_matvec` reads, so that a later kernel has to write it."""

    state: torch.Tensor  # (slots, width)
    normed: torch.Tensor  # (rows, width): what is to be written
    slots: torch.Tensor


@triton.jit
def finish_shift(pending, row, slot, column, WIDTH: tl.constexpr):
    normed = tl.load(pending.normed + row * WIDTH + column)
    tl.store(pending.state + slot.to(tl.int64) * WIDTH + column, normed, column < tl.where(slot >= 0, WIDTH, 0))


@triton.jit
def _shift_matvec(
    x, shift, pending, weight, out,
    PARTS: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr, BLOCK: tl.constexpr, OUTPUTS: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    start_next_kernel(OVERLAP)
    row = tl.program_id(0)
    first, _, source, activation = find_tile(tl.program_id(1), PARTS, OUTPUTS)
    output = first + tl.arange(0, OUTPUTS)
    k = tl.arange(0, BLOCK)[None, :]
    inside = k < WIDTH
    slot = tl.load(pending.slots + row)
    matrix = tl.load(weight + output[:, None] * WIDTH + k, inside, 0.0, eviction_policy="evict_first")
    scale, bias = tl.load(shift.norm.weight + k, inside, 0.0), tl.load(shift.norm.bias + k, inside, 0.0)
    mix = tl.load(shift.mixes + source * WIDTH + k, inside, 0.0)
    previous = tl.load(pending.state + slot.to(tl.int64) * WIDTH + k, k < tl.where(slot >= 0, WIDTH, 0), 0.0)
    wait_for_inputs(OVERLAP)

    u = layer_norm(tl.load(x + row * WIDTH + k, inside, 0.0), scale, bias, inside, WIDTH)
    if tl.program_id(1) == 0:
        tl.store(pending.normed + row * WIDTH + k, u, inside)
    mixed = u + (previous.to(tl.float32) - u) * mix.to(tl.float32)
    tl.store(out + row * STRIDE + output, activate(tl.sum(matrix.to(tl.float32) * mixed, 1), activation))


@triton.jit
def _add_matvec(
    inputs, weight, x, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OUTPUTS: tl.constexpr, OVERLAP: tl.constexpr
):
    start_next_kernel(OVERLAP)
    row = tl.program_id(0)
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    k = tl.arange(0, BLOCK)[None, :]
    inside = k < WIDTH
    matrix = tl.load(weight + output[:, None] * WIDTH + k, inside, 0.0, eviction_policy="evict_first")
    wait_for_inputs(OVERLAP)

    x += row * WIDTH + output
    vector, before = tl.load(inputs + row * WIDTH + k, inside, 0.0), tl.load(x)
    tl.store(x, before.to(tl.float32) + tl.sum(matrix.to(tl.float32) * vector.to(tl.float32), 1))


def shift_matvec(
    card: Card, x: torch.Tensor, shift: Shift, pending: PendingShift, projection: Projection, out: torch.Tensor
) -> None:
    """`norm_shift` and `project` in one launch, for a batch of steps, leaving the state's update `pending`."""
    rows, width = x.shape
    block = triton.next_power_of_2(width)
    _shift_matvec[(rows, projection.tiles(_OUTPUTS))](
        x, shift, pending, projection.weight, out,
        projection.table(), width, out.stride(0), block, _OUTPUTS, num_warps=_warps(block), **card.overlap(rows),
    )  # fmt: skip


def add_matvec(card: Card, inputs: torch.Tensor, weight: torch.Tensor, x: torch.Tensor) -> None:
    """`accumulate` for a square weight whose columns are contiguous."""
    rows, width = x.shape
    block = triton.next_power_of_2(width)
    _add_matvec[(rows, width // _OUTPUTS)](
        inputs, weight, x, width, block, _OUTPUTS, num_warps=_warps(block), **card.overlap(rows)
    )


def _warps(block: int) -> int:
    """Enough that a thread's share of the weights fits its registers."""
    return max(4, block // 1024)
