"""Prefill: the update of `common.py` over whole prompts, in the chunked WY form and in one kernel.

Within a chunk, with g the running sum of the log-decay, scale the rows:

    Ã = −κ·e^(g − log w)     R̃ = r·e^g     B̃ = κ·rate·e^(−g)     K̃ = k·e^(−g)     B̂, K̂ = B̃, K̃ times e^(last g)

    X = (I − strict(Ã B̃ᵀ))⁻¹          W = X Ã             U = X strict(Ã K̃ᵀ)
    Q = R̃ + tril(R̃ B̃ᵀ) W              P = tril(R̃ K̃ᵀ) + tril(R̃ B̃ᵀ) U
    M = Wᵀ B̂                           N = (U V)ᵀ B̂ + Vᵀ K̂

None of that depends on the state, so a program for each chunk and head works it out, from the low-rank inner values
on. It then waits for the state from the chunk before it, passes S·e^(last g) + S M + N on to the next, and reads out
Y = Q Sᵀ + P V. Only the state goes through memory. A GPU starts programs in the order of their indices, so the one that
is waited for is always running or done.

A chunk costs the same however few tokens it has, so a tail skips all that and goes a token at a time.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F

from rwkv7.kernels.batch import CHUNK, LONGEST_TAIL, Batch
from rwkv7.kernels.functions import LOG2_E
from rwkv7.kernels.gpu import Gpu, prefetch, wait_for_inputs
from rwkv7.kernels.language import kernel, tl, triton
from rwkv7.kernels.matmul.expand import RANK_MULTIPLE, Expansion
from rwkv7.kernels.wkv.common import (
    HEAD,
    HEAD_SIZE,
    Heads,
    WkvInputs,
    WkvWeights,
    group_norm,
    read_out_reference,
    to_heads_reference,
    to_keys,
    to_log_decay,
    to_value,
)
from rwkv7.kernels.wkv.decode import decode_rows, locate_head
from rwkv7.kernels.wkv.rounding import round_state_reference, store_state
from rwkv7.kernels.wkv.tiles import (
    LIFT,
    TOKENS,
    afresh,
    finish_stage,
    flatten,
    held_like,
    invert,
    narrow,
    pinned,
    to_tf32,
    triangle,
    unflatten,
)

_LONGEST_TAIL, _RANK_MULTIPLE = tl.constexpr(LONGEST_TAIL), tl.constexpr(RANK_MULTIPLE)
_UNLIFT = tl.constexpr(1 / LIFT)
_REGISTERS = 255  # the most that a thread can have. Three programs on an SM would spill, and be slower than two.
_REFERENCE_CHUNK = 32  # a CPU pays for every operation, and those within a chunk grow with its length


class PrefillScratch(NamedTuple):
    carried: torch.Tensor  # fp32 (rows, width): in a chunk's rows, the state that it passes on
    arrived: torch.Tensor  # int32 (chunks, heads): whether a chunk's state is there. All zero between launches.


@triton.jit
def _expand_gates(
    inputs, expansion, row, channel,
    FIRST: tl.constexpr, END: tl.constexpr, DEPTH: tl.constexpr,
    BOUNDS: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr,
):  # fmt: skip
    """Return gates FIRST up to END. They share a loop, so that their loads are under way together."""
    k = tl.arange(0, DEPTH)
    inner = inputs.projected + row[:, None] * STRIDE + 3 * WIDTH + k[None, :]
    expansion += channel[None, :] * BOUNDS[4] + k[:, None]
    gates, largest_rank = (), 0
    for i in tl.static_range(FIRST, END):
        gates += (tl.zeros((row.shape[0], HEAD), tl.float32),)
        largest_rank = max(largest_rank, BOUNDS[i + 1] - BOUNDS[i])
    for offset in tl.range(0, largest_rank, DEPTH, num_stages=3):
        sums = ()
        for i in tl.static_range(FIRST, END):
            start = BOUNDS[i] + offset
            inside = k < BOUNDS[i + 1] - start
            left, right = tl.load(inner + start, inside[None, :], 0.0), tl.load(expansion + start, inside[:, None], 0.0)
            sums += (tl.dot(left, right, gates[i - FIRST]),)
        gates = sums
    return gates


@triton.jit
def _place_in_sequence(batch, chunk, first):
    """Return a chunk's slot, the tokens read once it is done, and whether it follows another chunk."""
    return tl.load(batch.slots + first), tl.load(batch.chunk_ends + chunk), tl.load(batch.last_rows + first) < 0


@triton.jit
def _wait_for_state(arrived):
    while tl.atomic_cas(arrived, 1, 0, sem="acquire") == 0:
        pass


@triton.jit
def _decode_tail(
    inputs, expansion, weights, state, batch, chunk, first, size, channel, arrived, out,
    BOUNDS: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr,
):  # fmt: skip
    slot, end, follows = _place_in_sequence(batch, chunk, first)
    t = tl.arange(0, 16)  # the fewest rows of a product
    row = first + tl.minimum(t, size - 1)
    gates = _expand_gates(inputs, expansion, row, channel, 0, 4, _RANK_MULTIPLE, BOUNDS, WIDTH, STRIDE)
    for i in tl.static_range(4):
        tl.store(inputs.gates + (row[:, None] * 4 + i) * WIDTH + channel[None, :], gates[i], (t < size)[:, None])
    if follows:
        _wait_for_state(arrived)
    tl.debug_barrier()
    pointer = locate_head(state, slot, channel, WIDTH)
    decode_rows(inputs, weights, pointer, first, size, end, channel, out, WIDTH, STRIDE)


@triton.jit
def _load_chunk(
    inputs, expansion, weights, row, size, channel, BOUNDS: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr
):
    """Return r, the log₂-decay times LIFT, k, v, −κ, κ·rate, and each token's bonus."""
    # Rows past the end repeat the last one. They get no decay or key, and so leave the state as it is.
    live = (tl.arange(0, TOKENS) < size)[:, None]
    at = row[:, None] * STRIDE + channel[None, :]
    decay_bias, residual_bias = tl.load(weights.decay_bias + channel), tl.load(weights.residual_bias + channel)
    v, first_v = tl.load(inputs.projected + at + 2 * WIDTH), tl.load(inputs.first_projected + at + 2 * WIDTH)
    gates = _expand_gates(inputs, expansion, row, channel, 0, 3, _RANK_MULTIPLE, BOUNDS, WIDTH, STRIDE)
    v, first_v = held_like(v, gates[0]), held_like(first_v, gates[0])
    r, k = tl.load(inputs.projected + at), tl.load(inputs.projected + at + WIDTH, live, 0.0)
    v = narrow(to_value(v, first_v, gates[2], residual_bias))
    lifted = narrow(to_log_decay(gates[0], decay_bias) * tl.where(live, LIFT * LOG2_E, 0.0))
    rate_bias, removal_scale = tl.load(weights.rate_bias + channel), tl.load(weights.removal_scale + channel)
    key_rate, bonus = tl.load(weights.key_rate + channel), tl.load(weights.bonus + channel)
    finish_stage(size)

    r, k = held_like(r, gates[1]), held_like(k, gates[1])
    removal, replacement, k = to_keys(k, gates[1], rate_bias, removal_scale, key_rate)
    removal = narrow(removal * -1.0)
    bonus = tl.sum(r.to(tl.float32) * k * bonus.to(tl.float32), 1, keep_dims=True)
    return r, lifted, k, v, removal, replacement, bonus


@triton.jit
def _total_decay(lifted):
    """Return e^(last g) in every row. A thread holds two rows, eight apart, and works out only one."""
    total = tl.dot(tl.full((TOKENS, TOKENS), _UNLIFT, tl.float16), lifted)
    upper, _ = total.reshape(4, 2, 8, HEAD).permute(0, 2, 3, 1).split()
    decay = tl.exp2(upper)
    return tl.join(decay, decay).permute(0, 3, 1, 2).reshape(TOKENS, HEAD)


@triton.jit
def _running_sum(lifted, DIAGONAL: tl.constexpr):
    return tl.dot(triangle(lifted, DIAGONAL) * _UNLIFT, lifted)


@triton.jit
def _score(query, k, b, DIAGONAL: tl.constexpr):
    """Return the query and its masked scores, in fp16. The products are in tf32, which has the range of e^(±g)."""
    wide, query = to_tf32(query), narrow(query)
    on_k, on_b = narrow(tl.dot(wide, k)), narrow(tl.dot(wide, b))
    mask = triangle(on_b, DIAGONAL)
    return query, pinned(on_k * mask), pinned(on_b * mask)


@triton.jit
def _factorise(r, lifted, k, v, removal, replacement, size):
    """Return e^(last g), M, N, Q and P."""
    finish_stage(size)
    g = _running_sum(lifted, 1)
    decay = _total_decay(lifted)
    growth = tl.exp2(g * -1.0)
    b, k, r = replacement * growth, k * growth, r.to(tl.float32) * tl.exp2(g)
    b_end, k_end = narrow(b * decay), narrow(k * decay)
    b, k = to_tf32(b).T, to_tf32(k).T
    r, rk, rb = _score(r, k, b, 1)
    finish_stage(size)
    a, ak, ab = _score(removal.to(tl.float32) * tl.exp2(_running_sum(lifted, 0)), k, b, 0)
    finish_stage(size)

    inverse = invert(ab)
    w, u = narrow(tl.dot(inverse, a)), narrow(tl.dot(inverse, ak))
    m = narrow(tl.dot(w.T, b_end))
    n = tl.dot(narrow(tl.dot(v.T, u.T)), b_end, tl.dot(v.T, k_end))
    return decay, m, n, narrow(tl.dot(rb, w, r.to(tl.float32))), narrow(tl.dot(rb, u, rk.to(tl.float32)))


@triton.jit
def _prefetch_head(expansion, weights, head, RANKS: tl.constexpr):
    """Bring a head's weights into the L2 cache at once. Else each stage of a short prompt waits for its own."""
    prefetch(expansion + head * (HEAD * RANKS), 2 * HEAD * RANKS)
    for i in tl.static_range(len(weights) - 1):
        prefetch(weights[i] + head * HEAD, 2 * HEAD)


@kernel()
def _wkv_prefill(
    inputs, expansion, weights, state, batch, scratch, out,
    BOUNDS: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    head, chunk = tl.program_id(0), tl.program_id(1)
    first, size = tl.load(batch.chunk_rows + chunk), tl.load(batch.chunk_sizes + chunk)
    next_size = tl.load(batch.chunk_sizes + chunk + 1, chunk + 1 < tl.num_programs(1), 0)
    if OVERLAP and chunk == 0:
        _prefetch_head(expansion, weights, head, BOUNDS[4])
    wait_for_inputs(OVERLAP)
    if size < 0:
        return
    channel = head * HEAD + tl.arange(0, HEAD)
    arrived = scratch.arrived + chunk * tl.num_programs(0) + head
    if size <= _LONGEST_TAIL:
        _decode_tail(
            inputs, expansion, weights, state, batch, chunk, first, size, channel, arrived, out, BOUNDS, WIDTH, STRIDE
        )
        return

    slot, end, follows = _place_in_sequence(batch, chunk, first)
    is_followed = tl.load(batch.last_rows + first + size, next_size > 0, 0) < 0
    t = tl.arange(0, TOKENS)
    r, lifted, k, v, removal, replacement, bonus = _load_chunk(
        inputs, expansion, weights, first + tl.minimum(t, size - 1), size, channel, BOUNDS, WIDTH, STRIDE
    )
    decay, m, n, q, p = _factorise(r, lifted, k, v, removal, replacement, size)
    head, first, size = afresh(head), afresh(first), afresh(size)
    channel, row = head * HEAD + tl.arange(0, HEAD), first + tl.minimum(t, size - 1)
    gate = narrow(_expand_gates(inputs, expansion, row, channel, 3, 4, 2 * _RANK_MULTIPLE, BOUNDS, WIDTH, STRIDE)[0])
    norm_weight, norm_bias = tl.load(weights.norm_weight + channel), tl.load(weights.norm_bias + channel)

    # Every later chunk waits for these lines.
    carried = scratch.carried + first * WIDTH + head * HEAD * HEAD + tl.arange(0, HEAD * HEAD)
    if follows:
        _wait_for_state(arrived)
        matrix = unflatten(tl.load(carried - TOKENS * WIDTH))
    else:
        matrix = held_like(tl.load(locate_head(state, slot, channel, WIDTH)), n).to(tl.float32)
    before = narrow(matrix)
    matrix = tl.dot(before, m, tl.fma(matrix, decay, n))
    if is_followed & (next_size > _LONGEST_TAIL):
        tl.store(carried, flatten(matrix))
    else:
        store_state(locate_head(state, slot, channel, WIDTH), matrix, end, channel, tl.arange(0, HEAD))
    if is_followed:
        tl.debug_barrier()
        tl.atomic_xchg(arrived + tl.num_programs(0), 1, sem="release")

    y = group_norm(tl.dot(q, before.T, tl.dot(p, v)), norm_weight, norm_bias, weights.epsilon)
    v = tl.dot(triangle(q, 1) - triangle(q, 0), v)  # from shared memory, so that no registers have had to hold it
    y = (y + v * bonus) * gate.to(tl.float32)
    tl.store(out + (first + t)[:, None] * WIDTH + channel[None, :], y, (t < size)[:, None])


def wkv_prefill(
    gpu: Gpu,
    scratch: PrefillScratch,
    inputs: WkvInputs,
    expansion: Expansion,
    weights: WkvWeights,
    state: torch.Tensor,
    batch: Batch,
    out: torch.Tensor,
) -> None:
    """Advance the batch's prefills. state: (slots, heads, values, keys); out: (rows, width).

    The low-rank inner values follow r, k and v in `inputs.projected`. `inputs.gates` is only scratch, for tails.
    """
    rows, width = out.shape
    _wkv_prefill[(width // HEAD_SIZE, len(batch.chunk_rows))](
        inputs, expansion.weight, weights, state, batch, scratch, out,
        expansion.bounds(), width, inputs.projected.stride(0), maxnreg=_REGISTERS, **gpu.overlap(rows),
    )  # fmt: skip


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
