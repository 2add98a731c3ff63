"""Products for a row or two, which are bound by reading the weights and by the gaps between launches.

Each program holds a few whole rows of the matrix in registers, loaded while the kernel before it still runs.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from rwkv7.kernels.card import Card, prefetch, start_next_kernel, wait_for_inputs
from rwkv7.kernels.language import tl, triton
from rwkv7.kernels.norm import layer_norm
from rwkv7.kernels.norm_shift import Shift
from rwkv7.kernels.projection import Projection, activate, find_tile


class PendingShift(NamedTuple):
    """A token-shift state that every program of `shift_matvec` reads, so that a later kernel has to write it."""

    state: torch.Tensor  # (slots, width)
    normed: torch.Tensor  # (rows, width): what is to be written
    slots: torch.Tensor


@triton.jit
def finish_shift(pending, row, slot, column, WIDTH: tl.constexpr):
    normed = tl.load(pending.normed + row * WIDTH + column)
    tl.store(pending.state + slot.to(tl.int64) * WIDTH + column, normed, slot >= 0)


@triton.jit
def _shift_matvec(
    x, shift, pending, weight, out, following,
    PIECE: tl.constexpr, PARTS: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr, BLOCK: tl.constexpr, OUTPUTS: tl.constexpr,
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
    previous = tl.load(pending.state + slot.to(tl.int64) * WIDTH + k, inside & (slot >= 0), 0.0)
    if following is not None:
        prefetch(following + tl.program_id(1) * PIECE + tl.zeros((128,), tl.int32), tl.where(tl.arange(0, 128) == 0, 2 * PIECE, 0), OVERLAP)
    wait_for_inputs(OVERLAP)

    u = layer_norm(tl.load(x + row * WIDTH + k, inside, 0.0), scale, bias, inside, WIDTH)
    if tl.program_id(1) == 0:
        tl.store(pending.normed + row * WIDTH + k, u, inside)
    mixed = u + (previous.to(tl.float32) - u) * mix.to(tl.float32)
    result = activate(tl.sum(matrix.to(tl.float32) * mixed, 1), activation)
    tl.store(out + row * STRIDE + output, result)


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
    card: Card,
    x: torch.Tensor,
    shift: Shift,
    pending: PendingShift,
    projection: Projection,
    out: torch.Tensor,
    following: torch.Tensor | None = None,
    outputs: int = 8,
    warps: int = 4,
) -> None:
    """`norm_shift` and `project` in one launch, for a batch of steps, leaving the state's update `pending`."""
    rows, width = x.shape
    _shift_matvec[(rows, projection.tiles(outputs))](
        x, shift, pending, projection.weight, out, following,
        0 if following is None else following.numel() // projection.tiles(outputs) // 8 * 8, projection.table(), width, out.stride(0), triton.next_power_of_2(width), outputs,
        num_warps=warps, **card.overlap(rows),
    )  # fmt: skip


def add_matvec(
    card: Card, inputs: torch.Tensor, weight: torch.Tensor, x: torch.Tensor, outputs: int = 8, warps: int = 4
) -> None:
    """`accumulate` for a square weight whose columns are contiguous."""
    rows, width = x.shape
    _add_matvec[(rows, width // outputs)](
        inputs, weight, x, width, triton.next_power_of_2(width), outputs, num_warps=warps, **card.overlap(rows)
    )
