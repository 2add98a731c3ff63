"""Layer norm and token shift.

    u = LN(x)        out[i] = u + (previous u − u) · mixes[i]

Before a sequence's first row, the previous u is `state[slot]`. Its last row's u is left there.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from rwkv7.kernels.batch import Batch
from rwkv7.kernels.gpu import Gpu, start_next_kernel, wait_for_inputs
from rwkv7.kernels.language import kernel, tl, triton
from rwkv7.kernels.norm.layer_norm import Norm, layer_norm, layer_norm_reference
from rwkv7.kernels.quant.eight_bit import Quantized, store_row
from rwkv7.kernels.quant.fp8_scale import store_hidden_scale

QUANTIZED_MIXES = 3  # those of r, k and v
_QUANTIZED_MIXES = tl.constexpr(QUANTIZED_MIXES)


class TokenShift(NamedTuple):
    norm: Norm
    mixes: torch.Tensor  # (mixes, width)
    key_columns: torch.Tensor | None = None  # before an FP8 channel mix: c of `fp8_scale.py`


@kernel()
def _norm_shift(
    x, norm, mix_table, key_columns, state, slots, last_rows, out, out_stride, quantized, hidden_scales, log,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, MIXES: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    start_next_kernel(OVERLAP)
    row = tl.program_id(0)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    slot, last = tl.load(slots + row), tl.load(last_rows + row)
    weight, bias = tl.load(norm.weight + columns, inside), tl.load(norm.bias + columns, inside)
    mixes = ()
    for i in tl.static_range(MIXES):
        mixes += (tl.load(mix_table + i * WIDTH + columns, inside),)
    state += slot.to(tl.int64) * WIDTH + columns
    previous = tl.load(state, columns < tl.where(last >= 0, WIDTH, 0), other=0.0).to(tl.float32)
    wait_for_inputs(OVERLAP)

    # A sequence's first row also writes its state, so no other program touches what this one has to read.
    other = tl.where(last >= 0, last, row - 1)
    needs_other = (slot >= 0) & (other != row)
    if log is not None:
        needs_other &= last < 0
    mine = tl.load(x + row * WIDTH + columns, inside, other=0.0)
    theirs = tl.load(x + other * WIDTH + columns, columns < tl.where(needs_other, WIDTH, 0), other=0.0)
    u = layer_norm(mine, weight, bias, inside, WIDTH)
    other_u = u
    if needs_other:
        other_u = layer_norm(theirs, weight, bias, inside, WIDTH)
    if log is not None:
        tl.store(log + row * WIDTH + columns, u, inside)
        other_u = other_u.to(log.dtype.element_ty).to(tl.float32)  # as a decode would find it in the state
    elif last >= 0:
        tl.store(state, other_u, inside)
    if last < 0:
        previous = other_u
    for i in tl.static_range(MIXES):
        mixed = u + (previous - u) * mixes[i].to(tl.float32)
        at = i * out_stride + row * WIDTH + columns
        if quantized is None or i >= _QUANTIZED_MIXES - 1:
            tl.store(out + at, mixed, inside)
        if quantized is not None and i < _QUANTIZED_MIXES:
            mixed = tl.where(inside, mixed, 0.0)
            store_row(quantized.codes + at, quantized.scales + i * (out_stride // WIDTH) + row, mixed, inside)
            if hidden_scales is not None and i == 0:
                store_hidden_scale(hidden_scales + row, mixed, key_columns + columns, inside)


def norm_shift(
    gpu: Gpu,
    x: torch.Tensor,
    shift: TokenShift,
    state: torch.Tensor,
    batch: Batch,
    out: torch.Tensor,
    quantized: Quantized | None = None,
    hidden_scales: torch.Tensor | None = None,
    log: torch.Tensor | None = None,
) -> None:
    """x: (rows, width); state: (slots, width); out: (mixes, rows, width).

    `quantized`, with the strides of `out`, gets the first three mixes in eight bits. `out` then gets only those from
    the third on, which the low-rank products read. `hidden_scales` gets the scales of `fp8_scale.py`.
    A `log`, (rows, width), gets every row's u, and the state then stays as it is.
    """
    rows, width = x.shape
    block = triton.next_power_of_2(width)
    _norm_shift[(rows,)](
        x, *shift, state, batch.slots, batch.last_rows, out, out.stride(0), quantized, hidden_scales, log,
        width, block, len(shift.mixes), num_warps=min(max(block // 256, 1), 16), **gpu.overlap(rows),
    )  # fmt: skip


def norm_shift_reference(
    x: torch.Tensor, shift: TokenShift, state: torch.Tensor, batch: Batch, log: torch.Tensor | None = None
) -> torch.Tensor:
    u = layer_norm_reference(x, shift.norm)
    if log is not None or batch.last_rows.min() < 0:
        firsts = (batch.last_rows >= 0).nonzero()[:, 0]
        slots, last_u = batch.slots[firsts].long(), u[batch.last_rows[firsts]]
        previous = u.roll(1, 0).index_copy_(0, firsts, state.index_select(0, slots).float())
    else:  # the same for decodes alone, in fewer operations
        slots, last_u = batch.slots.long(), u
        previous = state.index_select(0, slots).float()
    if log is None:
        state.index_copy_(0, slots, last_u.to(state.dtype))
    else:
        log[: len(u)] = u
    return torch.addcmul(u, previous.sub_(u), shift.mixes[:, None])
