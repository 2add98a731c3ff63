"""x += hidden @ weight, reading only the weight's rows whose activation is not zero: about one in eight after relu².

A few threads share 64 activations as a bit mask, and fetch the rows of its lowest set bits all at once.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F

from rwkv7.kernels.gpu import Gpu, prefetch, start_next_kernel, wait_for_inputs
from rwkv7.kernels.language import kernel, tl, triton
from rwkv7.kernels.matmul.matvec import PendingShift, finish_shift
from rwkv7.kernels.matmul.split_k import SplitKScratch, add_shares
from rwkv7.kernels.quant.convert import RAISED_BY, to_float
from rwkv7.kernels.quant.eight_bit import Quantized, Weight, values_and_scales

SIDE, MASKS = 64, 16  # a program sums over MASKS × SIDE activations, for SIDE columns or twice as many
_SIDE, _MASKS = tl.constexpr(SIDE), tl.constexpr(MASKS)
_AT_ONCE = tl.constexpr(16)  # twice a mask's usual count, so one round nearly always does
MOST_SPARSE_ROWS = 4  # each row has zeros of its own, so a few rows together already need most of the matrix
_REGISTERS = 144  # left to itself, the assembler saves registers by waiting for each load before the next
_RESIDENT, _INT8_REGISTERS = 4, 128  # programs that an SM holds at once, with eight-bit rows
_AHEAD = 2**14  # bytes of the next matrix that a program prefetches: 8 MiB in all at 7.2B, where twice that is slower


@triton.jit
def _add_lowest(mask, hidden, weight, share, WIDTH: tl.constexpr):
    rows, values = (), ()
    for _ in tl.static_range(_AT_ONCE):
        bit = ((mask & -mask).to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 255) - 127  # a float's exponent
        rows += (tl.load(weight + bit * WIDTH, mask != 0, 0.0),)
        values += (tl.load(hidden + bit, mask != 0, 0.0),)
        mask &= mask - 1
    total = tl.zeros((_MASKS, 1), tl.float32)
    for i in tl.static_range(_AT_ONCE):
        share += to_float(rows[i]) * values[i].to(tl.float32)
        total += values[i].to(tl.float32)
    if weight.dtype.element_ty == tl.int8:
        share -= RAISED_BY * total
    return mask, share


@kernel()
def _sparse_matvec(
    hidden, weight, scales, x, pending, scratch, following, AHEAD: tl.constexpr, HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, SPLITS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    start_next_kernel(OVERLAP)
    split, row = tl.program_id(1), tl.program_id(2)
    lane, place = tl.arange(0, _SIDE), tl.arange(0, COLUMNS)
    column = tl.program_id(0) * COLUMNS + place
    first = (split * _MASKS + tl.arange(0, _MASKS)[:, None]) * _SIDE
    hidden += row * HIDDEN + first
    weight += first * WIDTH + column[None, :]
    if pending is not None:
        slot = tl.load(pending.slots + row)
    scale = 1.0 if scales is None else tl.load(scales + column)
    wait_for_inputs(OVERLAP)

    active = tl.load(hidden + lane[None, :], first < HIDDEN, 0.0) != 0
    mask = tl.sum(tl.where(active, tl.full((1, 1), 1, tl.int64) << lane[None, :], 0), 1, keep_dims=True)
    if pending is not None:  # noqa: SIM102  (decided when compiling, unlike the next)
        if split == 0:
            finish_shift(pending, row, slot, column, WIDTH)
    mask, share = _add_lowest(mask, hidden, weight, tl.zeros((_MASKS, COLUMNS), tl.float32), WIDTH)
    if AHEAD:  # the memory would be idle while the shares are added up
        prefetch(following + (split * tl.num_programs(0) + tl.program_id(0)) * AHEAD, AHEAD)
    while tl.max((mask != 0).to(tl.int32)) != 0:
        mask, share = _add_lowest(mask, hidden, weight, share, WIDTH)
    tile = row * tl.num_programs(0) + tl.program_id(0)
    add_shares(x + row * WIDTH + column, column < WIDTH, tl.sum(share, 0) * scale, place, scratch, tile, split, SPLITS)


def can_skip_inputs(weight: Weight) -> bool:
    """Return whether each input's weights are contiguous, as the kernel needs. weight: (inputs, width)."""
    values, _ = values_and_scales(weight)
    return values.is_contiguous()


def sparse_matvec(
    gpu: Gpu,
    scratch: SplitKScratch,
    hidden: torch.Tensor,
    weight: Weight,
    x: torch.Tensor,
    pending: PendingShift | None = None,
    following: Weight | None = None,
) -> None:
    """hidden: (rows, inputs); weight: (inputs, width). Each row reads the weights for itself.

    `following` is the matrix that will be read next. Prefetching it pays for wide eight-bit models, but not in fp16.
    """
    matrix, scales = values_and_scales(weight)
    rows, width = x.shape
    count = len(matrix)
    splits = triton.cdiv(count, MASKS * SIDE)
    crowded = width // SIDE * splits > _RESIDENT * gpu.sm_count
    columns = 2 * SIDE if scales is not None and crowded and width % (2 * SIDE) == 0 else SIDE
    codes: torch.Tensor | None = None
    ahead = 0
    if isinstance(following, Quantized) and columns > SIDE and gpu.has_hopper_features:
        codes = following.codes
        ahead = min(_AHEAD, codes.nbytes // (width // columns * splits) // 16 * 16)
    _sparse_matvec[(width // columns, splits, rows)](
        hidden, matrix, scales, x, pending, scratch, codes, ahead,
        count, width, columns, splits, maxnreg=_REGISTERS if scales is None else _INT8_REGISTERS, **gpu.overlap(rows),
    )  # fmt: skip


def multiply_sparse_reference(hidden: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Return hidden @ weight in the weight's dtype. weight: contiguous (inputs, width)."""
    rows, active = hidden.nonzero(as_tuple=True)
    starts = torch.searchsorted(rows.contiguous(), torch.arange(len(hidden), device=hidden.device))
    values = hidden[rows, active].to(weight.dtype)
    return F.embedding_bag(active, weight, starts, mode="sum", per_sample_weights=values)
