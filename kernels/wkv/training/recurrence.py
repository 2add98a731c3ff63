"""Training: the recurrence over packed sequences, forward in time for its outputs and backward for their gradients.

With the scaled rows of `prefill.py`, and Z holding S a for each token of a chunk:

    Z = W Sᵀ + U          W = X Ã          U = X strict(Ã K̃ᵀ) V          X = (I − strict(Ã B̃ᵀ))⁻¹
    Y = R̃ Sᵀ + tril(R̃ B̃ᵀ) Z + tril(R̃ K̃ᵀ) V
    S ← S·e^(last g) + Zᵀ B̂ + Vᵀ K̂

Transposing these gives the same equations with time reversed, r and k swapped, and a and b swapped. Given dY in place
of V and the gradient of the last state, the same sweep therefore yields dV in place of Y, the gradient of the first
state, and in place of Z the gradient of S a. That takes care of the scan, the WY factors and the inverse.

On repeated tokens S grows while S a stays small, and the gradient of b is proportional to S a. Serving's arithmetic
would get it wrong by several per cent, so here the scores, the solve and the product with S all carry extra bits.
"""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple

import torch

from rwkv7.kernels.language import kernel, tl, triton
from rwkv7.kernels.wkv.common import HEAD, HEAD_SIZE
from rwkv7.kernels.wkv.tiles import half, invert
from rwkv7.kernels.wkv.training.tiles import (
    Chunks,
    RecurrenceInputs,
    from_tiles_reference,
    live_rows_reference,
    load_half,
    load_rows,
    load_unit,
    locate_rows,
    locate_tile,
    make_masks,
    orient,
    split,
    split_dot,
    to_tiles_reference,
)

_SCAN_ROWS = 16  # of a state, to a program: they do not mix, and the scan is bound by latency
_VALUES = tl.constexpr(_SCAN_ROWS)


class Trace(NamedTuple):
    """What a sweep leaves for `gradients`.

    A sweep is linear in the values and the state. The kernels divide both by the power of two below each head's peak,
    so that fp16 holds a gradient of any size, and the trace stays in that unit.
    """

    states: torch.Tensor  # S as it enters each chunk: (chunks, heads, values, keys)
    removed: torch.Tensor  # Zᵀ: (chunks, heads, values, tokens)
    peaks: torch.Tensor  # (heads,)


class _Factors(NamedTuple):
    """A tile for each chunk and head, in fp16 but for the last two. Uᵀ waits in the trace, where Zᵀ replaces it."""

    removals: torch.Tensor  # W
    replacements: torch.Tensor  # B̂
    queries: torch.Tensor  # R̃
    scores: torch.Tensor  # tril(R̃ B̃ᵀ)
    local: torch.Tensor  # tril(R̃ K̃ᵀ) V
    added: torch.Tensor  # Vᵀ K̂
    decays: torch.Tensor  # e^(last g): (chunks, width)


@triton.jit
def _score(readers, writers, mask):
    return tl.where(mask, split_dot(readers, (writers[0].T, writers[1].T)), 0.0)


@triton.jit
def _solve(inverse, scores, right):
    """(I − scores)⁻¹ right. The inverse takes differences of nearly equal rows, so the result is refined once."""
    rough = half(tl.dot(inverse, half(right)))
    residual = tl.dot(scores, rough, right - rough.to(tl.float32))
    return tl.dot(inverse, half(residual), rough.to(tl.float32))


@kernel()
def _factorise(tokens, chunks, factors, trace, WIDTH: tl.constexpr, BACKWARD: tl.constexpr):
    index = tl.program_id(0)
    at, live = locate_rows(chunks, WIDTH)
    tile = locate_tile(index)
    v = load_half(tokens.v + at, live, 1 / load_unit(trace.peaks, index, WIDTH))
    decay, r, k, a, b = orient(tokens, at, live, BACKWARD)
    rb_mask, rk_mask, ab_mask, ak_mask = make_masks(BACKWARD)
    tl.store(factors.decays + index.to(tl.int64) * HEAD + tl.arange(0, HEAD), decay)

    k = load_rows(k, at, live)
    tl.store(factors.added + tile, tl.dot(v.T, half(k * decay)))
    k = split(k)
    b = load_rows(b, at, live)
    tl.store(factors.replacements + tile, b * decay)
    b = split(b)
    r = load_rows(r, at, live)
    tl.store(factors.queries + tile, r)
    r = split(r)
    tl.store(factors.scores + tile, _score(r, b, rb_mask))
    tl.store(factors.local + tile, tl.dot(half(_score(r, k, rk_mask)), v))

    a = load_rows(a, at, live)
    ak, ab = half(_score(split(a), k, ak_mask)), _score(split(a), b, ab_mask)
    inverse = invert(half(ab))
    tl.store(factors.removals + tile, _solve(inverse, half(ab), a))
    tl.store(trace.removed + tile, half(_solve(inverse, half(ab), tl.dot(ak, v))).T)


@kernel()
def _carry(first_states, last_states, chunks, factors, trace, WIDTH: tl.constexpr, BACKWARD: tl.constexpr):
    index = tl.program_id(0)
    sequence, head = index // (WIDTH // HEAD), index % (WIDTH // HEAD)
    first, end = tl.load(chunks.first_chunks + sequence), tl.load(chunks.first_chunks + sequence + 1)
    unit = load_unit(trace.peaks, index, WIDTH)
    rows = (tl.program_id(1) * _VALUES + tl.arange(0, _VALUES))[:, None] * HEAD + tl.arange(0, HEAD)[None, :]
    own = index.to(tl.int64) * (HEAD * HEAD) + rows
    state = tl.load(first_states + own).to(tl.float32) / unit

    for step in tl.range(end - first, num_stages=4):
        chunk = end - 1 - step if BACKWARD else first + step
        at = chunk.to(tl.int64) * (WIDTH // HEAD) + head
        tile, part = locate_tile(at), at * (HEAD * HEAD) + rows
        removals, replacements = tl.load(factors.removals + tile), tl.load(factors.replacements + tile)
        removed, added = tl.load(trace.removed + part), tl.load(factors.added + part)
        decay = tl.load(factors.decays + at * HEAD + tl.arange(0, HEAD))
        high = half(state)
        low = half(state - high.to(tl.float32))
        removed = half(tl.dot(low, removals.T, tl.dot(high, removals.T, removed.to(tl.float32))))
        state = tl.dot(removed, replacements, state * decay[None, :] + added)
        tl.store(trace.states + part, high)
        tl.store(trace.removed + part, removed)
    tl.store(last_states + own, state * unit)


@kernel()
def _emit(chunks, factors, trace, out, WIDTH: tl.constexpr):
    index = tl.program_id(0)
    at, live = locate_rows(chunks, WIDTH)
    tile = locate_tile(index)
    y = tl.load(factors.local + tile).to(tl.float32)
    y = tl.dot(tl.load(factors.queries + tile), tl.load(trace.states + tile).T, y)
    y = tl.dot(tl.load(factors.scores + tile), tl.load(trace.removed + tile).T, y)
    tl.store(out + at, y * load_unit(trace.peaks, index, WIDTH), live)


def sweep(
    tokens: RecurrenceInputs, states: torch.Tensor, chunks: Chunks, *, backward: bool
) -> tuple[torch.Tensor, torch.Tensor, Trace]:
    """Return S r for every token, and each sequence's last state. states: (sequences, heads, values, keys)."""
    v, count, (sequences, heads) = tokens.v, len(chunks.first_rows) - 1, states.shape[:2]
    width = heads * HEAD_SIZE

    def tiles(dtype: torch.dtype = torch.float16) -> torch.Tensor:
        return v.new_empty((count, heads, HEAD_SIZE, HEAD_SIZE), dtype=dtype)

    largest = torch.linalg.vector_norm
    trace = Trace(tiles(), tiles(), largest(v, torch.inf, (0, 2)).maximum(largest(states, torch.inf, (0, 2, 3))))
    decays = v.new_empty((count, width), dtype=torch.float32)
    factors = _Factors(tiles(), tiles(), tiles(), tiles(), tiles(), tiles(torch.float32), decays)
    out, last_states = torch.empty_like(v), torch.empty_like(states)
    _factorise[(count * heads,)](tokens, chunks, factors, trace, width, backward)
    _carry[(sequences * heads, HEAD_SIZE // _SCAN_ROWS)](states, last_states, chunks, factors, trace, width, backward)
    _emit[(count * heads,)](chunks, factors, trace, out, width)
    return out, last_states, trace


def sweep_reference(
    tokens: RecurrenceInputs, states: torch.Tensor, chunks: Chunks, *, backward: bool
) -> tuple[torch.Tensor, torch.Tensor, Trace]:
    live = live_rows_reference(chunks)
    r, w, k, v, a, b = (to_tiles_reference(x, live) for x in tokens)
    up_to = w.cumsum(2).exp_()
    before, decay = up_to / w.exp(), up_to[:, :, -1:]
    if backward:
        rest = decay / up_to
        r, k, a, b = k * rest, r / rest, b * rest, a * before / decay
        rb, rk, ak = (r @ b.mT).triu_(1), (r @ k.mT).triu_(), (a @ k.mT).triu_()
    else:
        r, k, a, b = r * up_to, k / up_to, a * before, b / up_to
        rb, rk, ak = (r @ b.mT).tril_(), (r @ k.mT).tril_(), (a @ k.mT).tril_(-1)
    identity = torch.eye(live.shape[1], dtype=r.dtype, device=r.device)
    inverse = torch.linalg.solve_triangular(-(a @ b.mT), identity, upper=backward, unitriangular=True)
    removals, removed, added = inverse @ a, (inverse @ ak @ v).mT.contiguous(), v.mT @ k

    entering, last_states = torch.empty_like(added), torch.empty_like(states)
    for sequence, (first, end) in enumerate(pairwise(chunks.first_chunks.tolist())):
        state = states[sequence].to(r.dtype)
        for chunk in range(first, end)[:: -1 if backward else 1]:
            entering[chunk] = state
            removed[chunk].baddbmm_(state, removals[chunk].mT)
            state = (state + added[chunk]).baddbmm_(removed[chunk], b[chunk]).mul_(decay[chunk])
        last_states[sequence] = state
    y = r @ entering.mT + rb @ removed.mT + rk @ v
    return from_tiles_reference(y, live, tokens.v.dtype), last_states, Trace(entering, removed, r.new_ones(r.shape[1]))
