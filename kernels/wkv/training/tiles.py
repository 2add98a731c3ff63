"""What the training kernels share: the recurrence's inputs, and packed sequences cut into a tile a chunk and head."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch

from rwkv7.kernels.batch import CHUNK
from rwkv7.kernels.functions import LOG2_E
from rwkv7.kernels.language import INTERPRETED, tl, triton
from rwkv7.kernels.wkv.common import HEAD
from rwkv7.kernels.wkv.tiles import LIFT, TOKENS, half


class RecurrenceInputs(NamedTuple):
    """The inputs of S ← S·diag(eʷ) + (S a) bᵀ + v kᵀ and y = S r, or their gradients: (tokens, heads, head size)."""

    r: torch.Tensor
    w: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    a: torch.Tensor
    b: torch.Tensor


class Chunks(NamedTuple):
    """int32 tables. Each ends with the total, so an entry and the next one are a range."""

    first_rows: torch.Tensor  # of each chunk
    first_chunks: torch.Tensor  # of each sequence

    @classmethod
    def cut(cls, lengths: Sequence[int], device: torch.device) -> Chunks:
        sizes = [min(CHUNK, length - start) for length in lengths for start in range(0, length, CHUNK)]
        counts = [-(-length // CHUNK) for length in lengths]
        tables = (list(accumulate(each, initial=0)) for each in (sizes, counts))
        return cls(*(torch.tensor(table, dtype=torch.int32, device=device) for table in tables))


@triton.jit
def locate_rows(chunks, WIDTH: tl.constexpr):
    """Return the offsets of this program's head and chunk among the tokens, and which of its rows exist."""
    chunk, head = tl.program_id(0) // (WIDTH // HEAD), tl.program_id(0) % (WIDTH // HEAD)
    first, end = tl.load(chunks.first_rows + chunk), tl.load(chunks.first_rows + chunk + 1)
    t = tl.arange(0, TOKENS)[:, None]
    return first.to(tl.int64) * WIDTH + head * HEAD + (t * WIDTH + tl.arange(0, HEAD)[None, :]), t < end - first


@triton.jit
def locate_tile(index):
    """Return the offsets of one square tile. Those of a chunk's heads are neighbours, as their programs are."""
    return index.to(tl.int64) * (HEAD * HEAD) + (tl.arange(0, HEAD)[:, None] * HEAD + tl.arange(0, HEAD)[None, :])


@triton.jit
def load_unit(peaks, index, WIDTH: tl.constexpr):
    """Return the power of two that a head's values are divided by."""
    peak = tl.maximum(tl.load(peaks + index % (WIDTH // HEAD)).to(tl.float32), 1e-30)
    return (peak.to(tl.uint32, bitcast=True) >> 23 << 23).to(tl.float32, bitcast=True)


@triton.jit
def load_half(pointer, live, factor=1.0):
    """Load rows as fp16. Those past the end get no decay, key or value, and so leave the state as it is."""
    return half(tl.load(pointer, live, 0.0).to(tl.float32) * factor)


@triton.jit
def orient(tokens, at, live, BACKWARD: tl.constexpr):
    """Return the chunk's decay, and what plays the parts of R̃, K̃, Ã and B̃ in this direction, for `load_rows`."""
    t = tl.arange(0, TOKENS)
    lifted = load_half(tokens.w + at, live, LIFT)
    g = tl.dot(half(t[:, None] >= t[None, :]), lifted) * (LOG2_E / LIFT)
    before = tl.dot(half(t[:, None] > t[None, :]), lifted) * (LOG2_E / LIFT)
    last = tl.sum(lifted.to(tl.float32), 0) * (LOG2_E / LIFT)
    if BACKWARD:
        r, k, a, b = (tokens.k, last - g), (tokens.r, g - last), (tokens.b, last - g), (tokens.a, before - last)
    else:
        r, k, a, b = (tokens.r, g), (tokens.k, -g), (tokens.a, before), (tokens.b, -g)
    return tl.exp2(last), r, k, a, b


@triton.jit
def load_rows(part, at, live):
    """Load and scale rows. A product with the identity puts them in the tensor cores' layout, as in `prefill.py`."""
    t = tl.arange(0, TOKENS)
    return tl.dot(half(t[:, None] == t[None, :]), load_half(part[0] + at, live)) * tl.exp2(part[1])


@triton.jit
def make_masks(BACKWARD: tl.constexpr):
    """Return the causal masks of R̃ B̃ᵀ, R̃ K̃ᵀ, Ã B̃ᵀ and Ã K̃ᵀ. A token's a acts first and its r last."""
    t = tl.arange(0, TOKENS)
    if BACKWARD:
        others, own_too = t[:, None] < t[None, :], t[:, None] <= t[None, :]
        rb, ak = others, own_too
    else:
        others, own_too = t[:, None] > t[None, :], t[:, None] >= t[None, :]
        rb, ak = own_too, others
    return rb, own_too, others, ak


@triton.jit
def _cut(x):
    return (x.to(tl.uint32, bitcast=True) >> 16 << 16).to(tl.float32, bitcast=True)


@triton.jit
def split(x):
    """Return x as the sum of two bf16 tiles, which have 16 bits of precision and the range that e^(±g) needs."""
    high = _cut(x)
    return (high, _cut(x - high)) if INTERPRETED else (high.to(tl.bfloat16), (x - high).to(tl.bfloat16))


@triton.jit
def split_dot(left, right, total=None):
    return tl.dot(left[0], right[0], tl.dot(left[0], right[1], tl.dot(left[1], right[0], total)))


def live_rows_reference(chunks: Chunks) -> torch.Tensor:
    """Return which rows exist: (chunks, tokens)."""
    sizes = chunks.first_rows.diff()
    return torch.arange(int(sizes.max()), device=sizes.device) < sizes[:, None]


def to_tiles_reference(x: torch.Tensor, live: torch.Tensor) -> torch.Tensor:
    """Rearrange (tokens, heads, head size) as (chunks, heads, tokens, head size), in fp32 or wider."""
    tiles = x.new_zeros((*live.shape, *x.shape[1:]), dtype=torch.promote_types(x.dtype, torch.float32))
    tiles[live] = x.to(tiles.dtype)
    return tiles.transpose(1, 2).contiguous()


def from_tiles_reference(tiles: torch.Tensor, live: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tiles.transpose(1, 2)[live].to(dtype)
