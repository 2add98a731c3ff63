"""Choosing the next token from each row of logits. `kernels/sample.py` has the rules, and the same seed's tokens.

Nothing is sorted. The kernel takes the best token of all by its noisy score, and for as long as that is not a kept one,
the best of those that score higher.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rwkv7.kernels.cpu.buffers import Floats, check_room, round_up
from rwkv7.kernels.cpu.compiler import inline
from rwkv7.kernels.cpu.functions import exp, log, log_ratio
from rwkv7.kernels.cpu.pointers import load, store
from rwkv7.kernels.cpu.program import Launch
from rwkv7.kernels.cpu.simd import arange, bitmask, maximum, row_max, row_sum, scalar, to_bits, to_float, where, zeros
from rwkv7.kernels.cpu.target import LANES
from rwkv7.kernels.sequence_feed import DISCARDED

_FAILED = -1
_MIX_1, _MIX_2, _STRIDE = 0x7FEB352D, 0x2C1B3C6D, 0x3779B9B1
_FAINTEST = 1e-30
_TEMPERATURE, _TOP_P, _TOP_K, _MIN_P, _PRESENCE, _FREQUENCY, _DECAY, _REPETITION, _BIASED = range(9)
_SEED_LOW, _SEED_HIGH, _DRAWN = range(3)
_LOWEST = -math.inf
_LEAST_WEIGHT = math.exp(-26)  # the noise spans less than 26, so a token with less of the best one's p never wins

Ints = NDArray[np.int32]


class SamplerArrays(NamedTuple):
    """As in `kernels/sample.py`."""

    settings: Floats
    seeds: Ints
    counts: Floats
    biases: Floats
    sampled: Ints


def sample(logits: Floats, vocab: int, slots: Ints, state: SamplerArrays, out: Ints) -> Launch:
    """Choose among the first `vocab` columns of `logits`, which are overwritten. Rows of slot −1 are skipped."""
    return _launch(_sample, logits, vocab, state, slots=slots, out=out)


def sample_round(logits: Floats, vocab: int, rows: Mapping[str, Ints], state: SamplerArrays, out: Ints) -> Launch:
    """See `kernels/sample_round.py`. `rows` has the tables of `Rows`, by name."""
    return _launch(_sample_round, logits, vocab, state, **rows, out=out)


def _launch(kernel: Callable[..., None], logits: Floats, vocab: int, state: SamplerArrays, **tables: Ints) -> Launch:
    for array in (logits, state.counts, state.biases):
        check_room(array, round_up(vocab, LANES))
    return Launch(kernel, 1, 1, logits=logits, vocab=vocab, **tables, **state._asdict())


def _sample(task, args):
    if args.slots[task.first_row] >= 0:
        _choose(task.first_row, args)


def _sample_round(task, args):
    first, right = task.first_row, True
    for row in range(first, args.last_rows[first] + 1):
        right = right and (row == first or args.out[row - 1] == args.tokens[row])
        if right:
            _choose(row, args)
            args.kept[first] = row + 1 - first
        else:
            args.out[row] = DISCARDED


@inline
def _choose(row, args):
    slot = args.slots[row]
    scores, settings, counts, seeds = args.logits[row], args.settings[slot], args.counts[slot], args.seeds[slot]
    counted = (settings[_PRESENCE] != 0) | (settings[_FREQUENCY] != 0) | (settings[_REPETITION] != 1)
    choice, finite = _score(scores, args.vocab, settings, counted, counts, args.biases[slot])
    if finite and settings[_TEMPERATURE] > 0:
        choice = _draw(scores, args.vocab, scores[choice], settings, seeds)
    if counted:
        counts[choice] += 1
    seeds[_DRAWN] += 1
    args.sampled[slot] = choice
    args.out[row] = choice if finite else _FAILED


@inline
def _score(logits, vocab, settings, counted, counts, biases):
    """Turn the logits into scores, and decay the counts. Return the best token, and whether all logits were finite."""
    best, best_token, poison = zeros(1, 1) + _LOWEST, to_bits(zeros(1, 1)), zeros(1, 1)
    for first in range(0, vocab, LANES):
        token = arange(1) + first
        score = load(logits + first)
        poison += where(token < vocab, score - score, 0.0)
        count = load(counts + first) if counted else zeros(1, 1)
        if settings[_REPETITION] != 1:
            penalised = where(score > 0.0, score / settings[_REPETITION], score * settings[_REPETITION])
            score = where(count != 0.0, penalised, score)
        if settings[_BIASED] != 0:
            score += load(biases + first)
        if counted:
            score -= where(count > 0.0, count * settings[_FREQUENCY] + settings[_PRESENCE], 0.0)
            store(counts + first, where(count > 0.0, maximum(count * settings[_DECAY], _FAINTEST), count))
        score = where(token < vocab, score, _LOWEST)
        store(logits + first, score)
        best_token = where(score > best, token, best_token)
        best = maximum(best, score)
    return _pick(best, best_token), scalar(row_sum(poison)) == 0


@inline
def _draw(scores, vocab, top, settings, seeds):
    temperature, top_p, top_k = settings[_TEMPERATURE], settings[_TOP_P], settings[_TOP_K]
    key = _hash(to_bits(zeros(1, 1)) + seeds[_SEED_LOW] + seeds[_DRAWN] * _STRIDE)
    second_key = _hash(key + seeds[_SEED_HIGH])
    choice, bar, whole_mass = -1, np.float32(_LOWEST), np.float32(0)
    while True:
        best, best_token, mass, count = zeros(1, 1) + _LOWEST, to_bits(zeros(1, 1)), zeros(1, 1), zeros(1, 1)
        for first in range(0, vocab, LANES):
            score = load(scores + first)
            if not bitmask(score > bar):
                continue
            weight = where(score > bar, exp((score - top) / temperature), 0.0)
            mass += weight
            count = where(score > bar, count + 1.0, count)
            eligible = (weight >= settings[_MIN_P]) & (weight > _LEAST_WEIGHT)
            if bitmask(eligible):
                token = arange(1) + first
                noisy = where(eligible, score + _noise(token, key, second_key) * temperature, _LOWEST)
                best_token = where(noisy > best, token, best_token)
                best = maximum(best, noisy)
        if choice < 0:
            whole_mass = scalar(row_sum(mass))
        elif (top_p >= 1 or scalar(row_sum(mass)) < top_p * whole_mass) and scalar(row_sum(count)) < top_k:
            return choice
        choice = _pick(best, best_token)
        bar = scores[choice]
        if bar >= top or (top_p >= 1 and top_k >= vocab):
            return choice


@inline
def _pick(values, tokens):
    """Return the lowest of the tokens with the highest value."""
    return -np.int64(scalar(row_max(where(values >= row_max(values), 0 - tokens, -(2**30)))))


@inline
def _hash(x):
    x = (x ^ (x >> 16)) * _MIX_1
    x = (x ^ (x >> 15)) * _MIX_2
    return x ^ (x >> 16)


@inline
def _noise(token, key, second_key):
    """Gumbel noise: −log(−log(1 − uniform)). The winners come from the small end, where 1 − uniform would round."""
    uniform = (to_float(_hash(_hash(token ^ key) + second_key) >> 1) + 0.5) * (0.99999988 / 2**31)
    exponential = where(uniform < 0.25, log_ratio(uniform / (2.0 - uniform)), 0.0 - log(1.0 - uniform))
    return 0.0 - log(exponential)
