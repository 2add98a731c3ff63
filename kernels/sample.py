"""Choosing the next token from each row of logits.

    score = logit + bias − (presence + frequency · count, for tokens generated before)

A token is *kept* if the tokens that score higher are fewer than `top_k` and hold less than `top_p` of softmax(score).
The choice is the kept token with the highest score / temperature + Gumbel noise, which samples their softmax. The noise
is a hash of the seed, the number of tokens chosen so far and the token, so a row never depends on its neighbours.

The kernel does not sort. It takes the best token of all, and for as long as that is not a kept one, the best of those
that score higher. Each round halves the candidates' probability on average.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from rwkv7.kernels.functions import exp, log
from rwkv7.kernels.language import tl, triton

FAILED = -1  # in place of a token, for a row with a logit that is not finite
MIX_1, MIX_2, STRIDE = 0x7FEB352D, 0x2C1B3C6D, 0x3779B9B1  # odd, and below 2³¹ so that they are int32
FAINTEST = 1e-30  # a decayed count stays above zero, because presence never decays
_FAILED, _MIX_1, _MIX_2 = tl.constexpr(FAILED), tl.constexpr(MIX_1), tl.constexpr(MIX_2)
_STRIDE, _FAINTEST = tl.constexpr(STRIDE), tl.constexpr(FAINTEST)
_LOWEST = tl.constexpr(float("-inf"))


class SamplerState(NamedTuple):
    """Everything has one entry a slot."""

    # fp32 (slots, 8): temperature (0 is greedy), top_p, top_k, presence, frequency, decay, biased
    settings: torch.Tensor
    seeds: torch.Tensor  # int32 (slots, 4): the seed's two halves, and the tokens chosen so far
    counts: torch.Tensor  # fp32 (slots, vocabulary)
    biases: torch.Tensor  # likewise; read only where `biased` is set
    sampled: torch.Tensor  # int32: the last choice, where the next forward pass finds it


@triton.jit
def _hash(x):
    x = (x ^ (x >> 16)) * _MIX_1
    x = (x ^ (x >> 15)) * _MIX_2
    return x ^ (x >> 16)


@triton.jit
def _noisy(score, token, temperature, keys):
    bits = _hash(_hash(token.to(tl.uint32) ^ keys[0]) + keys[1])
    # The winners come from the small end of this uniform number, where fp32 is fine-grained.
    uniform = ((bits >> 1).to(tl.float32) + 0.5) * (0.99999988 / 2**31)
    exponential = tl.where(uniform < 0.02, uniform * (1 + uniform * (0.5 + uniform * (1 / 3))), -log(1 - uniform))
    return score - temperature * log(exponential)


@triton.jit
def _pick(values, tokens, VOCAB: tl.constexpr):
    """The lowest of the tokens with the highest value."""
    return tl.min(tl.where(values == tl.max(values), tokens, VOCAB - 1))


@triton.jit
def _sample(logits, stride, slots, state, out, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    slot = tl.load(slots + row)
    if slot < 0:
        return
    logits += row * stride
    counts, biases = state.counts + slot.to(tl.int64) * stride, state.biases + slot.to(tl.int64) * stride
    settings, seeds = state.settings + slot * 8, state.seeds + slot * 4
    temperature, top_p, top_k = tl.load(settings), tl.load(settings + 1), tl.load(settings + 2)
    presence, frequency, decay = tl.load(settings + 3), tl.load(settings + 4), tl.load(settings + 5)
    # How much of each table to read. Unlike the vocabulary, the stride ends on a whole vector.
    counted = tl.where((presence != 0) | (frequency != 0), stride, 0)
    shifted = tl.where(tl.load(settings + 6) != 0, stride, 0)
    drawn = tl.load(seeds + 2)
    key = _hash(tl.load(seeds).to(tl.uint32) + drawn.to(tl.uint32) * _STRIDE)
    keys = (key, _hash(key + tl.load(seeds + 1).to(tl.uint32)))
    filtered = (temperature > 0) & ((top_p < 1) | (top_k < VOCAB))

    # Each lane keeps its own running results, so that the loops hold no reduction.
    lane = tl.arange(0, BLOCK)
    highest, best = tl.full((BLOCK,), _LOWEST, tl.float32), tl.full((BLOCK,), _LOWEST, tl.float32)
    best_token, poison = tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, VOCAB, BLOCK):
        token = start + lane
        score = tl.load(logits + token, token < stride, 0.0)
        count = tl.load(counts + token, token < counted, 0.0)
        bias = tl.load(biases + token, token < shifted, 0.0)
        poison += tl.where(token < VOCAB, score - score, 0.0)
        score = tl.where(token < VOCAB, score + bias - tl.where(count > 0, presence + frequency * count, 0.0), _LOWEST)
        tl.store(logits + token, score, token < tl.maximum(counted, shifted))
        tl.store(counts + token, tl.where(count > 0, tl.maximum(count * decay, _FAINTEST), 0.0), token < counted)
        highest = tl.maximum(highest, score)
        if temperature > 0:
            score = _noisy(score, token, temperature, keys)
        best_token = tl.where(score > best, token, best_token)
        best = tl.maximum(best, score)
    choice, top, finite = _pick(best, best_token, VOCAB), tl.max(highest), tl.sum(poison) == 0
    tl.debug_barrier()

    undecided = filtered & finite
    while undecided:
        bar = tl.load(logits + choice)
        undecided = bar < top
        if undecided:
            mass, mass_above = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
            count_above, best = tl.zeros((BLOCK,), tl.float32), tl.full((BLOCK,), _LOWEST, tl.float32)
            for start in range(0, VOCAB, BLOCK):
                token = start + lane
                score = tl.where(token < VOCAB, tl.load(logits + token, token < stride), _LOWEST)
                above, weight = score > bar, exp(score - top)
                mass += weight
                mass_above += tl.where(above, weight, 0.0)
                count_above += above.to(tl.float32)
                score = tl.where(above, _noisy(score, token, temperature, keys), _LOWEST)
                best_token = tl.where(score > best, token, best_token)
                best = tl.maximum(best, score)
            undecided = ((top_p < 1) & (tl.sum(mass_above) >= top_p * tl.sum(mass))) | (tl.sum(count_above) >= top_k)
            choice = tl.where(undecided, _pick(best, best_token, VOCAB), choice)

    if counted > 0:
        tl.atomic_add(counts + choice, 1.0, sem="relaxed")
    tl.store(seeds + 2, drawn + 1)
    tl.store(state.sampled + slot, choice)
    tl.store(out + row, tl.where(finite, choice, _FAILED))


def sample(logits: torch.Tensor, vocab: int, slots: torch.Tensor, state: SamplerState, out: torch.Tensor) -> None:
    """Choose among the first `vocab` columns of fp32 `logits`, which are overwritten. Rows of slot −1 are skipped."""
    block = min(4096, triton.next_power_of_2(vocab))
    warps = min(16, max(block // 128, 1))
    _sample[(len(logits),)](logits, logits.stride(0), slots, state, out, vocab, block, num_warps=warps)


def sample_plain(logits: torch.Tensor, vocab: int, slots: torch.Tensor, state: SamplerState, out: torch.Tensor) -> None:
    for row, slot in enumerate(slots.tolist()):
        if slot < 0:
            continue
        temperature, top_p, top_k, presence, frequency, decay, biased, _ = state.settings[slot].tolist()
        scores, counts = logits[row, :vocab], state.counts[slot, :vocab]
        finite = bool(scores.isfinite().all())
        if biased:
            scores = scores + state.biases[slot, :vocab]
        if presence or frequency:
            scores = scores - torch.where(counts > 0, presence + frequency * counts, 0)
        if temperature > 0 and finite:
            tokens = _kept_plain(scores, top_p, int(top_k))
            choice = tokens[(scores[tokens] + temperature * _noise_plain(tokens, state.seeds[slot])).argmax()]
        else:
            choice = scores.argmax()
        if presence or frequency:
            counts.copy_(torch.where(counts > 0, (counts * decay).clamp_(min=FAINTEST), 0))
            counts[choice] += 1
        state.seeds[slot, 2] += 1
        state.sampled[slot] = choice
        out[row] = choice if finite else FAILED


def _kept_plain(scores: torch.Tensor, top_p: float, top_k: int) -> torch.Tensor:
    if top_p >= 1 and top_k >= len(scores):
        return torch.arange(len(scores), device=scores.device)
    # A full sort costs a CPU milliseconds, and a few hundred tokens nearly always hold enough.
    for count in (min(top_k, 256), top_k) if top_p < 1 else (top_k,):
        best = scores.topk(min(count, len(scores))).values
        mass = (best - scores.logsumexp(0)).exp().cumsum(0)
        if mass[-1] >= top_p:
            break
    last = min(int((mass < top_p).sum()), len(best) - 1) if top_p < 1 else -1
    return (scores >= best[last]).nonzero()[:, 0]


def _noise_plain(tokens: torch.Tensor, seed: torch.Tensor) -> torch.Tensor:
    low, high, drawn, _ = seed.long() & 0xFFFFFFFF
    key = _hash_plain(low + drawn * STRIDE)
    bits = _hash_plain(_hash_plain(tokens ^ key) + _hash_plain(key + high))
    uniform = ((bits >> 1).float() + 0.5) * (0.99999988 / 2**31)
    return -(-torch.log1p(-uniform)).log()


def _hash_plain(x: torch.Tensor) -> torch.Tensor:
    x = x & 0xFFFFFFFF
    x = (x ^ (x >> 16)) * MIX_1 & 0xFFFFFFFF
    x = (x ^ (x >> 15)) * MIX_2 & 0xFFFFFFFF
    return x ^ (x >> 16)
