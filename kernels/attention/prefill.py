"""Prefill: a block of one head's queries, over the ring and then the new keys. `common.py` has the formula.

In eight bits, the products with the new keys run on the integer tensor cores. The ring's keys are multiplied as they
are stored, because rounding them again for every batch would cost more than it saves. Values stay in float16.

The new keys replace some that earlier queries need, so a second kernel writes them to the ring.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from rwkv7.kernels.attention.chunks import locate_prefill, prefill_block
from rwkv7.kernels.attention.common import (
    MASKED,
    AttentionInputs,
    Ring,
    add_ring,
    add_tile,
    load_sink,
    locate_head,
    start_softmax,
)
from rwkv7.kernels.attention.int8_keys import Int8Keys, quantize_keys, round_rows
from rwkv7.kernels.batch import CHUNK, Batch
from rwkv7.kernels.functions import LOG2_E
from rwkv7.kernels.gpu import Gpu
from rwkv7.kernels.language import kernel, tl, triton

_CHUNK = tl.constexpr(CHUNK)


class _Tiling(NamedTuple):
    queries: int  # a multiple of CHUNK
    keys: int
    options: dict[str, int]


@triton.jit
def _add_new_keys(softmax, q, scale, new, first, key, visible, STRIDE: tl.constexpr):
    """Take in the batch's keys `first` + `key`. `visible` is None where every query sees all of them."""
    HEAD: tl.constexpr = q.shape[1]
    channel = tl.arange(0, HEAD)
    values = tl.load(new[0] + first * STRIDE + (key[:, None] * STRIDE + channel[None, :]))
    if q.dtype == tl.int8:
        # Loaded in the values' orientation, the codes would give them their layout, which reads half sectors.
        codes = tl.load(new[1] + first * HEAD + (key[None, :] * HEAD + channel[:, None]))
        products = tl.dot(q, codes, out_dtype=tl.int32).to(tl.float32) * tl.load(new[2] + first + key)[None, :]
    else:
        products = tl.dot(q, tl.load(new[1] + first * STRIDE + (key[None, :] * STRIDE + channel[:, None])))
    if visible is not None:
        products = tl.where(visible, products, MASKED)
    return add_tile(softmax, products, scale, values)


@triton.jit
def _add_batch(
    softmax, q, scale, new, first, length, STRIDE: tl.constexpr, WINDOW: tl.constexpr, TILE: tl.constexpr
):  # fmt: skip
    """Take in the batch's keys for the queries from `first` on. Only the tiles at the window's two edges need masks."""
    QUERIES: tl.constexpr = q.shape[0]
    start, stop = tl.maximum(first - WINDOW + 1, 0) // TILE, tl.cdiv(tl.minimum(first + QUERIES, length), TILE)
    inner_stop = first // TILE
    inner_start = tl.minimum(tl.cdiv(tl.maximum(first + QUERIES - WINDOW, 0), TILE), inner_stop)
    key = tl.arange(0, TILE)
    for tile in tl.range(inner_start, inner_stop):
        softmax = _add_new_keys(softmax, q, scale, new, tile * TILE, key, None, STRIDE)
    inner = inner_stop - inner_start
    for edge in tl.range(start, stop - inner):
        first_key = tl.where(edge < inner_start, edge, edge + inner) * TILE
        age = first - first_key + tl.arange(0, QUERIES)[:, None] - key[None, :]
        inside = tl.where(first_key + key < length, key, 0)
        softmax = _add_new_keys(softmax, q, scale, new, first_key, inside, age.to(tl.uint32) < WINDOW, STRIDE)
    return softmax


@kernel(do_not_specialize=["prefills"])
def _attend_prefills(
    inputs, int8_keys, ring, sinks, batch, out, prefills,
    STRIDE: tl.constexpr, KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD: tl.constexpr, CAPACITY: tl.constexpr,
    WINDOW: tl.constexpr, PREFILLS: tl.constexpr, QUERIES: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    # The last chunks have the most keys to read, so they start first.
    head, chunk = tl.program_id(0), tl.num_programs(1) - 1 - tl.program_id(1)
    if tl.load(batch.chunk_sizes + chunk) < 0:
        return
    first_chunk, first_row, length, start = locate_prefill(batch, chunk, prefills, PREFILLS)
    first, key_head = (chunk - first_chunk) * _CHUNK, head // GROUP
    if first % QUERIES != 0:
        return
    query, channel = first + tl.arange(0, QUERIES), tl.arange(0, HEAD)
    row, inside = first_row + query[:, None], query[:, None] < length
    q = tl.load(inputs.q + row * STRIDE + head * HEAD + channel[None, :], inside, 0.0)
    scale = tl.full((QUERIES,), LOG2_E * HEAD**-0.5, tl.float32)
    softmax = start_softmax(QUERIES, HEAD)
    if sinks is not None:
        softmax = tl.zeros_like(scale) + load_sink(sinks, head), softmax[1] + 1, softmax[2]

    slot = tl.load(batch.slots + first_row).to(tl.int64)
    in_ring = (slot * KEY_HEADS + key_head) * (CAPACITY * HEAD)
    oldest, ring_start = tl.maximum(start + query - WINDOW + 1, 0), tl.maximum(start + first - WINDOW + 1, 0)
    softmax = add_ring(softmax, q, scale, ring, slot, in_ring, oldest, ring_start, start, CAPACITY, _CHUNK)

    at = first_row * STRIDE + key_head * HEAD
    if int8_keys is None:
        softmax = _add_batch(softmax, q, scale, (inputs.v + at, inputs.k + at), first, length, STRIDE, WINDOW, TILE)
    else:
        own = key_head * tl.num_programs(1) + first_chunk
        new = inputs.v + at, int8_keys.codes + own * (_CHUNK * HEAD), int8_keys.scales + own * _CHUNK
        # The scores to come lack q · mean, so those so far have to lose it too.
        offset = tl.sum(q.to(tl.float32) * tl.load(int8_keys.means + own * HEAD + channel)[None, :], 1) * scale
        softmax = softmax[0] - offset, softmax[1], softmax[2]
        codes, code_scale = round_rows(q.to(tl.float32))
        softmax = _add_batch(softmax, codes, scale * code_scale, new, first, length, STRIDE, WINDOW, TILE)
    _, denominator, numerator = softmax
    result = numerator * (1 / tl.where(inside, denominator[:, None], 1.0))
    tl.store(out + (row * KEY_HEADS * GROUP + head) * HEAD + channel[None, :], result, inside)


@kernel(do_not_specialize=["prefills"])
def _store_prefills(
    inputs, ring, batch, prefills,
    STRIDE: tl.constexpr, KEY_HEADS: tl.constexpr, HEAD: tl.constexpr, CAPACITY: tl.constexpr, PREFILLS: tl.constexpr,
):  # fmt: skip
    key_head, chunk = tl.program_id(0), tl.program_id(1)
    if tl.load(batch.chunk_sizes + chunk) < 0:
        return
    first_chunk, first_row, length, start = locate_prefill(batch, chunk, prefills, PREFILLS)
    slot = tl.load(batch.slots + first_row).to(tl.int64)
    token, channel = (chunk - first_chunk) * _CHUNK + tl.arange(0, _CHUNK), tl.arange(0, HEAD)[None, :]
    kept = (token < length) & (token >= length - CAPACITY)  # so that no entry has two writers
    entry = (start + token) % CAPACITY
    source = (first_row + token[:, None]) * STRIDE + key_head * HEAD + channel
    keys, values = locate_head(ring, ((slot * KEY_HEADS + key_head) * CAPACITY + entry[:, None]) * HEAD + channel)
    tl.store(keys, tl.load(inputs.k + source, kept[:, None]), kept[:, None])
    tl.store(values, tl.load(inputs.v + source, kept[:, None]), kept[:, None])
    if ring.ends is not None:
        tl.store(ring.ends + slot * CAPACITY + entry, start + token + 1, kept & (key_head == 0))


def _tiling(gpu: Gpu, head_size: int) -> _Tiling:
    """With small heads the softmax takes longer than the products, so two programs on an SM take turns at each."""
    if not gpu.multiplies_from_shared_memory:
        return _Tiling(64, 64, {"num_warps": 4, "num_stages": 2})
    return _Tiling(128, 64, {"num_warps": 8, "num_stages": 3, "maxnreg": 128 if head_size == 64 else 255})


def attend_prefills(
    gpu: Gpu,
    int8_keys: Int8Keys | None,
    inputs: AttentionInputs,
    ring: Ring,
    batch: Batch,
    out: torch.Tensor,
    window: int,
    sinks: torch.Tensor | None,
) -> None:
    heads, stride = inputs.q.shape[1], inputs.q.stride(0)
    _, key_heads, capacity, size = ring.keys.shape
    chunks, prefills = len(batch.chunk_rows), len(batch.prefill_slots)
    block, tiling = prefill_block(prefills), _tiling(gpu, size)
    if int8_keys is not None:
        quantize_keys(inputs.k, batch, int8_keys)
    _attend_prefills[(heads, chunks)](
        inputs, int8_keys, ring, sinks, batch, out, prefills,
        stride, key_heads, heads // key_heads, size, capacity, window, block, tiling.queries, tiling.keys,
        **tiling.options,
    )  # fmt: skip
    _store_prefills[(key_heads, chunks)](inputs, ring, batch, prefills, stride, key_heads, size, capacity, block)
