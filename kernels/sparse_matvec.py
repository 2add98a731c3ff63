"""x += hidden @ weight, reading only the weight's rows whose activation is not zero: about one in eight after relu²."""

from __future__ import annotations

import torch

from rwkv7.kernels.card import Card, start_next_kernel, wait_for_inputs
from rwkv7.kernels.language import tl, triton
from rwkv7.kernels.matvec import PendingShift, finish_shift
from rwkv7.kernels.split_sum import SplitScratch, add_shares


@triton.jit
def _sparse_matvec(
    hidden, weight, x, pending, scratch, lists,
    HIDDEN: tl.constexpr, WIDTH: tl.constexpr, SPAN: tl.constexpr, COLUMNS: tl.constexpr, GATHER: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    start_next_kernel(OVERLAP)
    row, split = tl.program_id(2), tl.program_id(1)
    tile = row * tl.num_programs(0) + tl.program_id(0)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    SPLITS: tl.constexpr = (HIDDEN + SPAN - 1) // SPAN
    k = split * SPAN + tl.arange(0, SPAN)
    hidden += row * HIDDEN
    lists += (tile * SPLITS + split) * SPAN
    slot = tl.load(pending.slots + row)
    wait_for_inputs(OVERLAP)

    # List the active rows, each with its activation's bits, so that every load that follows is a useful one.
    values = tl.load(hidden + k, k < HIDDEN, 0.0)
    active = (values != 0).to(tl.int32)
    entries = k << 16 | values.to(tl.uint16, bitcast=True).to(tl.int32)
    tl.store(lists + tl.cumsum(active, 0) - 1, entries, active != 0)
    count = tl.sum(active)
    tl.debug_barrier()

    share = tl.zeros((COLUMNS,), tl.float32)
    start = 0
    while start < count:
        index = start + tl.arange(0, GATHER)[:, None]
        entry = tl.load(lists + index, index < count, 0)
        rows = tl.load(
            weight + (entry >> 16) * WIDTH + column[None, :], index < count, 0.0, eviction_policy="evict_first"
        )
        share += tl.sum(rows.to(tl.float32) * entry.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32), 0)
        start += GATHER
    add_shares(x + row * WIDTH + column, column < WIDTH, share, tl.arange(0, COLUMNS), scratch, tile, split, SPLITS)
    if split == 0:
        finish_shift(pending, row, slot, column, WIDTH)


def sparse_matvec(
    card: Card,
    scratch: SplitScratch,
    hidden: torch.Tensor,
    weight: torch.Tensor,
    pending: PendingShift,
    x: torch.Tensor,
    span: int = 512,
    columns: int = 64,
    gather: int = 128,
    warps: int = 8,
    registers: int | None = None,
) -> None:
    """hidden: (rows, inputs), with at most 32,768 inputs; weight: contiguous (inputs, width)."""
    (rows, width), count = x.shape, len(weight)
    columns = min(columns, width & -width)
    lists = scratch.shares[len(scratch.shares) // 2 :].view(torch.int32)
    _sparse_matvec[(width // columns, triton.cdiv(count, span), rows)](
        hidden, weight, x, pending, scratch, lists, count, width, span, columns, gather, num_warps=warps, maxnreg=registers, **card.overlap(rows)
    )
