"""What the attention kernels share: the ring, and one step of the online softmax.

A query at position p reads the keys of positions p − window + 1 to p, from its slot's ring and from the batch:

    s[j] = q · k[j] / √head size        out = Σ exp(s[j]) v[j] / (exp(sink) + Σ exp(s[j]))

Query head i reads key head ⌊i / group⌋. The kernels keep scores in units of log₂, as `exp2` takes them.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from rwkv7.kernels.functions import LOG2_E
from rwkv7.kernels.language import tl, triton

HEAD_SIZES = (64, 128)  # of the Triton kernels; the reference takes any

MASKED = tl.constexpr(float("-inf"))
_LOWEST = tl.constexpr(-1e30)  # finite, so that a tile with no visible key gives zeros and not NaN


class Ring(NamedTuple):
    """Each slot's last keys and values. Position p lies at p % capacity, and a slot of zeros is empty.

    Only positions before the batch's first are read. So a sequence may go back by n tokens, with nothing to undo, if
    the capacity is at least the window plus n. With `ends`, a sequence may also skip positions: an entry counts only
    if it holds the position that belongs there.
    """

    keys: torch.Tensor  # (slots, key heads, capacity, head size)
    values: torch.Tensor
    ends: torch.Tensor | None = None  # int32 (slots, capacity): each entry's position plus one


class AttentionInputs(NamedTuple):
    """The batch's rows. The three have one row stride, as the parts of a projection do, and may be in fp32."""

    q: torch.Tensor  # (rows, heads, head size)
    k: torch.Tensor  # (rows, key heads, head size)
    v: torch.Tensor

    @classmethod
    def split(cls, projected: torch.Tensor, heads: int, ring: Ring) -> AttentionInputs:
        """Return views of q, k and v, which lie side by side at the start of each row."""
        _, key_heads, _, size = ring.keys.shape
        all_heads = projected[:, : (heads + 2 * key_heads) * size].unflatten(1, (-1, size))
        return cls(*all_heads.split([heads, key_heads, key_heads], 1))


@triton.jit
def locate_head(ring, at):
    """Return pointers to a head's keys and values. In a kernel, `values` is an attribute of every tuple."""
    return ring[0] + at, ring[1] + at


@triton.jit
def start_softmax(ROWS: tl.constexpr, HEAD: tl.constexpr):
    """Return the running maximum, denominator and numerator of queries that have read no key."""
    return tl.full((ROWS,), _LOWEST, tl.float32), tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, HEAD), tl.float32)


@triton.jit
def add_tile(softmax, products, scale, values):
    """Take in a tile whose scores are products · scale. The scale is positive, and has one entry a query."""
    maximum, denominator, numerator = softmax
    new_maximum = tl.maximum(maximum, tl.max(products, 1) * scale)
    weights = tl.exp2(products * scale[:, None] - new_maximum[:, None])
    shrink = tl.exp2(maximum - new_maximum)
    numerator = tl.dot(weights.to(values.dtype), values, numerator * shrink[:, None])
    return new_maximum, denominator * shrink + tl.sum(weights, 1), numerator


@triton.jit
def add_ring(softmax, q, scale, ring, slot, at, oldest, start, stop, CAPACITY: tl.constexpr, TILE: tl.constexpr):
    """Take in positions `start` to `stop` of the head `at`. Each query sees those from its `oldest` on."""
    keys, values = locate_head(ring, at)
    HEAD: tl.constexpr = q.shape[1]
    for first in tl.range(start, stop, TILE):
        position = first + tl.arange(0, TILE)
        entry, inside = (position.to(tl.uint32) % CAPACITY).to(tl.int32), position < stop
        tile = entry[:, None] * HEAD + tl.arange(0, HEAD)[None, :]
        products = tl.dot(q, tl.load(keys + tile, inside[:, None], 0.0).T)
        stored = inside
        if ring.ends is not None:
            stored = tl.load(ring.ends + slot * CAPACITY + entry, inside, 0) == position + 1
        products = tl.where(tl.where(stored, position, -1)[None, :] >= oldest[:, None], products, MASKED)
        softmax = add_tile(softmax, products, scale, tl.load(values + tile, inside[:, None], 0.0))
    return softmax


@triton.jit
def load_sink(sinks, head):
    return tl.load(sinks + head).to(tl.float32) * LOG2_E
