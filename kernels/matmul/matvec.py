"""Products for a row or two, which are bound by reading the weights and by the gaps between launches.

Each program holds a few whole rows of the matrix, loaded while the kernel before it still runs. Grouped rows are so
short that a program takes several rounds of them, which queue in shared memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from rwkv7.kernels.gpu import Gpu, start_next_kernel, wait_for_inputs
from rwkv7.kernels.language import kernel, tl, triton
from rwkv7.kernels.matmul.rows import load_rows, multiply_rows, prepare_vector
from rwkv7.kernels.matmul.stacked_weights import Projection, activate, find_tile
from rwkv7.kernels.norm.layer_norm import layer_norm
from rwkv7.kernels.norm.token_shift import TokenShift
from rwkv7.kernels.quant.eight_bit import Quantized
from rwkv7.kernels.quant.operand import Weight, operand
from rwkv7.kernels.quant.planes import Planes

_OUTPUTS = 8  # a round: in fp16, enough to spread the cost of a program's layer norm
_QUEUED = 2  # rounds in shared memory
_QUEUED_REGISTERS = 128  # so that an SM holds four programs, whose arithmetic hides each other's waits


class PendingShift(NamedTuple):
    """A token-shift state that every program of `shift_matvec` reads, so that a later kernel has to write it."""

    state: torch.Tensor  # (slots, width)
    normed: torch.Tensor  # (rows, width): what is to be written
    slots: torch.Tensor


class _Plan(NamedTuple):
    """How a program goes through its outputs."""

    outputs: int  # a round
    rounds: int
    queued: int = 0  # rounds that wait in shared memory; with none, the next one waits in registers


@triton.jit
def finish_shift(pending, row, slot, column, WIDTH: tl.constexpr):
    normed = tl.load(pending.normed + row * WIDTH + column)
    tl.store(pending.state + slot.to(tl.int64) * WIDTH + column, normed, column < tl.where(slot >= 0, WIDTH, 0))


@triton.jit
def _mix(x, norm, mix, pending, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr):
    """Wait for x, and return this program's row of it, normalised and mixed with the token before: fp32 (1, BLOCK)."""
    row = tl.program_id(0)
    k = tl.arange(0, BLOCK)[None, :]
    inside = k < WIDTH
    slot = tl.load(pending.slots + row)
    scale, bias = tl.load(norm.weight + k, inside, 0.0), tl.load(norm.bias + k, inside, 0.0)
    mix = tl.load(mix + k, inside, 0.0)
    previous = tl.load(pending.state + slot.to(tl.int64) * WIDTH + k, k < tl.where(slot >= 0, WIDTH, 0), 0.0)
    wait_for_inputs(OVERLAP)

    u = layer_norm(tl.load(x + row * WIDTH + k, inside, 0.0), scale, bias, WIDTH)
    if tl.program_id(1) == 0:
        tl.store(pending.normed + row * WIDTH + k, u, inside)
    return u + (previous.to(tl.float32) - u) * mix.to(tl.float32)


@triton.jit
def _shift_tile(
    tile, x, norm, mixes, pending, weight, out,
    PARTS: tl.constexpr, PLAN: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    OUTPUTS: tl.constexpr = PLAN[0]
    ROUNDS: tl.constexpr = PLAN[1]
    QUEUED: tl.constexpr = PLAN[2]
    first, _, source, activation = find_tile(tile, PARTS, OUTPUTS * ROUNDS)
    output, mix = tl.multiple_of(first, OUTPUTS) + tl.arange(0, OUTPUTS), mixes + source * WIDTH
    if QUEUED:
        mixed = prepare_vector(weight, tl.zeros((1, BLOCK), tl.float32))
        for done in tl.range(ROUNDS, num_stages=QUEUED + 1):
            rows = load_rows(weight, output + done * OUTPUTS, WIDTH, BLOCK)
            if done == 0:  # within the loop, so that the queue fills before the wait
                mixed = prepare_vector(weight, _mix(x, norm, mix, pending, WIDTH, BLOCK, OVERLAP))
            tl.store(out + output + done * OUTPUTS, activate(multiply_rows(weight, rows, mixed), activation))
    else:
        rows = load_rows(weight, output, WIDTH, BLOCK)
        mixed = prepare_vector(weight, _mix(x, norm, mix, pending, WIDTH, BLOCK, OVERLAP))
        for _ in tl.static_range(ROUNDS - 1):  # each loads the next rows while it multiplies
            following = load_rows(weight, output + OUTPUTS, WIDTH, BLOCK)
            tl.store(out + output, activate(multiply_rows(weight, rows, mixed), activation))
            rows, output = following, output + OUTPUTS
        tl.store(out + output, activate(multiply_rows(weight, rows, mixed), activation))


@kernel()
def _shift_matvec(
    x, norm, mixes, pending, out, weight, PARTS: tl.constexpr, PLAN: tl.constexpr,
    second, SECOND_PARTS: tl.constexpr, SECOND_PLAN: tl.constexpr, SECOND_TILES: tl.constexpr,
    SECOND_START: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    start_next_kernel(OVERLAP)
    tile = tl.program_id(1)
    out += tl.program_id(0) * STRIDE
    if SECOND_TILES == 0:
        _shift_tile(tile, x, norm, mixes, pending, weight, out, PARTS, PLAN, WIDTH, BLOCK, OVERLAP)
    elif tile < SECOND_TILES:
        out += SECOND_START
        _shift_tile(tile, x, norm, mixes, pending, second, out, SECOND_PARTS, SECOND_PLAN, WIDTH, BLOCK, OVERLAP)
    else:
        _shift_tile(tile - SECOND_TILES, x, norm, mixes, pending, weight, out, PARTS, PLAN, WIDTH, BLOCK, OVERLAP)


@kernel()
def _add_matvec(
    inputs, weight, x, pending,
    COUNT: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OUTPUTS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    start_next_kernel(OVERLAP)
    row = tl.program_id(0)
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    k = tl.arange(0, BLOCK)[None, :]
    rows = load_rows(weight, output, COUNT, BLOCK)
    wait_for_inputs(OVERLAP)

    x += row * WIDTH + output
    vector, before = tl.load(inputs + row * COUNT + k, k < COUNT, 0.0), tl.load(x)
    if pending is not None:
        finish_shift(pending, row, tl.load(pending.slots + row), output, WIDTH)
    tl.store(x, before.to(tl.float32) + multiply_rows(weight, rows, prepare_vector(weight, vector.to(tl.float32))))


def shift_matvec(
    gpu: Gpu,
    x: torch.Tensor,
    shift: TokenShift,
    pending: PendingShift,
    projections: Sequence[Projection[Weight]],
    out: torch.Tensor,
) -> None:
    """`norm_shift` and `project` for a batch of decodes, leaving the state's update `pending`.

    The projections' outputs lie side by side. One launch takes two of them, which is all that most layers have.
    """
    rows, width = x.shape
    block, pair = triton.next_power_of_2(width), projections[:2]
    queues = any(isinstance(projection.weight, Planes) for projection in pair)
    plans = [_queued_plan(gpu, projection, block) if queues else _plan(projection) for projection in pair]
    tiles = [projection.tiles(plan.outputs * plan.rounds) for projection, plan in zip(pair, plans, strict=True)]
    first, second = pair[0], (None, None, None, 0)
    if len(pair) == 2:
        second = operand(pair[1].weight), pair[1].table(), tuple(plans[1]), tiles[1]
    _shift_matvec[(rows, sum(tiles))](
        x, shift.norm, shift.mixes, pending, out, operand(first.weight), first.table(), tuple(plans[0]),
        *second, first.outputs, width, out.stride(0), block,
        num_warps=_warps(block), maxnreg=_QUEUED_REGISTERS if queues else None, **gpu.overlap(rows),
    )  # fmt: skip
    if rest := projections[2:]:
        shift_matvec(gpu, x, shift, pending, rest, out[:, first.outputs + pair[1].outputs :])


def _plan(projection: Projection[Weight]) -> _Plan:
    """Eight-bit rows are half as long as fp16 ones, so a program takes twice as many."""
    return _Plan(_OUTPUTS, rounds=2 if isinstance(projection.weight, Quantized) else 1)


def _queued_plan(gpu: Gpu, projection: Projection[Weight], block: int) -> _Plan:
    """Plan for grouped rows, or for the fp16 ones beside them, whose rounds take about as many bytes."""
    weight = projection.weight
    if not isinstance(weight, Planes):
        return _Plan(_OUTPUTS // 4, rounds=4, queued=_QUEUED)
    fills_gpu = 2 * projection.tiles(4 * _OUTPUTS) >= 3 * gpu.sm_count
    fitting = int(0.9 * gpu.shared_memory / (_OUTPUTS * block * weight.loaded_bytes))
    return _Plan(_OUTPUTS, rounds=4 if fills_gpu else 2, queued=min(_QUEUED, fitting))


def add_matvec(
    gpu: Gpu, inputs: torch.Tensor, weight: Weight, x: torch.Tensor, pending: PendingShift | None = None
) -> None:
    """`accumulate` for an output-major weight."""
    rows, (width, count) = len(x), weight.shape
    block = triton.next_power_of_2(count)
    outputs = _OUTPUTS if count == width else _OUTPUTS // 2
    _add_matvec[(rows, width // outputs)](
        inputs, operand(weight), x, pending,
        count, width, block, outputs, num_warps=min(_warps(block), 8), **gpu.overlap(rows),
    )  # fmt: skip


def _warps(block: int) -> int:
    """Return enough warps that a thread's share of the weights fits its registers."""
    return max(4, block // 1024)
