"""A prefill's keys in int8: k − mean ≈ codes · scale, with a scale for each row of a head.

Keys share large offsets, which would take up the codes' range. So their mean over the prefill is removed: softmax
ignores what is added to all of a query's scores.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from rwkv7.kernels.attention.chunks import locate_prefill, prefill_block
from rwkv7.kernels.batch import CHUNK, Batch
from rwkv7.kernels.language import kernel, tl, triton

_CHUNK = tl.constexpr(CHUNK)
_ROUNDER = tl.constexpr(1.5 * 2**23)  # adding it leaves the nearest integer in a float's low bits


class Int8Keys(NamedTuple):
    """Laid out by chunk, so that every prefill's tiles are aligned."""

    codes: torch.Tensor  # (key heads, chunks, CHUNK, head size)
    scales: torch.Tensor  # (key heads, chunks, CHUNK)
    sums: torch.Tensor  # (key heads, chunks, head size)
    means: torch.Tensor  # the same, at each prefill's first chunk

    @classmethod
    def allocate(cls, chunks: int, key_heads: int, head_size: int, device: torch.device) -> Int8Keys:
        codes = torch.empty(key_heads, chunks, CHUNK, head_size, dtype=torch.int8, device=device)
        sums, means = torch.empty(2, key_heads, chunks, head_size, device=device)
        return cls(codes, torch.empty(key_heads, chunks, CHUNK, device=device), sums, means)


@triton.jit
def round_rows(x):
    """Return the int8 codes of fp32 rows, and each row's scale, which is positive."""
    scale = tl.maximum(tl.max(tl.abs(x), 1), 1e-12) / 127
    return (x * (1 / scale)[:, None] + _ROUNDER).to(tl.int32, bitcast=True).to(tl.int8), scale


@triton.jit
def _load_chunk(k, batch, chunk, key_head, STRIDE: tl.constexpr, HEAD: tl.constexpr):
    token = tl.arange(0, _CHUNK)[:, None]
    at = (tl.load(batch.chunk_rows + chunk) + token) * STRIDE + key_head * HEAD + tl.arange(0, HEAD)[None, :]
    return tl.load(k + at, token < tl.load(batch.chunk_sizes + chunk), 0.0).to(tl.float32)


@kernel()
def _sum_keys(k, batch, sums, STRIDE: tl.constexpr, HEAD: tl.constexpr):
    key_head, chunk = tl.program_id(0), tl.program_id(1)
    total = tl.sum(_load_chunk(k, batch, chunk, key_head, STRIDE, HEAD), 0)
    tl.store(sums + (key_head * tl.num_programs(1) + chunk) * HEAD + tl.arange(0, HEAD), total)


@kernel(do_not_specialize=["prefills"])
def _quantize_keys(k, batch, keys, prefills, STRIDE: tl.constexpr, HEAD: tl.constexpr, PREFILLS: tl.constexpr):
    key_head, chunk = tl.program_id(0), tl.program_id(1)
    if tl.load(batch.chunk_sizes + chunk) < 0:
        return
    rows = _load_chunk(k, batch, chunk, key_head, STRIDE, HEAD)
    first_chunk, _, length, _ = locate_prefill(batch, chunk, prefills, PREFILLS)
    own, channel, token = key_head * tl.num_programs(1), tl.arange(0, HEAD), tl.arange(0, _CHUNK)
    chunks, total = tl.cdiv(length, _CHUNK), tl.zeros((_CHUNK, HEAD), tl.float32)
    for first in tl.range(0, chunks, _CHUNK):
        summed = first + token[:, None]
        total += tl.load(keys.sums + (own + first_chunk + summed) * HEAD + channel[None, :], summed < chunks, 0.0)
    mean = tl.sum(total, 0) / length
    codes, scales = round_rows(rows - mean[None, :])
    at = (own + chunk) * _CHUNK + token
    tl.store(keys.codes + at[:, None] * HEAD + channel[None, :], codes)
    tl.store(keys.scales + at, scales)
    tl.store(keys.means + (own + chunk) * HEAD + channel, mean, chunk == first_chunk)


def quantize_keys(k: torch.Tensor, batch: Batch, keys: Int8Keys) -> None:
    _, key_heads, size = k.shape
    grid, prefills = (key_heads, len(batch.chunk_rows)), len(batch.prefill_slots)
    _sum_keys[grid](k, batch, keys.sums, k.stride(0), size)
    _quantize_keys[grid](k, batch, keys, prefills, k.stride(0), size, prefill_block(prefills))
