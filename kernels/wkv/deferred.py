"""Decode for many sequences, which is bound by the states' bytes: it reads each matrix, but seldom writes it.

A token's update goes to its slot's entries in the log of `log.py`. Every fourth token merges them and its own into the
matrix. Which ones do depends on the sequence's position alone, so the merges of a batch spread over its steps.
"""

from __future__ import annotations

import torch

from rwkv7.kernels.batch import Batch
from rwkv7.kernels.functions import exp
from rwkv7.kernels.language import kernel, tl
from rwkv7.kernels.wkv.common import HEAD, HEAD_SIZE, WkvInputs, WkvWeights, group_norm, to_keys, to_log_decay, to_value
from rwkv7.kernels.wkv.decode import load_token, load_weights, locate_head
from rwkv7.kernels.wkv.log import add_entries, load_entries, locate_entry, write_entry
from rwkv7.kernels.wkv.rounding import store_state

PERIOD = 4  # with more, reading the longer log costs what the rarer writes save
SLOT_ENTRIES = PERIOD - 1
_PERIOD, _SLOT_ENTRIES = tl.constexpr(PERIOD), tl.constexpr(SLOT_ENTRIES)
_REGISTERS = 128


@kernel()
def _wkv_deferred(inputs, weights, state, log, batch, out, WIDTH: tl.constexpr, STRIDE: tl.constexpr):
    head, row = tl.program_id(0), tl.program_id(1)
    slot, position = tl.load(batch.slots + row), tl.load(batch.decode_ends + row)
    logged = tl.load(batch.decode_logged + row)
    if position < 0:
        return
    channel = head * HEAD + tl.arange(0, HEAD)
    pointer = locate_head(state, slot, channel, WIDTH)
    matrix = tl.load(pointer, eviction_policy="evict_first")
    keys, values, g = load_entries(locate_entry(log, slot * _SLOT_ENTRIES, head, WIDTH), logged, WIDTH)
    vectors = load_weights(weights, channel)
    decay_bias, rate_bias, residual_bias, removal_scale, key_rate, bonus, norm_weight, norm_bias, epsilon = vectors
    projected, gates = load_token(inputs, row, channel, WIDTH, STRIDE)
    r, k, v, first_v = projected
    r = r.to(tl.float32)
    removal, replacement, k = to_keys(k, gates[1], rate_bias, removal_scale, key_rate)
    v = to_value(v, first_v, gates[2], residual_bias)

    # The state is `undecayed` · e^g. The decay goes on the two queries, which spares a pass over the matrix.
    undecayed = add_entries(matrix, keys, values)
    removed = tl.sum(undecayed * (removal * exp(g))[None, :], 1)
    g += to_log_decay(gates[0], decay_bias)
    decay = exp(g)
    y = tl.sum(undecayed * (r * decay)[None, :], 1) - removed * tl.sum(replacement * r) + v * tl.sum(k * r)
    y = group_norm(y, norm_weight, norm_bias, epsilon) + v * tl.sum(r * k * bonus.to(tl.float32))
    tl.store(out + row * WIDTH + channel, y * gates[3].to(tl.float32))
    if position % _PERIOD == 0:
        merged = undecayed * decay[None, :] - removed[:, None] * replacement[None, :] + v[:, None] * k[None, :]
        store_state(pointer, merged, position, channel, tl.arange(0, HEAD))
    else:
        write_entry(locate_entry(log, slot * _SLOT_ENTRIES + logged, head, WIDTH), g, removed, replacement, k, v)


def wkv_deferred(
    inputs: WkvInputs, weights: WkvWeights, state: torch.Tensor, log: torch.Tensor, batch: Batch, out: torch.Tensor
) -> None:
    """`wkv_decode` for an fp16 state, with a layer's log of SLOT_ENTRIES for each slot."""
    width = out.shape[1]
    _wkv_deferred[(width // HEAD_SIZE, len(batch.decode_ends))](
        inputs, weights, state, log, batch, out, width, inputs.projected.stride(0), num_warps=2, maxnreg=_REGISTERS
    )
