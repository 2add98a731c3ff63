"""Decode: one query for each head, over the ring and its own key. `common.py` has the formula.

A program takes the query heads of one key head. With few sequences, several programs split the ring between them, and
a second kernel merges their results in a fixed order. The new key replaces one that has left the window, so it can be
written while the others are read.
"""

from __future__ import annotations

import torch

from rwkv7.kernels.attention.common import AttentionInputs, Ring, add_ring, load_sink, locate_head, start_softmax
from rwkv7.kernels.batch import Batch
from rwkv7.kernels.functions import LOG2_E
from rwkv7.kernels.gpu import Gpu, start_next_kernel, wait_for_inputs
from rwkv7.kernels.language import kernel, tl, triton

_FEWEST_DOT_ROWS = 16
_MOST_PROGRAMS_PER_SM = 6
_MOST_SPLITS = 32
_OTHER_SHARED_BYTES = 2**12
_STAGES = 3


@triton.jit
def _add_score(softmax, score, v):
    maximum, denominator, numerator = softmax
    new_maximum = tl.maximum(maximum, score)
    weight, shrink = tl.exp2(score - new_maximum), tl.exp2(maximum - new_maximum)
    numerator = numerator * shrink[:, None] + weight[:, None] * v.to(tl.float32)[None, :]
    return new_maximum, denominator * shrink + weight, numerator


@kernel()
def _attend_decodes(
    inputs, ring, sinks, slots, decode_ends, partials, out,
    STRIDE: tl.constexpr, KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD: tl.constexpr, CAPACITY: tl.constexpr,
    WINDOW: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    start_next_kernel(OVERLAP)
    split, key_head, row = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    splits = tl.num_programs(0)
    slot, position = tl.load(slots + row).to(tl.int64), tl.load(decode_ends + row) - 1
    if position < 0:
        wait_for_inputs(OVERLAP)
        return
    at = (slot * KEY_HEADS + key_head) * (CAPACITY * HEAD)
    oldest = tl.maximum(position - WINDOW + 1, 0)
    share = tl.cdiv(position - oldest, splits * TILE) * TILE
    start = oldest + split * share
    wait_for_inputs(OVERLAP)

    channel, in_group = tl.arange(0, HEAD), tl.arange(0, ROWS) < GROUP
    head = key_head * GROUP + tl.arange(0, ROWS) % GROUP
    q = tl.load(inputs.q + row * STRIDE + head[:, None] * HEAD + channel[None, :]).to(tl.float16)
    k = tl.load(inputs.k + row * STRIDE + key_head * HEAD + channel).to(tl.float16)
    v = tl.load(inputs.v + row * STRIDE + key_head * HEAD + channel).to(tl.float16)
    scale = tl.full((ROWS,), LOG2_E * HEAD**-0.5, tl.float32)
    stop, every_key = tl.minimum(start + share, position), tl.zeros((ROWS,), tl.int32)
    softmax = add_ring(start_softmax(ROWS, HEAD), q, scale, ring, slot, at, every_key, start, stop, CAPACITY, TILE)
    if split == 0:
        if sinks is not None:
            softmax = _add_score(softmax, load_sink(sinks, head), tl.zeros_like(v))
        softmax = _add_score(softmax, tl.sum(q.to(tl.float32) * k.to(tl.float32)[None, :], 1) * scale, v)
        entry = position % CAPACITY
        key, value = locate_head(ring, at + entry * HEAD + channel)
        tl.store(key, k)
        tl.store(value, v)
        if ring.ends is not None:
            tl.store(ring.ends + slot * CAPACITY + entry, position + 1, key_head == 0)

    maximum, denominator, numerator = softmax
    head += row * KEY_HEADS * GROUP
    if partials is None:
        tl.store(out + head[:, None] * HEAD + channel[None, :], numerator / denominator[:, None], in_group[:, None])
    else:
        partials += (head * splits + split) * (HEAD + 4)
        tl.store(partials[:, None] + channel[None, :], numerator, in_group[:, None])
        tl.store(partials + HEAD, maximum, in_group)
        tl.store(partials + HEAD + 1, denominator, in_group)


@kernel(do_not_specialize=["splits"])
def _merge_splits(partials, decode_ends, out, splits, HEAD: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr):
    start_next_kernel(OVERLAP)
    row = tl.program_id(1)
    head = row * tl.num_programs(0) + tl.program_id(0)
    split, channel = tl.arange(0, BLOCK), tl.arange(0, HEAD)
    partials += (head * splits + split) * (HEAD + 4)
    inside = split < splits
    wait_for_inputs(OVERLAP)
    maxima, denominators = tl.load(partials + HEAD, inside, float("-inf")), tl.load(partials + HEAD + 1, inside, 0.0)
    numerators = tl.load(partials[:, None] + channel[None, :], inside[:, None], 0.0)
    if tl.load(decode_ends + row) > 0:
        shrink = tl.exp2(maxima - tl.max(maxima))
        tl.store(out + head * HEAD + channel, tl.sum(numerators * shrink[:, None], 0) / tl.sum(denominators * shrink))


def partials_size(gpu: Gpu, group: int, head_size: int) -> int:
    """Return how many floats the splits' results take at most: a numerator, maximum and denominator each, aligned."""
    return _MOST_PROGRAMS_PER_SM * gpu.sm_count * group * (head_size + 4)


def _plan(gpu: Gpu, head_size: int) -> tuple[int, int]:
    """Return the keys in a tile, and how many programs run at once. Splits beyond those would only wait their turn."""
    tile = head_size if gpu.is_data_centre else 64
    queued_bytes = (_STAGES - 1) * 2 * tile * head_size * 2
    return tile, min(gpu.shared_memory // (queued_bytes + _OTHER_SHARED_BYTES), _MOST_PROGRAMS_PER_SM) * gpu.sm_count


def attend_decodes(
    gpu: Gpu,
    partials: torch.Tensor,
    inputs: AttentionInputs,
    ring: Ring,
    batch: Batch,
    out: torch.Tensor,
    window: int,
    sinks: torch.Tensor | None,
) -> None:
    decodes, heads = len(batch.decode_ends), inputs.q.shape[1]
    _, key_heads, capacity, size = ring.keys.shape
    group, overlap = heads // key_heads, gpu.overlap(len(out))
    tile, resident = _plan(gpu, size)
    splits = min(resident // (decodes * key_heads), triton.cdiv(window, tile), _MOST_SPLITS)
    _attend_decodes[(max(splits, 1), key_heads, decodes)](
        inputs, ring, sinks, batch.slots, batch.decode_ends, partials if splits > 1 else None, out,
        inputs.q.stride(0), key_heads, group, size, capacity, window,
        max(triton.next_power_of_2(group), _FEWEST_DOT_ROWS), tile,
        num_warps=size // 32, num_stages=_STAGES, **overlap,
    )  # fmt: skip
    if splits > 1:
        _merge_splits[(heads, decodes)](partials, batch.decode_ends, out, splits, size, _MOST_SPLITS, **overlap)
