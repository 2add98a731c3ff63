"""Verifying: a few tokens of each sequence go through its WKV state, and into a log. `row_log.py` says why.

A program takes one head through all of a sequence's tokens at once, so eight take hardly longer than one. In the terms
of `log.py`, each token has two keys and two values, and it asks the state two queries:

    κ·e^(g of the token before), which gives S κ        r·e^g, which gives S r
    answers = matrix · queries + values · (keysᵀ · queries, for the keys that are written by then)

One of a token's values is its own −S κ. Each round of that formula makes one more of them exact, from the first on.
"""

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
from rwkv7.kernels.wkv.log import LIFT, MOST_ENTRIES, locate_entry, write_entry
from rwkv7.kernels.wkv.rounding import saturate

_TOKENS = tl.constexpr(MOST_ENTRIES)


@triton.jit
def _interleave(first, second):
    """Return two tiles of (tokens, HEAD) as one, in which each token's two rows follow each other."""
    return tl.join(first, second).permute(0, 2, 1).reshape(2 * _TOKENS, HEAD)


@triton.jit
def _narrow(tile, dtype: tl.constexpr):
    return saturate(tile).to(dtype) if dtype == tl.float16 else tile


@triton.jit
def _answer(matrix, queries, keys, values, count):
    """Return S κ and S r for the first `count` tokens. The tiles are interleaved, and `values` lacks the −S κ."""
    queries, keys = queries.to(matrix.dtype), _narrow(keys, matrix.dtype)
    key, query = tl.arange(0, 2 * _TOKENS)[:, None], tl.arange(0, 2 * _TOKENS)[None, :]
    is_written = key // 2 < (query + 1) // 2
    overlaps = _narrow(tl.where(is_written, tl.dot(keys, queries.T, input_precision="ieee"), 0.0), matrix.dtype)
    known = tl.dot(matrix, queries.T, input_precision="ieee")
    known = tl.dot(values.to(matrix.dtype).T, overlaps, known, input_precision="ieee")
    removals = tl.where(key % 2 == 0, -overlaps, 0.0).to(matrix.dtype)
    answers = known
    for _ in tl.range(count):
        answers = tl.dot(_narrow(answers, matrix.dtype), removals, known, input_precision="ieee")
    return answers.reshape(HEAD, _TOKENS, 2).permute(1, 0, 2).split()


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
    matrix = tl.load(locate_head(state, slot, channel, WIDTH))
    row, column = first + tl.arange(0, _TOKENS)[:, None], channel[None, :]
    vectors = load_weights(weights, column)
    decay_bias, rate_bias, residual_bias, removal_scale, key_rate, bonus, norm_weight, norm_bias, epsilon = vectors
    wait_for_inputs(OVERLAP)

    projected, gates = load_token(inputs, tl.minimum(row, last), column, WIDTH, STRIDE)
    r, k, v, first_v = projected
    r = r.to(tl.float32)
    removal, replacement, k = to_keys(k, gates[1], rate_bias, removal_scale, key_rate)
    v = to_value(v, first_v, gates[2], residual_bias)
    log_decay = to_log_decay(gates[0], decay_bias)
    g = tl.cumsum(log_decay, 0)
    growth = exp(-g)
    queries = _interleave(removal * exp(g - log_decay), r * exp(g))
    keys, values = _interleave(replacement * growth, k * growth), _interleave(tl.zeros_like(v), v)
    removed, y = _answer(matrix, queries, keys, values, last + 1 - first)

    y = group_norm(y, norm_weight, norm_bias, epsilon) + v * tl.sum(r * k * bonus.to(tl.float32), 1, keep_dims=True)
    tl.store(out + row * WIDTH + column, y * gates[3].to(tl.float32), row <= last)
    write_entry(locate_entry(log, row, head, WIDTH), g, removed, replacement, k, v, row <= last)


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
