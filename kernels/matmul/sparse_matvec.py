"""x += hidden @ weightᵀ, reading only the weights whose activation is not zero: about one in eight after relu².

A few threads share some activations as a bit mask, and fetch the weights of its lowest set bits all at once. With
grouped weights a mask is one group, so that its sum is scaled once.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F

from rwkv7.kernels.gpu import Gpu, prefetch, start_next_kernel, wait_for_inputs
from rwkv7.kernels.language import kernel, tl, triton
from rwkv7.kernels.matmul.matvec import PendingShift, finish_shift
from rwkv7.kernels.matmul.split_k import SplitKScratch, add_shares
from rwkv7.kernels.quant.int8_to_float import RAISED_BY, fma, to_float
from rwkv7.kernels.quant.operand import Weight, operand
from rwkv7.kernels.quant.planes import Planes, join_nibbles, load_nibble_scales, load_words, to_units

SPAN = 1024  # activations that a program sums over
_SPAN = tl.constexpr(SPAN)
_SIDE, _COLUMNS = 64, 64  # activations of a mask, and a program's outputs
_AT_ONCE = {64: 16, 32: 10, 16: 7}  # by a mask's size: so far above its usual count that one round mostly does
MOST_SPARSE_ROWS = 4  # each reads for itself, so with more a dense product reads less
_REGISTERS = 144  # left to itself, the assembler saves registers by waiting for each load before the next
_RESIDENT, _QUANTIZED_REGISTERS = 4, 128  # programs that an SM holds at once, with quantised weights
_AHEAD = 2**14  # bytes of the next matrix that a program prefetches: 8 MiB in all at 7.2B, where twice that is slower


@triton.jit
def _lowest_bit(mask):
    return ((mask & -mask).to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 255) - 127  # a float's exponent


@triton.jit
def _add_lowest(mask, hidden, weight, share, WIDTH: tl.constexpr, AT_ONCE: tl.constexpr):
    rows, values = (), ()
    for _ in tl.static_range(AT_ONCE):
        bit = _lowest_bit(mask)
        rows += (tl.load(weight + bit * WIDTH, mask != 0, 0.0),)
        values += (tl.load(hidden + bit, mask != 0, 0.0),)
        mask &= mask - 1
    total = tl.zeros(mask.shape, tl.float32)
    for i in tl.static_range(AT_ONCE):
        share += to_float(rows[i]) * values[i].to(tl.float32)
        total += values[i].to(tl.float32)
    if weight.dtype.element_ty == tl.int8:
        share -= RAISED_BY * total
    return mask, share


@triton.jit
def _add_lowest_units(mask, hidden, weight, first, word, sums, WIDTH: tl.constexpr, AT_ONCE: tl.constexpr):
    """Add to the fp16 sums of each nibble's units."""
    words, values = (), ()
    for _ in tl.static_range(AT_ONCE):
        bit = _lowest_bit(mask)
        words += (load_words(weight, first + bit, word, WIDTH, mask != 0),)
        values += (tl.load(hidden + bit, mask != 0, 0.0),)
        mask &= mask - 1
    for i in tl.static_range(AT_ONCE - 1, -1, -1):  # the last first, or the assembler would put off loading it
        units, added = to_units(weight, words[i], word), ()
        for j in tl.static_range(4):
            added += (fma(units[j], values[i], sums[j]),)
        sums = added
    return mask, sums


@triton.jit
def _scale_groups(sums, scales, activations):
    shares, total = (), tl.sum(activations.to(tl.float32), 1, keep_dims=True)
    for j in tl.static_range(4):
        share = sums[j].to(tl.float32) * scales[j][0].to(tl.float32)
        if len(scales[j]) == 2:
            share += total * scales[j][1].to(tl.float32)
        shares += (share,)
    return join_nibbles(shares)


@kernel()
def _sparse_matvec(
    hidden, weight, x, pending, scratch, following, AHEAD: tl.constexpr, HIDDEN: tl.constexpr, WIDTH: tl.constexpr,
    SIDE: tl.constexpr, AT_ONCE: tl.constexpr, COLUMNS: tl.constexpr, SPLITS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    start_next_kernel(OVERLAP)
    MASKS: tl.constexpr = _SPAN // SIDE
    split, row = tl.program_id(1), tl.program_id(2)
    lane, place = tl.arange(0, SIDE), tl.arange(0, COLUMNS)
    column = tl.program_id(0) * COLUMNS + place
    first = (split * MASKS + tl.arange(0, MASKS)[:, None]) * SIDE
    hidden += row * HIDDEN + first
    if pending is not None:
        slot = tl.load(pending.slots + row)
    if weight.GROUP:
        word = tl.program_id(0) * (COLUMNS // 4) + tl.arange(0, COLUMNS // 4)[None, :]
        scales = load_nibble_scales(weight, word, first // SIDE, HIDDEN, first < HIDDEN)
    else:
        lines = weight.data + first * WIDTH + column[None, :]
        scale = 1.0 if weight.scales is None else tl.load(weight.scales + column)
    wait_for_inputs(OVERLAP)

    activations = tl.load(hidden + lane[None, :], first < HIDDEN, 0.0)
    one = tl.full((1, 1), 1, tl.int64 if SIDE == 64 else tl.int32)
    mask = tl.sum(tl.where(activations != 0, one << lane[None, :], 0), 1, keep_dims=True)
    if pending is not None:  # noqa: SIM102  (decided when compiling, unlike the next)
        if split == 0:
            finish_shift(pending, row, slot, column, WIDTH)
    if weight.GROUP:
        zero = tl.zeros((MASKS, COLUMNS // 4), tl.float16)
        mask, sums = _add_lowest_units(mask, hidden, weight, first, word, (zero, zero, zero, zero), WIDTH, AT_ONCE)
    else:
        mask, sums = _add_lowest(mask, hidden, lines, tl.zeros((MASKS, COLUMNS), tl.float32), WIDTH, AT_ONCE)
    if AHEAD:  # the memory would be idle while the shares are added up
        prefetch(following + (split * tl.num_programs(0) + tl.program_id(0)) * AHEAD, AHEAD)
    while tl.max((mask != 0).to(tl.int32)) != 0:
        if weight.GROUP:
            mask, sums = _add_lowest_units(mask, hidden, weight, first, word, sums, WIDTH, AT_ONCE)
        else:
            mask, sums = _add_lowest(mask, hidden, lines, sums, WIDTH, AT_ONCE)
    share = tl.sum(_scale_groups(sums, scales, activations), 0) if weight.GROUP else tl.sum(sums, 0) * scale
    tile = row * tl.num_programs(0) + tl.program_id(0)
    add_shares(x + row * WIDTH + column, column < WIDTH, share, place, scratch, tile, split, SPLITS)


def sparse_matvec(
    gpu: Gpu,
    scratch: SplitKScratch,
    hidden: torch.Tensor,
    weight: Weight,
    x: torch.Tensor,
    pending: PendingShift | None = None,
    following: Weight | None = None,
) -> None:
    """hidden: (rows, inputs); weight: input-major. Each row reads the weights for itself.

    `following` is the matrix that will be read next. Prefetching it pays for wide quantised models, but not in fp16.
    """
    rows, (width, count) = len(x), weight.shape
    is_quantized = not isinstance(weight, torch.Tensor)
    side = weight.group_size if isinstance(weight, Planes) else _SIDE
    splits = triton.cdiv(count, SPAN)
    crowded = width // _COLUMNS * splits > _RESIDENT * gpu.sm_count
    columns = 2 * _COLUMNS if is_quantized and crowded and width % (2 * _COLUMNS) == 0 else _COLUMNS
    warps = max(4, SPAN // side * columns // 1024)  # so that a thread has at most one run of a mask
    registers = _QUANTIZED_REGISTERS if is_quantized else _REGISTERS
    next_bytes, ahead = None, 0
    if following is not None and columns > _COLUMNS and gpu.has_hopper_features:
        next_bytes = operand(following).data.view(torch.uint8)
        ahead = min(_AHEAD, next_bytes.nbytes // (width // columns * splits) // 16 * 16)
    _sparse_matvec[(width // columns, splits, rows)](
        hidden, operand(weight), x, pending, scratch, next_bytes, ahead, count, width,
        side, _AT_ONCE[side], columns, splits, num_warps=warps, maxnreg=registers, **gpu.overlap(rows),
    )  # fmt: skip


def multiply_sparse_reference(hidden: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Return hidden @ weight in the weight's dtype. weight: contiguous (inputs, width)."""
    rows, active = hidden.nonzero(as_tuple=True)
    starts = torch.searchsorted(rows.contiguous(), torch.arange(len(hidden), device=hidden.device))
    values = hidden[rows, active].to(weight.dtype)
    return F.embedding_bag(active, weight, starts, mode="sum", per_sample_weights=values)
