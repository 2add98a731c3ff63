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
from rwkv7.kernels.matmul.split_k import sum_shares
from rwkv7.kernels.norm.layer_norm import Norm, layer_norm, layer_norm_reference
from rwkv7.kernels.quant.eight_bit import Quantized, store_row
from rwkv7.kernels.quant.fp8_scale import store_hidden_scale

QUANTIZED_MIXES = 3  # those of r, k and v
_QUANTIZED_MIXES = tl.constexpr(QUANTIZED_MIXES)
_FEWEST_PROGRAMS_PER_SM = 1.5


class TokenShift(NamedTuple):
    norm: Norm
    mixes: torch.Tensor  # (mixes, width)
    key_columns: torch.Tensor | None = None  # before an FP8 channel mix: c of `fp8_scale.py`


@triton.jit
def _store_mixes(u, previous, mixes, key_columns, row, columns, out, out_stride, quantized, hidden_scales, WIDTH):
    inside = columns < WIDTH
    for i in tl.static_range(len(mixes)):
        mixed = u + (previous - u) * mixes[i].to(tl.float32)
        at = i * out_stride + row * WIDTH + columns
        if quantized is None or i >= _QUANTIZED_MIXES - 1:
            tl.store(out + at, mixed, inside)
        if quantized is not None and i < _QUANTIZED_MIXES:
            mixed = tl.where(inside, mixed, 0.0)
            store_row(quantized.codes + at, quantized.scales + i * (out_stride // WIDTH) + row, mixed, inside)
            if hidden_scales is not None and i == 0:
                store_hidden_scale(hidden_scales + row, mixed, key_columns + columns, inside)


@triton.jit
def _load_row(table, row, columns, wanted, WIDTH: tl.constexpr):
    return tl.load(table + row.to(tl.int64) * WIDTH + columns, columns < tl.where(wanted, WIDTH, 0), other=0.0)


@triton.jit
def _load_x(x, shares, row, columns, WIDTH: tl.constexpr, SPLITS: tl.constexpr):
    """Return a row of x. If it is still in shares, each program has one row."""
    at, inside = row * WIDTH + columns, columns < WIDTH
    if shares is None:
        values = tl.load(x + at, inside, other=0.0)
    else:
        values = sum_shares(shares + at, tl.num_programs(0) * WIDTH, inside, SPLITS).to(x.dtype.element_ty)
    return values


@kernel()
def _norm_shift(
    x, shares, norm, mix_table, key_columns, state, slots, last_rows, out, out_stride, quantized, hidden_scales, log,
    span, WIDTH: tl.constexpr, BLOCK: tl.constexpr, MIXES: tl.constexpr, SPLITS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    start_next_kernel(OVERLAP)
    first = tl.program_id(0) * span
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    slot, last = tl.load(slots + first), tl.load(last_rows + first)
    weight, bias = tl.load(norm.weight + columns, inside), tl.load(norm.bias + columns, inside)
    mixes = ()
    for i in tl.static_range(MIXES):
        mixes += (tl.load(mix_table + i * WIDTH + columns, inside),)
    previous = _load_row(state, slot, columns, last >= 0, WIDTH).to(tl.float32)
    wait_for_inputs(OVERLAP)

    upcoming = _load_x(x, shares, first, columns, WIDTH, SPLITS)
    if (slot >= 0) & (last < 0):
        previous = layer_norm(_load_x(x, shares, first - 1, columns, WIDTH, SPLITS), weight, bias, WIDTH)
        if log is not None:
            previous = previous.to(log.dtype.element_ty).to(tl.float32)  # as a decode would find it in the state
    if shares is not None:
        tl.store(x + first * WIDTH + columns, upcoming, inside)
    for step in range(span):
        row, has_next = first + step, step + 1 < span
        current, upcoming = upcoming, _load_row(x, row + 1, columns, has_next, WIDTH)
        next_slot, next_last = tl.load(slots + row + 1, has_next, -1), tl.load(last_rows + row + 1, has_next, -1)
        u = layer_norm(current, weight, bias, WIDTH)
        if log is not None:
            tl.store(log + row * WIDTH + columns, u, inside)
        elif last >= 0:
            # A sequence's first row also writes its state, so no other program touches what this one has to read.
            last_u = u
            if last != row:
                last_u = layer_norm(_load_x(x, shares, last, columns, WIDTH, SPLITS), weight, bias, WIDTH)
            tl.store(state + slot.to(tl.int64) * WIDTH + columns, last_u, inside)
        _store_mixes(u, previous, mixes, key_columns, row, columns, out, out_stride, quantized, hidden_scales, WIDTH)

        slot, last, previous = next_slot, next_last, u
        if last >= 0:
            previous = _load_row(state, slot, columns, True, WIDTH).to(tl.float32)


def _span(gpu: Gpu, rows: int) -> int:
    """Return how many rows a program takes. It loads the weights once, and passes each u on to the next row."""
    most = rows / (_FEWEST_PROGRAMS_PER_SM * gpu.sm_count)
    return next((span for span in (8, 4, 2) if rows % span == 0 and span <= most), 1)


def _warps(gpu: Gpu, rows: int, block: int) -> int:
    """A row that has an SM to itself is done soonest by many threads. Otherwise fewer make its sums cheaper."""
    return min(max(block // (256 if rows <= gpu.sm_count else 512), 1), 16)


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
    shares: torch.Tensor | None = None,
) -> None:
    """x: (rows, width); state: (slots, width); out: (mixes, rows, width).

    `quantized`, with the strides of `out`, gets the first three mixes in eight bits. `out` then gets only those from
    the third on, which the low-rank products read. `hidden_scales` gets the scales of `fp8_scale.py`.
    A `log`, (rows, width), gets every row's u, and the state then stays as it is.
    With the `shares` of `split_product`, x is first set to their sum.
    """
    rows, width = x.shape
    block = triton.next_power_of_2(width)
    span = _span(gpu, rows) if log is None and shares is None else 1
    _norm_shift[(rows // span,)](
        x, shares, *shift, state, batch.slots, batch.last_rows, out, out.stride(0), quantized, hidden_scales, log,
        span, width, block, len(shift.mixes), 0 if shares is None else len(shares),
        num_warps=_warps(gpu, rows, block), **gpu.overlap(rows),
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
