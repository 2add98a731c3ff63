"""Verifying: a few tokens of each sequence go through its WKV state, and into a log. `row_log.py` says why."""

from __future__ import annotations

import torch

from rwkv7.kernels.functions import exp
from rwkv7.kernels.gpu import Gpu, start_next_kernel, wait_for_inputs
from rwkv7.kernels.language import kernel, tl, triton
from rwkv7.kernels.row_log import Logged, Rows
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
from rwkv7.kernels.wkv.decode import load_token, load_weights, locate_head
from rwkv7.kernels.wkv.log import LIFT, locate_entry, write_entry


@triton.jit
def _log_token(entry, matrix, g, weights, projected, gates):
    """Advance one head by a token, and log it. Returns the matrix, the sum of the log-decays and the output."""
    decay_bias, rate_bias, residual_bias, removal_scale, key_rate, bonus, norm_weight, norm_bias, epsilon = weights
    r, k, v, first_v = projected
    r = r.to(tl.float32)
    log_decay = to_log_decay(gates[0], decay_bias)
    removal, replacement, k = to_keys(k, gates[1], rate_bias, removal_scale, key_rate)
    v = to_value(v, first_v, gates[2], residual_bias)

    removed = tl.sum(matrix * removal[None, :], 1)
    matrix = matrix * exp(log_decay)[None, :] - removed[:, None] * replacement[None, :] + v[:, None] * k[None, :]
    g += log_decay
    write_entry(entry, g, removed, replacement, k, v)
    y = group_norm(tl.sum(matrix * r[None, :], 1), norm_weight, norm_bias, epsilon)
    return matrix, g, (y + v * tl.sum(r * k * bonus.to(tl.float32))) * gates[3].to(tl.float32)


@kernel()
def _wkv_verify(
    inputs, weights, state, log, rows, out, WIDTH: tl.constexpr, STRIDE: tl.constexpr, OVERLAP: tl.constexpr
):
    start_next_kernel(OVERLAP)
    head, first = tl.program_id(0), tl.program_id(1)
    channel = head * HEAD + tl.arange(0, HEAD)
    slot, last = tl.load(rows.slots + first), tl.load(rows.last_rows + first)
    if last < 0:
        wait_for_inputs(OVERLAP)
        return
    matrix = tl.load(locate_head(state, slot, channel, WIDTH)).to(tl.float32)
    vectors, g = load_weights(weights, channel), tl.zeros((HEAD,), tl.float32)
    wait_for_inputs(OVERLAP)

    projected, gates = load_token(inputs, first, channel, WIDTH, STRIDE)
    for row in tl.range(first, last + 1):
        row = tl.cast(row, tl.int32)
        following = load_token(inputs, tl.minimum(row + 1, last), channel, WIDTH, STRIDE)
        matrix, g, y = _log_token(locate_entry(log, row, head, WIDTH), matrix, g, vectors, projected, gates)
        tl.store(out + row * WIDTH + channel, y)
        projected, gates = following


def wkv_verify(gpu: Gpu, inputs: WkvInputs, weights: WkvWeights, logged: Logged, rows: Rows, out: torch.Tensor) -> None:
    """out: (rows, width). The state stays as it is."""
    count, width = out.shape
    _wkv_verify[(width // HEAD_SIZE, count)](
        inputs, weights, *logged, rows, out, width, inputs.projected.stride(0), num_warps=4, **gpu.overlap(count)
    )


def wkv_verify_reference(inputs: WkvInputs, weights: WkvWeights, logged: Logged, rows: Rows, out: torch.Tensor) -> None:
    state, log = logged
    heads = to_heads_reference(inputs, weights, slice(len(out)), state.shape[-1])
    y = torch.zeros_like(heads.r)
    for slot, span in rows.sequences():
        matrices, g = state[slot].float(), torch.zeros_like(y[0])
        for row in span:
            r, log_decay, k, v, removal, replacement = (vectors[row] for vectors in heads)
            keys = torch.stack([replacement, k], 1)
            values = torch.stack([-(matrices * removal[:, None]).sum(-1), v], 1)
            matrices = matrices * log_decay.exp()[:, None] + values.mT @ keys
            y[row] = (matrices * r[:, None]).sum(-1)
            g += log_decay
            log[row] = torch.cat([keys * (-g[:, None]).exp(), values, g[:, None] * LIFT], 1)
    out.copy_(read_out_reference(y, heads, inputs.gates[:, 3], weights))
