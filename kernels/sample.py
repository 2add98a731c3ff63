"""Choosing the next token from each row of logits.

    logit ← logit / repetition if it is positive, else logit · repetition, for tokens in the prompt or generated before
    score = logit + bias − (presence + frequency · count, for tokens generated before)
    p = softmax(score / temperature)

A token is *kept* if the tokens that score higher are fewer than `top_k` and hold less than `top_p` of p, and if its own
p is at least `min_p` times the highest. The choice is the kept token with the highest score / temperature + Gumbel
noise, which samples from p. The noise is a hash of the seed, the number of tokens chosen so far and the token, so a row
never depends on its neighbours.

The kernel does not sort. It takes the best token of all, and for as long as that is not a kept one, the best of those
that score higher. Each round halves the candidates' probability on average. The noise is most of the work, so it is
drawn once: each lane remembers its winner, and the later candidates are nearly always among those.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from rwkv7.kernels.functions import exp, log
from rwkv7.kernels.language import kernel, tl, triton

FAILED = -1  # in place of a token, for a row with a logit that is not finite
MIX_1, MIX_2, STRIDE = 0x7FEB352D, 0x2C1B3C6D, 0x3779B9B1  # odd, and below 2³¹ so that they are int32
FAINTEST = 1e-30  # a decayed count stays above zero, because presence never decays
_FAILED, _MIX_1, _MIX_2 = tl.constexpr(FAILED), tl.constexpr(MIX_1), tl.constexpr(MIX_2)
_STRIDE, _FAINTEST = tl.constexpr(STRIDE), tl.constexpr(FAINTEST)
_LOWEST = tl.constexpr(float("-inf"))
_UNROLL = tl.constexpr(4)  # blocks that load at once, in a pass with little arithmetic
IN_PROMPT = -FAINTEST  # the count of a token that only the prompt has; adding 1 to it gives exactly 1


class Settings(NamedTuple):
    """One row of `SamplerState.settings`."""

    temperature: float  # 0 is greedy
    top_p: float
    top_k: float
    min_p: float
    presence: float
    frequency: float
    decay: float
    repetition: float
    biased: float  # 1 if the slot's biases are to be read


_SETTINGS = tl.constexpr(len(Settings._fields))


class SamplerState(NamedTuple):
    """Everything has one entry a slot."""

    settings: torch.Tensor  # fp32 (slots, the fields of Settings)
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
def _new_draw(BLOCK: tl.constexpr):
    """Return each lane's best noisy score, the token that has it, and its second best score."""
    lowest = tl.full((BLOCK,), _LOWEST, tl.float32)
    return lowest, tl.zeros((BLOCK,), tl.int32), lowest


@triton.jit
def _enter(draw, noisy, token):
    best, winners, runners_up = draw
    runners_up = tl.maximum(runners_up, tl.minimum(best, noisy))
    return tl.maximum(best, noisy), tl.where(noisy > best, token, winners), runners_up


@triton.jit
def _load_scores(logits, stride, token, VOCAB: tl.constexpr):
    return tl.where(token < VOCAB, tl.load(logits + token, token < stride), _LOWEST)


@triton.jit
def _draw_above(logits, stride, bar, temperature, keys, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """Return a draw among the tokens that score higher than `bar`."""
    draw = _new_draw(BLOCK)
    for start in range(0, VOCAB, BLOCK):
        token = start + tl.arange(0, BLOCK)
        score = _load_scores(logits, stride, token, VOCAB)
        draw = _enter(draw, tl.where(score > bar, _noisy(score, token, temperature, keys), _LOWEST), token)
    return draw


@triton.jit
def _measure_above(logits, stride, bar, top, temperature, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """Return the probability and the number of the tokens that score higher than `bar`."""
    sharpness = 1 / temperature
    mass, mass_above = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    count_above = tl.zeros((BLOCK,), tl.int32)
    for start in tl.range(0, VOCAB, BLOCK, loop_unroll_factor=_UNROLL):
        score = _load_scores(logits, stride, start + tl.arange(0, BLOCK), VOCAB)
        weight = exp((score - top) * sharpness)
        mass += weight
        mass_above += tl.where(score > bar, weight, 0.0)
        count_above += (score > bar).to(tl.int32)
    return tl.sum(mass_above) / tl.sum(mass), tl.sum(count_above)


@triton.jit
def choose(logits, stride, slot, state, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """Return the token for one row of logits, or FAILED, and advance the slot's state."""
    counts, biases = state.counts + slot.to(tl.int64) * stride, state.biases + slot.to(tl.int64) * stride
    settings, seeds = state.settings + slot * _SETTINGS, state.seeds + slot * 4
    temperature, top_p = tl.load(settings), tl.load(settings + 1)
    top_k, min_p = tl.load(settings + 2), tl.load(settings + 3)
    presence, frequency = tl.load(settings + 4), tl.load(settings + 5)
    decay, repetition = tl.load(settings + 6), tl.load(settings + 7)
    # How much of each table to read. Unlike the vocabulary, the stride ends on a whole vector.
    counted = tl.where((presence != 0) | (frequency != 0) | (repetition != 1), stride, 0)
    shifted = tl.where(tl.load(settings + 8) != 0, stride, 0)
    drawn = tl.load(seeds + 2)
    key = _hash(tl.load(seeds).to(tl.uint32) + drawn.to(tl.uint32) * _STRIDE)
    keys = (key, _hash(key + tl.load(seeds + 1).to(tl.uint32)))
    filtered = (temperature > 0) & ((top_p < 1) | (top_k < VOCAB) | (min_p > 0))

    # Each lane keeps its own running results, so that the loops hold no reduction.
    highest, poison, draw = tl.full((BLOCK,), _LOWEST, tl.float32), tl.zeros((BLOCK,), tl.float32), _new_draw(BLOCK)
    for start in range(0, VOCAB, BLOCK):
        token = start + tl.arange(0, BLOCK)
        score = tl.load(logits + token, token < stride, 0.0)
        count = tl.load(counts + token, token < counted, 0.0)
        bias = tl.load(biases + token, token < shifted, 0.0)
        poison += tl.where(token < VOCAB, score - score, 0.0)
        if repetition != 1:
            score = tl.where(count == 0, score, tl.where(score > 0, score / repetition, score * repetition))
        score = tl.where(token < VOCAB, score + bias - tl.where(count > 0, presence + frequency * count, 0.0), _LOWEST)
        tl.store(logits + token, score, (count != 0) | (bias != 0))
        tl.store(counts + token, tl.maximum(count * decay, _FAINTEST), count > 0)
        highest = tl.maximum(highest, score)
        if temperature > 0:
            score = _noisy(score, token, temperature, keys)
        draw = _enter(draw, score, token)
    best, winners, runners_up = draw
    choice, top, finite = _pick(best, winners, VOCAB), tl.max(highest), tl.sum(poison) == 0
    tl.debug_barrier()

    rejected = filtered & finite
    while rejected:
        bar = tl.load(logits + choice)
        rejected = bar < top
        if rejected:
            share, rank = _measure_above(logits, stride, bar, top, temperature, VOCAB, BLOCK)
            rejected = ((top_p < 1) & (share >= top_p)) | (rank >= top_k) | (exp((bar - top) / temperature) < min_p)
        if rejected:
            best = tl.where(tl.load(logits + winners) > bar, best, _LOWEST)
            if tl.max(best) <= tl.max(runners_up):  # the next candidate may have lost in its lane
                best, winners, runners_up = _draw_above(logits, stride, bar, temperature, keys, VOCAB, BLOCK)
            choice = _pick(best, winners, VOCAB)

    if counted > 0:
        tl.atomic_add(counts + choice, 1.0, sem="relaxed")
    tl.store(seeds + 2, drawn + 1)
    tl.store(state.sampled + slot, choice)
    return tl.where(finite, choice, _FAILED)


@kernel()
def _sample(logits, stride, slots, state, out, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    slot = tl.load(slots + row)
    if slot < 0:
        return
    tl.store(out + row, choose(logits + row * stride, stride, slot, state, VOCAB, BLOCK))


def block_and_warps(vocab: int) -> tuple[int, int]:
    block = min(4096, triton.next_power_of_2(vocab))
    return block, min(16, max(block // 128, 1))


def sample(logits: torch.Tensor, vocab: int, slots: torch.Tensor, state: SamplerState, out: torch.Tensor) -> None:
    """Choose among the first `vocab` columns of fp32 `logits`, which are overwritten. Rows of slot −1 are skipped."""
    block, warps = block_and_warps(vocab)
    _sample[(len(logits),)](logits, logits.stride(0), slots, state, out, vocab, block, num_warps=warps)


def sample_reference(
    logits: torch.Tensor, vocab: int, slots: torch.Tensor, state: SamplerState, out: torch.Tensor
) -> None:
    for row, slot in enumerate(slots.tolist()):
        if slot < 0:
            continue
        settings = Settings(*state.settings[slot].tolist())
        scores, counts = logits[row, :vocab], state.counts[slot, :vocab]
        finite = bool(scores.isfinite().all())
        counted = settings.presence or settings.frequency or settings.repetition != 1
        if settings.repetition != 1:
            penalised = torch.where(scores > 0, scores / settings.repetition, scores * settings.repetition)
            scores = torch.where(counts == 0, scores, penalised)
        if settings.biased:
            scores = scores + state.biases[slot, :vocab]
        if counted:
            scores = scores - torch.where(counts > 0, settings.presence + settings.frequency * counts, 0)
        if settings.temperature > 0 and finite:
            tokens = _kept_reference(scores, settings)
            choice = tokens[
                (scores[tokens] + settings.temperature * _noise_reference(tokens, state.seeds[slot])).argmax()
            ]
        else:
            choice = scores.argmax()
        if counted:
            counts.copy_(torch.where(counts > 0, (counts * settings.decay).clamp_(min=FAINTEST), counts))
            counts[choice] += 1
        state.seeds[slot, 2] += 1
        state.sampled[slot] = choice
        out[row] = choice if finite else FAILED


def _kept_reference(scores: torch.Tensor, settings: Settings) -> torch.Tensor:
    top_p, top_k = settings.top_p, min(int(settings.top_k), len(scores))
    if top_p >= 1 and top_k == len(scores) and not settings.min_p:
        return torch.arange(len(scores), device=scores.device)
    weights = ((scores - scores.max()) / settings.temperature).exp()
    kept = weights >= settings.min_p
    if top_p < 1:
        # A full sort costs a CPU milliseconds, and a few hundred tokens nearly always hold enough.
        for count in (min(top_k, 256), top_k):
            best = scores.topk(count).indices
            mass = weights[best].cumsum(0) / weights.sum()
            if mass[-1] >= top_p:
                break
        kept &= scores >= scores[best[min(int((mass < top_p).sum()), count - 1)]]
    elif top_k < len(scores):
        kept &= scores >= scores.topk(top_k).values[-1]
    return kept.nonzero()[:, 0]


def _noise_reference(tokens: torch.Tensor, seed: torch.Tensor) -> torch.Tensor:
    low, high, drawn, _ = seed.long() & 0xFFFFFFFF
    key = _hash_reference(low + drawn * STRIDE)
    bits = _hash_reference(_hash_reference(tokens ^ key) + _hash_reference(key + high))
    uniform = ((bits >> 1).float() + 0.5) * (0.99999988 / 2**31)
    return -(-torch.log1p(-uniform)).log()


def _hash_reference(x: torch.Tensor) -> torch.Tensor:
    x = x & 0xFFFFFFFF
    x = (x ^ (x >> 16)) * MIX_1 & 0xFFFFFFFF
    x = (x ^ (x >> 15)) * MIX_2 & 0xFFFFFFFF
    return x ^ (x >> 16)
