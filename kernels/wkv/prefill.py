"""Prefill: the update of `common.py` over whole prompts, in the chunked WY form.

Within a chunk, with g the running sum of the log-decay, scale the rows:

    Ã = −κ·e^(g − log w)     R̃ = r·e^g     B̃ = κ·rate·e^(−g)     K̃ = k·e^(−g)     B̂, K̂ = B̃, K̃ times e^(last g)

    X = (I − strict(Ã B̃ᵀ))⁻¹          W = X Ã             U = X strict(Ã K̃ᵀ) V
    Q = R̃ + tril(R̃ B̃ᵀ) W              Y₀ = tril(R̃ B̃ᵀ) U + tril(R̃ K̃ᵀ) V
    M = Wᵀ B̂                           N = Uᵀ B̂ + Vᵀ K̂

None of that depends on the state, so all chunks are *prepared* at once. A *scan* then carries the state through a
prompt's chunks with one product each, S ← S·e^(last g) + S M + N, and all chunks are *read out* at once from the state
that each began with: Y = Q Sᵀ + Y₀.

A chunk costs the same however few tokens it has, so a tail skips all that and goes a token at a time, after the scan.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F

from rwkv7.kernels.batch import CHUNK, LONGEST_TAIL, Batch
from rwkv7.kernels.functions import LOG2_E
from rwkv7.kernels.language import kernel, tl, triton
from rwkv7.kernels.wkv.common import (
    HEAD,
    HEAD_SIZE,
    Heads,
    WkvInputs,
    WkvWeights,
    group_norm,
    load_float,
    read_out_reference,
    to_heads_reference,
    to_keys,
    to_log_decay,
    to_value,
)
from rwkv7.kernels.wkv.decode import decode_rows, load_weights, locate_head
from rwkv7.kernels.wkv.rounding import round_state_reference, saturate, store_state

_CHUNK, _LONGEST_TAIL = tl.constexpr(CHUNK), tl.constexpr(LONGEST_TAIL)
_LEVELS = tl.constexpr(CHUNK.bit_length() - 1)
LIFT = tl.constexpr(2.0**14)  # keeps the slowest log-decays out of fp16's subnormal range
_READ_OUT_REGISTERS = 128  # or what tails need would leave room for fewer chunks at a time
_REFERENCE_CHUNK = 32  # a CPU pays for every operation, and those within a chunk grow with its length


class PrefillScratch(NamedTuple):
    queries: torch.Tensor  # Q, fp16 (rows, width)
    local: torch.Tensor  # Y₀, likewise
    bonus: torch.Tensor  # likewise
    transitions: torch.Tensor  # M, fp16 (chunks, heads, keys, keys)
    states: torch.Tensor  # N, which the scan replaces with the state before the chunk
    decays: torch.Tensor  # e^(last g), fp32 (chunks, width)
    selectors: torch.Tensor  # from `make_selectors`


def make_selectors(device: torch.device) -> torch.Tensor:
    """Return matrices that pick, for each token of a chunk: itself, the tokens up to it, and the tokens before it."""
    ones = torch.ones(CHUNK, CHUNK, dtype=torch.float16, device=device)
    return torch.stack([ones.tril().triu(), ones.tril(), ones.tril(-1)])


@triton.jit
def half(x):
    return x.to(tl.float16)


@triton.jit
def _tf32(x):
    """Round to tf32, which has the range that e^(±g) needs. Tensor cores would cut the bits off, with a bias."""
    return ((x.to(tl.uint32, bitcast=True) + 0x1000) >> 13 << 13).to(tl.float32, bitcast=True)


@triton.jit
def invert(lower):
    """Return (I − lower)⁻¹ by substitution on doubling blocks. A power series would cancel on repeated tokens."""
    t = tl.arange(0, _CHUNK)
    apart = t[:, None] ^ t[None, :]  # its highest bit is the level at which two tokens' blocks join
    inverse = half(tl.where(apart == 0, 1.0, tl.where(apart == 1, lower, 0.0)))
    lower = half(lower)
    for level in tl.static_range(1, _LEVELS):
        joined = tl.dot(half(tl.dot(inverse, lower)), inverse)
        inverse = inverse + half(joined) * half(apart >> level == 1)
    return inverse


@kernel()
def _prepare(inputs, weights, chunk_rows, chunk_sizes, scratch, WIDTH: tl.constexpr, STRIDE: tl.constexpr):
    chunk = tl.program_id(1)
    first, size = tl.load(chunk_rows + chunk), tl.load(chunk_sizes + chunk)
    if size <= _LONGEST_TAIL:
        return
    t = tl.arange(0, _CHUNK)
    channel = tl.program_id(0) * HEAD + tl.arange(0, HEAD)
    live = (t < size)[:, None]
    at = (first + t)[:, None] * STRIDE + channel[None, :]
    gates = inputs.gates + (first + t)[:, None] * (4 * WIDTH) + channel[None, :]
    to = (first + t)[:, None] * WIDTH + channel[None, :]
    causal, strict = (t[:, None] >= t[None, :]).to(tl.float32), (t[:, None] > t[None, :]).to(tl.float32)
    selectors = scratch.selectors + t[:, None] * _CHUNK + t[None, :]
    itself, up_to = tl.load(selectors), tl.load(selectors + _CHUNK * _CHUNK)
    before = tl.load(selectors + 2 * _CHUNK * _CHUNK)

    # Rows past the end get no decay, key or value, and so leave the state as it is.
    decay_gate, rate_gate = tl.load(gates, live, 0.0), tl.load(gates + WIDTH, live, 0.0)
    r, k = tl.load(inputs.projected + at, live, 0.0), tl.load(inputs.projected + at + WIDTH, live, 0.0)
    v = tl.load(inputs.projected + at + 2 * WIDTH, live, 0.0)
    first_v = tl.load(inputs.first_projected + at + 2 * WIDTH, live, 0.0)
    residual_gate = tl.load(gates + 2 * WIDTH, live, 0.0)
    decay_bias, rate_bias, residual_bias, removal_scale, key_rate, bonus, _, _, _ = load_weights(weights, channel)
    v = half(to_value(v, first_v, residual_gate, residual_bias))
    lifted = half(to_log_decay(decay_gate, decay_bias) * tl.where(live, LIFT, 0.0))
    total_decay = tl.exp2(tl.sum(lifted.to(tl.float32), 0) * (LOG2_E / LIFT))
    tl.store(scratch.decays + chunk * WIDTH + channel, total_decay)

    # A product with the identity widens a tile into the tensor cores' layout. Left to convert it, the compiler works
    # out everything below once for each layout that it is needed in.
    removal, replacement, k = to_keys(tl.dot(itself, k), tl.dot(itself, rate_gate), rate_bias, removal_scale, key_rate)
    r, v = tl.dot(itself, r), tl.dot(itself, v)
    bonus = tl.sum(r * k * bonus.to(tl.float32), 1, keep_dims=True)
    tl.store(scratch.bonus + to, v * bonus, live)
    v = half(v)
    g = tl.dot(up_to, lifted) * (LOG2_E / LIFT)
    growth = tl.exp2(-g)
    r, b, k = r * tl.exp2(g), replacement * growth, k * growth
    b_end, k_end = half(b * total_decay), half(k * total_decay)
    b, k = _tf32(b).T, _tf32(k).T
    rb = half(tl.dot(_tf32(r), b) * causal)
    rk = half(tl.dot(_tf32(r), k) * causal)
    r = half(r)
    a = -removal * tl.exp2(tl.dot(before, lifted) * (LOG2_E / LIFT))
    ak = half(tl.dot(_tf32(a), k) * strict)
    ab = tl.dot(_tf32(a), b) * strict
    a = half(a)
    inverse = invert(ab)
    w = half(tl.dot(inverse, a))
    u = half(tl.dot(half(tl.dot(inverse, ak)), v))

    tl.store(scratch.queries + to, tl.dot(rb, w, r.to(tl.float32)), live)
    tl.store(scratch.local + to, tl.dot(rb, u, tl.dot(rk, v)), live)
    tl.store(locate_head(scratch.transitions, chunk, channel, WIDTH), tl.dot(w.T, b_end))
    tl.store(locate_head(scratch.states, chunk, channel, WIDTH), tl.dot(u.T, b_end, tl.dot(v.T, k_end)))


@kernel()
def _scan(state, batch, scratch, WIDTH: tl.constexpr):
    prefill = tl.program_id(1)
    first, count = tl.load(batch.first_chunks + prefill), tl.load(batch.chunk_counts + prefill)
    slot = tl.load(batch.prefill_slots + prefill)
    if count <= 0:
        return
    channel = tl.program_id(0) * HEAD + tl.arange(0, HEAD)
    position = tl.load(batch.chunk_ends + first + count - 1)
    pointer = locate_head(state, slot, channel, WIDTH)
    matrix = load_float(pointer)

    for chunk in tl.range(first, first + count, num_stages=4):
        chunk = tl.cast(chunk, tl.int32)
        transition = tl.load(locate_head(scratch.transitions, chunk, channel, WIDTH))
        added = load_float(locate_head(scratch.states, chunk, channel, WIDTH))
        decay = tl.load(scratch.decays + chunk * WIDTH + channel)
        before = half(saturate(matrix))
        matrix = tl.dot(before, transition, matrix * decay[None, :] + added)
        tl.store(locate_head(scratch.states, chunk, channel, WIDTH), before)
    store_state(pointer, matrix, position, channel, tl.arange(0, HEAD))


@kernel()
def _read_out(inputs, weights, state, batch, scratch, out, WIDTH: tl.constexpr, STRIDE: tl.constexpr):
    chunk = tl.num_programs(1) - 1 - tl.program_id(1)  # backwards, so that no tail is left to run alone at the end
    first, size = tl.load(batch.chunk_rows + chunk), tl.load(batch.chunk_sizes + chunk)
    if size < 0:
        return
    channel = tl.program_id(0) * HEAD + tl.arange(0, HEAD)
    if size <= _LONGEST_TAIL:
        pointer = locate_head(state, tl.load(batch.slots + first), channel, WIDTH)
        decode_rows(
            inputs, weights, pointer, first, size, tl.load(batch.chunk_ends + chunk), channel, out, WIDTH, STRIDE
        )
        return
    t = tl.arange(0, _CHUNK)
    live = (t < size)[:, None]
    at = (first + t)[:, None] * WIDTH + channel[None, :]
    matrix = tl.load(locate_head(scratch.states, chunk, channel, WIDTH))
    queries, local = tl.load(scratch.queries + at, live, 0.0), tl.load(scratch.local + at, live, 0.0)
    bonus = tl.load(scratch.bonus + at, live)
    gate = tl.load(inputs.gates + ((first + t)[:, None] * 4 + 3) * WIDTH + channel[None, :], live)
    y = tl.dot(queries, matrix.T, local.to(tl.float32))
    y = group_norm(y, tl.load(weights.norm_weight + channel), tl.load(weights.norm_bias + channel), weights.epsilon)
    tl.store(out + at, (y + bonus.to(tl.float32)) * gate.to(tl.float32), live)


def wkv_prefill(
    scratch: PrefillScratch,
    inputs: WkvInputs,
    weights: WkvWeights,
    state: torch.Tensor,
    batch: Batch,
    out: torch.Tensor,
) -> None:
    """Advance the batch's prefills. state: (slots, heads, values, keys); out: (rows, width)."""
    width = out.shape[1]
    heads = width // HEAD_SIZE
    every_chunk, stride = (heads, len(batch.chunk_rows)), inputs.projected.stride(0)
    _prepare[every_chunk](inputs, weights, batch.chunk_rows, batch.chunk_sizes, scratch, width, stride)
    _scan[(heads, len(batch.prefill_slots))](state, batch, scratch, width)
    _read_out[every_chunk](inputs, weights, state, batch, scratch, out, width, stride, maxnreg=_READ_OUT_REGISTERS)


def wkv_prefill_reference(
    inputs: WkvInputs, weights: WkvWeights, state: torch.Tensor, batch: Batch, out: torch.Tensor
) -> None:
    for prefill, slot in enumerate(batch.prefill_slots.tolist()):
        if slot < 0:
            break
        chunk = int(batch.first_chunks[prefill])
        first = int(batch.chunk_rows[chunk])
        rows = slice(first, int(batch.last_rows[first]) + 1)
        end = batch.chunk_ends[chunk + (rows.stop - 1 - first) // CHUNK]
        heads = to_heads_reference(inputs, weights, rows, state.shape[-1])
        matrix = state[slot].float()
        y = _scan_reference(heads, matrix)
        state[slot] = round_state_reference(matrix[None], end[None], state.dtype)[0]
        out[rows] = read_out_reference(y, heads, inputs.gates[rows, 3], weights)


def _scan_reference(heads: Heads, state: torch.Tensor) -> torch.Tensor:
    """Advance S in place, and return S r for every token."""
    tokens = len(heads.r)
    size = min(tokens, _REFERENCE_CHUNK)
    padded = [F.pad(x, (0, 0, 0, 0, 0, -tokens % size)) for x in heads] if tokens % size else heads
    # (chunks, heads, tokens, head size)
    r, log_decay, k, v, removal, replacement = (x.unflatten(0, (-1, size)).transpose(1, 2).contiguous() for x in padded)
    g = log_decay.cumsum(2)
    decay = g.exp()
    a, r, b, k = -removal * (g - log_decay).exp(), r * decay, replacement / decay, k / decay
    identity = torch.eye(size, device=r.device)
    inverse = torch.linalg.solve_triangular(-(a @ b.mT), identity, upper=False, unitriangular=True)
    w, u = inverse @ a, inverse @ (a @ k.mT).tril_(-1) @ v
    rb, y = (r @ b.mT).tril_(), (r @ k.mT).tril_() @ v
    # Forming Q and M would cost a CPU more than it saves, so the loop works from W and U.
    for chunk in range(len(r)):
        removed = torch.baddbmm(u[chunk], w[chunk], state.mT)
        y[chunk].baddbmm_(r[chunk], state.mT).baddbmm_(rb[chunk], removed)
        state.baddbmm_(v[chunk].mT, k[chunk]).baddbmm_(removed.mT, b[chunk]).mul_(decay[chunk, :, -1:])
    return torch.flatten(y.transpose(1, 2), 0, 1)[:tokens]
