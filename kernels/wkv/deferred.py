"""Decode for many sequences, which is bound by the states' bytes: it reads each matrix, but seldom writes it.

A token's update goes to its slot's entries in the log of `log.py`. Every fourth token merges them and its own into the
matrix. Which ones do depends on the sequence's position alone, so the merges of a batch spread over its steps.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from rwkv7.kernels.batch import Batch
from rwkv7.kernels.functions import exp
from rwkv7.kernels.gpu import Gpu, start_next_kernel, wait_for_inputs
from rwkv7.kernels.language import kernel, tl, triton
from rwkv7.kernels.wkv.common import HEAD, HEAD_SIZE, WkvInputs, WkvWeights, group_norm, to_keys, to_log_decay, to_value
from rwkv7.kernels.wkv.decode import load_token, load_weights
from rwkv7.kernels.wkv.log import load_log_decay, locate_entry, locate_tiles, merge_head, write_entry
from rwkv7.kernels.wkv.rounding import saturate

PERIOD = 4  # with more, reading the longer log costs what the rarer writes save
SLOT_ENTRIES = PERIOD - 1
_PERIOD, _SLOT_ENTRIES = tl.constexpr(PERIOD), tl.constexpr(SLOT_ENTRIES)
_REGISTERS = 168  # twelve heads at a time on each SM


class LayerLog(NamedTuple):
    """Entries of `log.py`, each (heads, vectors, head size)."""

    waiting: torch.Tensor  # SLOT_ENTRIES for each slot
    merging: torch.Tensor  # one for each row. It is merged at once, so all layers share it.


@triton.jit
def _interleave(half):
    """Reorder 32 columns so that each thread already holds those that the tensor cores expect of it.

    A product does not mind the order of its sum, and the matrix then needs no trip through shared memory.
    """
    return half.reshape(half.shape[0], 4, 2, 4).permute(0, 2, 1, 3).reshape(half.shape[0], 32)


@triton.jit
def _load_halves(rows, inside=True):
    column = tl.arange(0, HEAD // 2)[None, :]
    return tl.load(rows + column, inside, 0.0), tl.load(rows + HEAD // 2 + column, inside, 0.0)


@triton.jit
def _multiply(halves, queries):
    first = tl.dot(_interleave(halves[0]), _interleave(queries[0]).T)
    return tl.dot(_interleave(halves[1]), _interleave(queries[1]).T, first)


@triton.jit
def _query(matrix, keys, values, first, second):
    """Return (matrix + Σ values · keysᵀ) times each of two vectors, without forming the sum."""
    queries = tl.join(first, second).to(tl.float16).T.reshape(2, 2, HEAD // 2).permute(0, 2, 1).split()
    products = _multiply(matrix, queries)
    return tl.dot(values.T, saturate(_multiply(keys, queries)).to(tl.float16), products).split()


@kernel()
def _wkv_deferred(
    inputs, weights, state, log, batch, out, WIDTH: tl.constexpr, STRIDE: tl.constexpr, OVERLAP: tl.constexpr
):
    start_next_kernel(OVERLAP)
    head, row = tl.program_id(0), tl.program_id(1)
    slot, position = tl.load(batch.slots + row), tl.load(batch.decode_ends + row)
    logged = tl.load(batch.decode_logged + row)
    if (slot | position | logged) < 0:  # testing all three has them loaded together
        wait_for_inputs(OVERLAP)
        return
    channel = head * HEAD + tl.arange(0, HEAD)
    first = locate_entry(log.waiting, slot * _SLOT_ENTRIES, head, WIDTH)
    last = locate_entry(first, logged - 1, 0, WIDTH)
    keys_at, values_at, inside = locate_tiles(first, last, logged, WIDTH)
    matrix = _load_halves(state + slot.to(tl.int64) * (WIDTH * HEAD) + channel[:, None] * HEAD)
    wait_for_inputs(OVERLAP)

    projected, gates = load_token(inputs, row, channel, WIDTH, STRIDE)
    vectors = load_weights(weights, channel)
    g, keys = load_log_decay(last, logged > 0), _load_halves(keys_at, inside)
    values = tl.load(values_at + tl.arange(0, HEAD), inside, 0.0)
    tl.debug_barrier()  # or the assembler puts off some loads until others have arrived
    decay_bias, rate_bias, residual_bias, removal_scale, key_rate, bonus, norm_weight, norm_bias, epsilon = vectors
    r, k, v, first_v = projected
    r = r.to(tl.float32)
    removal, replacement, k = to_keys(k, gates[1], rate_bias, removal_scale, key_rate)
    v = to_value(v, first_v, gates[2], residual_bias)
    written, replaced, bonus = tl.sum(k * r), tl.sum(replacement * r), tl.sum(r * k * bonus.to(tl.float32))

    # The decay since the last merge goes on the two queries, and not on the matrix.
    removal *= exp(g)
    g += to_log_decay(gates[0], decay_bias)
    removed, y = _query(matrix, keys, values, removal, r * exp(g))
    y = group_norm(y + v * written - removed * replaced, norm_weight, norm_bias, epsilon)
    tl.store(out + row * WIDTH + channel, (y + v * bonus) * gates[3].to(tl.float32))

    merges = position % _PERIOD == 0
    entry = tl.where(merges, locate_entry(log.merging, row, head, WIDTH), locate_entry(first, logged, 0, WIDTH))
    write_entry(entry, g, removed, replacement, k, v)
    if merges:
        tl.debug_barrier()
        merge_head(state, slot, head, first, entry, logged + 1, position, WIDTH)


def wkv_deferred(
    gpu: Gpu,
    inputs: WkvInputs,
    weights: WkvWeights,
    state: torch.Tensor,
    log: LayerLog,
    batch: Batch,
    out: torch.Tensor,
) -> None:
    """`wkv_decode` for an fp16 state. A warp takes a head, so that no sum waits for another warp."""
    rows, width = out.shape
    _wkv_deferred[(width // HEAD_SIZE, len(batch.decode_ends))](
        inputs, weights, state, log, batch, out, width, inputs.projected.stride(0),
        num_warps=1, maxnreg=_REGISTERS, **gpu.overlap(rows),
    )  # fmt: skip
