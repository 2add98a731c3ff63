"""Layer norm and token shift.

    u = LN(x)        out[i] = u + (previous u − u) · mixes[i]

Before a sequence's first row, the previous u is `state[slot]`; its last row's u is left there. If `narrow` is given, it
gets the first three mixes in eight bits. `out` then gets only those from the third on, which low-rank products read.
If `squares` is given too, it gets the scales that `squares.py` derives from the first mix.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from rwkv7.kernels.batch import Batch
from rwkv7.kernels.card import Card, start_next_kernel, wait_for_inputs
from rwkv7.kernels.language import kernel, tl, triton
from rwkv7.kernels.norm import Norm, layer_norm, layer_norm_plain
from rwkv7.kernels.quantized import Quantized, quantize_plain, store_row
from rwkv7.kernels.squares import Squares, store_scale, store_scales_plain

NARROW_MIXES = 3  # those of r, k and v
_NARROW_MIXES = tl.constexpr(NARROW_MIXES)


class Shift(NamedTuple):
    norm: Norm
    mixes: torch.Tensor  # (mixes, width)


@kernel()
def _norm_shift(
    x, shift, state, slots, last_rows, out, out_stride, narrow, squares,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, MIXES: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    start_next_kernel(OVERLAP)
    row = tl.program_id(0)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    slot, last = tl.load(slots + row), tl.load(last_rows + row)
    weight, bias = tl.load(shift.norm.weight + columns, inside), tl.load(shift.norm.bias + columns, inside)
    mixes = ()
    for i in tl.static_range(MIXES):
        mixes += (tl.load(shift.mixes + i * WIDTH + columns, inside),)
    state += slot.to(tl.int64) * WIDTH + columns
    previous = tl.load(state, columns < tl.where(last >= 0, WIDTH, 0), other=0.0).to(tl.float32)
    wait_for_inputs(OVERLAP)

    # A sequence's first row also writes its state, so no other program touches what this one has to read.
    other = tl.where(last >= 0, last, row - 1)
    needs_other = (slot >= 0) & (other != row)
    mine = tl.load(x + row * WIDTH + columns, inside, other=0.0)
    theirs = tl.load(x + other * WIDTH + columns, columns < tl.where(needs_other, WIDTH, 0), other=0.0)
    u = layer_norm(mine, weight, bias, inside, WIDTH)
    other_u = u
    if needs_other:
        other_u = layer_norm(theirs, weight, bias, inside, WIDTH)
    if last >= 0:
        tl.store(state, other_u, inside)
    else:
        previous = other_u
    for i in tl.static_range(MIXES):
        mixed, at = u + (previous - u) * mixes[i].to(tl.float32), i * out_stride + row * WIDTH + columns
        if narrow is None or i >= _NARROW_MIXES - 1:
            tl.store(out + at, mixed, inside)
        if narrow is not None and i < _NARROW_MIXES:
            mixed = tl.where(inside, mixed, 0.0)
            store_row(narrow.codes + at, narrow.scales + i * (out_stride // WIDTH) + row, mixed, inside)
            if squares is not None and i == 0:
                store_scale(squares, row, mixed, columns, inside)


def norm_shift(
    card: Card,
    x: torch.Tensor,
    shift: Shift,
    state: torch.Tensor,
    batch: Batch,
    out: torch.Tensor,
    narrow: Quantized | None = None,
    squares: Squares | None = None,
) -> None:
    """x: (rows, width); state: (slots, width); out: (mixes, rows, width); narrow: with the strides of `out`."""
    rows, width = x.shape
    block = triton.next_power_of_2(width)
    _norm_shift[(rows,)](
        x, shift, state, batch.slots, batch.last_rows, out, out.stride(0), narrow, squares,
        width, block, len(shift.mixes), num_warps=min(max(block // 256, 1), 16), **card.overlap(rows),
    )  # fmt: skip


def norm_shift_plain(
    x: torch.Tensor,
    shift: Shift,
    state: torch.Tensor,
    batch: Batch,
    out: torch.Tensor,
    narrow: Quantized | None = None,
    squares: Squares | None = None,
) -> None:
    u = layer_norm_plain(x, shift.norm)
    if len(batch.prompt_slots):
        firsts = (batch.last_rows >= 0).nonzero()[:, 0]
        slots, last_u = batch.slots[firsts].long(), u[batch.last_rows[firsts]]
        previous = u.roll(1, 0).index_copy_(0, firsts, state.index_select(0, slots).float())
    else:  # the same for steps alone, in fewer operations
        slots, last_u = batch.slots.long(), u
        previous = state.index_select(0, slots).float()
    state.index_copy_(0, slots, last_u.to(state.dtype))
    torch.addcmul(u, previous.sub_(u), shift.mixes[:, None], out=out[: len(shift.mixes)])
    if narrow is not None:
        first = slice(min(len(shift.mixes), NARROW_MIXES))
        quantize_plain(out[first], narrow.at(first))
    if squares is not None:
        store_scales_plain(out[0], squares)
