"""Decode: one token's update of the WKV state, in place. `common.py` has the formula."""

from __future__ import annotations

import torch

from rwkv7.kernels.batch import Batch
from rwkv7.kernels.functions import exp
from rwkv7.kernels.gpu import Gpu, start_next_kernel, wait_for_inputs
from rwkv7.kernels.language import kernel, tl, triton
from rwkv7.kernels.wkv.common import (
    HEAD,
    HEAD_SIZE,
    WkvInputs,
    WkvWeights,
    group_norm,
    read_out_reference,
    to_heads_reference,
    to_keys,
    to_log_decay,
    to_value,
)
from rwkv7.kernels.wkv.rounding import round_state_reference, store_state

_REGISTERS = 128  # eight heads at a time on each SM, so that some load while others compute


@triton.jit
def locate_head(state, slot, channel, WIDTH: tl.constexpr):
    """Return pointers to one head's matrix."""
    return state + slot.to(tl.int64) * (WIDTH * HEAD) + (channel[:, None] * HEAD + tl.arange(0, HEAD)[None, :])


@triton.jit
def load_weights(weights, channel):
    loaded = ()
    for i in tl.static_range(len(weights) - 1):
        loaded += (tl.load(weights[i] + channel),)
    return loaded + (weights.epsilon,)  # noqa: RUF005  (Triton cannot unpack into a tuple)


@triton.jit
def load_projected(projected, first_projected, WIDTH: tl.constexpr):
    return (
        tl.load(projected),
        tl.load(projected + WIDTH),
        tl.load(projected + 2 * WIDTH),
        tl.load(first_projected + 2 * WIDTH),
    )


@triton.jit
def load_token(inputs, row, channel, WIDTH: tl.constexpr, STRIDE: tl.constexpr):
    at = row * STRIDE + channel
    projected = load_projected(inputs.projected + at, inputs.first_projected + at, WIDTH)
    gates = ()
    for i in tl.static_range(4):
        gates += (tl.load(inputs.gates + (row * 4 + i) * WIDTH + channel),)
    return projected, gates


@triton.jit
def decode_head(pointer, state, position, channel, weights, projected, gates, STORE: tl.constexpr = True):
    """Advance one head's `state`, and return it with its output."""
    decay_bias, rate_bias, residual_bias, removal_scale, key_rate, bonus, norm_weight, norm_bias, epsilon = weights
    r, k, v, first_v = projected
    r = r.to(tl.float32)
    decay = exp(to_log_decay(gates[0], decay_bias))
    removal, replacement, k = to_keys(k, gates[1], rate_bias, removal_scale, key_rate)
    v = to_value(v, first_v, gates[2], residual_bias)

    state = state.to(tl.float32)
    removed = tl.sum(state * removal[None, :], 1)
    state = state * decay[None, :] - removed[:, None] * replacement[None, :] + v[:, None] * k[None, :]
    y = tl.sum(state * r[None, :], 1)  # before the store, or Triton 3.9 spills registers
    if STORE:
        store_state(pointer, state, position, channel, tl.arange(0, HEAD))
    y = group_norm(y, norm_weight, norm_bias, epsilon)
    return state, (y + v * tl.sum(r * k * bonus.to(tl.float32))) * gates[3].to(tl.float32)


@kernel()
def _wkv_decode(
    inputs, weights, state, slots, decode_ends, out, WIDTH: tl.constexpr, STRIDE: tl.constexpr, OVERLAP: tl.constexpr
):
    start_next_kernel(OVERLAP)
    row = tl.program_id(1)
    channel = tl.program_id(0) * HEAD + tl.arange(0, HEAD)
    slot, position = tl.load(slots + row), tl.load(decode_ends + row)
    if position < 0:
        wait_for_inputs(OVERLAP)
        return
    pointer = locate_head(state, slot, channel, WIDTH)
    matrix = tl.load(pointer, eviction_policy="evict_first")
    vectors = load_weights(weights, channel)
    wait_for_inputs(OVERLAP)

    projected, gates = load_token(inputs, row, channel, WIDTH, STRIDE)
    _, y = decode_head(pointer, matrix, position, channel, vectors, projected, gates)
    tl.store(out + row * WIDTH + channel, y)


@triton.jit
def decode_rows(inputs, weights, pointer, first, count, end, channel, out, WIDTH: tl.constexpr, STRIDE: tl.constexpr):
    """Advance one head over `count` rows, with its state in registers meanwhile."""
    matrix, vectors = tl.load(pointer).to(tl.float32), load_weights(weights, channel)
    for row in tl.range(first, first + count):
        row = tl.cast(row, tl.int32)
        projected, gates = load_token(inputs, row, channel, WIDTH, STRIDE)
        matrix, y = decode_head(pointer, matrix, end, channel, vectors, projected, gates, STORE=False)
        tl.store(out + row * WIDTH + channel, y)
    store_state(pointer, matrix, end, channel, tl.arange(0, HEAD))


def wkv_decode(
    gpu: Gpu,
    inputs: WkvInputs,
    weights: WkvWeights,
    state: torch.Tensor,
    batch: Batch,
    out: torch.Tensor,
) -> None:
    """Advance the batch's decodes. state: (slots, heads, values, keys); out: (rows, width)."""
    width = out.shape[1]
    _wkv_decode[(width // HEAD_SIZE, len(batch.decode_ends))](
        inputs, weights, state, batch.slots, batch.decode_ends, out, width, inputs.projected.stride(0),
        num_warps=2, maxnreg=_REGISTERS, **gpu.overlap(len(out)),
    )  # fmt: skip


def wkv_decode_reference(
    inputs: WkvInputs, weights: WkvWeights, state: torch.Tensor, batch: Batch, out: torch.Tensor
) -> None:
    rows = slice(int((batch.decode_ends >= 0).sum()))
    slots, size = batch.slots[rows].long(), state.shape[-1]
    heads = to_heads_reference(inputs, weights, rows, size)
    r, log_decay, k, v, removal, replacement = (x.reshape(-1, 1, size) for x in heads)
    matrices = state.index_select(0, slots).float()
    matrix = matrices.view(-1, size, size)
    removed = torch.bmm(removal, matrix.mT)
    matrix.mul_(log_decay.exp()).baddbmm_(torch.cat([v, -removed], 1).mT, torch.cat([k, replacement], 1))
    state.index_copy_(0, slots, round_state_reference(matrices, batch.decode_ends[rows], state.dtype))
    out[rows] = read_out_reference(torch.bmm(r, matrix.mT).view_as(heads.r), heads, inputs.gates[rows, 3], weights)
