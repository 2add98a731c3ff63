import numpy as np
import pytest

from rwkv7.kernels.cpu.program import Program
from rwkv7.kernels.cpu.sample import SamplerArrays, sample

DEFAULTS = {"temperature": 1, "top_p": 1, "top_k": 2**30, "min_p": 0}
DEFAULTS |= {"presence": 0, "frequency": 0, "decay": 1, "repetition": 1, "biased": 0}


def make_state(rows, **settings):
    seeds = np.zeros((rows, 4), np.int32)
    seeds[:, 0] = np.arange(rows) - 3
    counts, biases = np.zeros((2, rows, 48), np.float32)
    table = np.float32([list((DEFAULTS | settings).values())] * rows)
    return SamplerArrays(table, seeds, counts, biases, np.zeros(rows, np.int32))


def choose(logits, state, slots=None):
    padded = np.full((len(logits), 48), np.nan, np.float32)
    padded[:, : logits.shape[1]] = logits
    slots, out = np.int32(slots or range(len(logits))), np.full(len(logits), -9, np.int32)
    Program([[sample(padded, logits.shape[1], slots, state, out)]]).run(len(logits), 2)
    return out


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [0.4, 0.3, 0.2, 0.1]),
        ({"temperature": 0}, [1, 0, 0, 0]),
        ({"top_k": 3}, [0.4, 0.3, 0.2, 0]),
        ({"top_p": 0.5}, [0.4, 0.3, 0, 0]),
        ({"top_p": 0.8, "temperature": 0.5}, [0.16, 0.09, 0, 0]),
        ({"min_p": 0.4}, [0.4, 0.3, 0.2, 0]),
    ],
)
def test_samples_follow_the_distribution(settings, weights):
    rows, tokens = 20000, [34, 2, 17, 18]
    logits = np.full((rows, 35), -50.0)
    logits[:, tokens] = np.log([0.4, 0.3, 0.2, 0.1])
    shares = np.bincount(choose(logits, make_state(rows, **settings)), minlength=35)[tokens] / rows
    expected = np.array(weights) / sum(weights)
    assert (abs(shares - expected) <= 4 * np.sqrt(expected * (1 - expected) / rows)).all()


def test_biases_and_penalties():
    logits, biases = np.random.default_rng(0).standard_normal((2, 1, 35))
    state = make_state(1, temperature=0, presence=0.7, frequency=0.4, decay=0.5, repetition=1.5, biased=1)
    state.biases[:, :35] = biases
    counts = np.zeros(35)
    for _ in range(30):
        penalised = np.minimum(logits / 1.5, logits * 1.5) - 0.7 - 0.4 * counts
        token = (np.where(counts > 0, penalised, logits) + biases).argmax()
        assert choose(logits, state) == token == state.sampled
        counts /= 2
        counts[token] += 1


@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_a_row_that_is_not_finite_fails_alone(poison):
    logits = np.random.default_rng(0).standard_normal((3, 35))
    expected = choose(logits, make_state(3, top_p=0.5, presence=1))
    logits[1, 7:] = poison
    state = make_state(3, top_p=0.5, presence=1)
    assert choose(logits, state).tolist() == [expected[0], -1, expected[2]]
    assert 0 <= state.sampled[1] < 35  # the next step reads it


def test_padding_rows_change_nothing():
    state = make_state(2, presence=1)
    assert choose(np.zeros((2, 35)), state, slots=[0, -1])[1] == -9
    assert not state.counts[1].any()
    assert state.seeds[:, 2].tolist() == [1, 0]
