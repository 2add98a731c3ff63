"""x += hidden @ weight, reading only the weight's rows whose activation is not zero: about one in eight after relu².

A few threads share 64 activations as a bit mask, and fetch the rows of its lowest set bits all at once.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F

from rwkv7.kernels.accumulate import accumulate, accumulate_plain
from rwkv7.kernels.card import Card, start_next_kernel, wait_for_inputs
from rwkv7.kernels.language import tl, triton
from rwkv7.kernels.matvec import PendingShift, finish_shift
from rwkv7.kernels.split_sum import SplitScratch, add_shares

SIDE, MASKS = 64, 16  # a program sums over MASKS × SIDE activations, for SIDE columns
_SIDE, _MASKS = tl.constexpr(SIDE), tl.constexpr(MASKS)
_AT_ONCE = tl.constexpr(16)  # twice a mask's usual count, so one round nearly always does
_MOST_ROWS, _MOST_PLAIN_ROWS = 4, 48
_REGISTERS = 144  # left to itself, the assembler saves registers by waiting for each load before the next


@triton.jit
def _add_lowest(mask, hidden, weight, share, WIDTH: tl.constexpr):
    rows, values = (), ()
    for _ in tl.static_range(_AT_ONCE):
        bit = ((mask & -mask).to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 255) - 127  # a float's exponent
        rows += (tl.load(weight + bit * WIDTH, mask != 0, 0.0),)
        values += (tl.load(hidden + bit, mask != 0, 0.0),)
        mask &= mask - 1
    for i in tl.static_range(_AT_ONCE):
        share += rows[i].to(tl.float32) * values[i].to(tl.float32)
    return mask, share


@triton.jit
def _sparse_matvec(
    hidden, weight, x, pending, scratch, HIDDEN: tl.constexpr, WIDTH: tl.constexpr, SPLITS: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    start_next_kernel(OVERLAP)
    split, row = tl.program_id(1), tl.program_id(2)
    lane = tl.arange(0, _SIDE)
    column = tl.program_id(0) * _SIDE + lane
    first = (split * _MASKS + tl.arange(0, _MASKS)[:, None]) * _SIDE
    hidden += row * HIDDEN + first
    weight += first * WIDTH + column[None, :]
    if pending is not None:
        slot = tl.load(pending.slots + row)
    wait_for_inputs(OVERLAP)

    active = tl.load(hidden + lane[None, :], first < HIDDEN, 0.0) != 0
    mask = tl.sum(tl.where(active, tl.full((1, 1), 1, tl.int64) << lane[None, :], 0), 1, keep_dims=True)
    if pending is not None:  # noqa: SIM102  (decided when compiling, unlike the next)
        if split == 0:
            finish_shift(pending, row, slot, column, WIDTH)
    mask, share = _add_lowest(mask, hidden, weight, tl.zeros((_MASKS, _SIDE), tl.float32), WIDTH)
    while tl.max((mask != 0).to(tl.int32)) != 0:
        mask, share = _add_lowest(mask, hidden, weight, share, WIDTH)
    tile = row * tl.num_programs(0) + tl.program_id(0)
    add_shares(x + row * WIDTH + column, column < WIDTH, tl.sum(share, 0), lane, scratch, tile, split, SPLITS)


def sparse_matvec(
    card: Card,
    scratch: SplitScratch,
    hidden: torch.Tensor,
    weight: torch.Tensor,
    x: torch.Tensor,
    pending: PendingShift | None = None,
) -> None:
    """hidden: (rows, inputs); weight: contiguous (inputs, width). Each row reads the weights for itself."""
    (rows, width), count = x.shape, len(weight)
    splits = triton.cdiv(count, MASKS * SIDE)
    _sparse_matvec[(width // SIDE, splits, rows)](
        hidden, weight, x, pending, scratch, count, width, splits, maxnreg=_REGISTERS, **card.overlap(rows)
    )


def accumulate_sparse(
    card: Card, scratch: SplitScratch, hidden: torch.Tensor, weight: torch.Tensor, x: torch.Tensor
) -> None:
    """Each row has zeros of its own, so a few rows together already need most of the matrix."""
    (sparse_matvec if len(x) <= _MOST_ROWS else accumulate)(card, scratch, hidden, weight, x)


def accumulate_sparse_plain(hidden: torch.Tensor, weight: torch.Tensor, x: torch.Tensor) -> None:
    if len(x) > _MOST_PLAIN_ROWS:
        accumulate_plain(hidden, weight, x)
        return
    rows, active = hidden.nonzero(as_tuple=True)
    starts = torch.searchsorted(rows.contiguous(), torch.arange(len(x), device=x.device))
    x += F.embedding_bag(active, weight, starts, mode="sum", per_sample_weights=hidden[rows, active].to(weight.dtype))
