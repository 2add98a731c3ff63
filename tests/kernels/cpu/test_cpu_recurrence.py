"""The kernels that carry a state, against the equations in float64."""

import numpy as np
import pytest

from rwkv7.kernels.cpu.norm import Sequences, layer_norm, norm_shift
from rwkv7.kernels.cpu.program import Program
from rwkv7.kernels.cpu.wkv import InputArrays, WeightArrays, wkv

SLOTS, LENGTHS = [4, 0, 2, 5], [1, 1, 18, 3]
ROWS = sum(LENGTHS)
IDLE = [1, 3]


@pytest.fixture
def normal():
    rng = np.random.default_rng(0)
    return lambda *shape: rng.standard_normal(shape, np.float32)


def tables(slots, lengths, position=0):
    last_rows = np.full(sum(lengths), -1, np.int32)
    last_rows[np.cumsum(lengths) - lengths] = np.cumsum(lengths) - 1
    return Sequences(np.int32(slots).repeat(lengths), last_rows, np.int32(lengths).repeat(lengths) + position)


def standardized(x, epsilon):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + epsilon)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def test_layer_norm_takes_the_given_rows(normal):
    x, norm, out = normal(9, 96) / 100 + 1, normal(2, 96), normal(6, 96)
    rows = np.int32([8, 0, 3, 3, 5, 1])
    Program([[layer_norm(x, rows, norm, out)]]).run(6, 2)
    np.testing.assert_allclose(out, standardized(np.float64(x[rows]), 1e-5) * norm[0] + norm[1], atol=1e-4)


def test_norm_shift(normal):
    x, norm, mixes, state, out = normal(ROWS, 160), normal(2, 160), normal(6, 160), normal(6, 160), normal(6, ROWS, 160)
    expected_state, expected = np.float64(state), np.empty(out.shape)
    for row, slot in enumerate(np.repeat(SLOTS, LENGTHS)):
        u = standardized(np.float64(x[row]), 1e-5) * norm[0] + norm[1]
        expected[:, row] = u + (expected_state[slot] - u) * mixes
        expected_state[slot] = u
    Program([[norm_shift(x, norm, mixes, state, tables(SLOTS, LENGTHS), out)]]).run(ROWS, 2)
    np.testing.assert_allclose(out, expected, atol=1e-5)
    np.testing.assert_allclose(state, expected_state, atol=1e-5)
    assert np.array_equal(state[IDLE], expected_state[IDLE])


def run_wkv(inputs, weights, state, sequences, threads=2):
    out = np.full_like(inputs[0], np.nan)
    Program([[wkv(InputArrays(*inputs), WeightArrays(*weights), state, sequences, out)]]).run(len(out), threads)
    return out


def exact_step(inputs, weights, state):
    r, k, v, first_v, decay, rate, residual, gate = np.float64(inputs).reshape(8, *state.shape[:2])
    weights = WeightArrays(*weights.reshape(8, *state.shape[:2]))
    rate = sigmoid(rate + weights.rate_bias)
    removal = k * weights.removal_scale
    removal /= np.maximum(np.linalg.norm(removal, axis=1, keepdims=True), 1e-12)
    k = k * (1 + (rate - 1) * weights.key_rate)
    v = v + (first_v - v) * sigmoid(residual + weights.residual_bias)
    removed = state @ removal[:, :, None]
    state *= np.exp(-np.exp(-0.5) * sigmoid(decay + weights.decay_bias))[:, None]
    state += v[:, :, None] * k[:, None] - removed * (removal * rate)[:, None]
    y = standardized((state @ r[:, :, None])[:, :, 0], 64e-5) * weights.norm_weight + weights.norm_bias
    return ((y + v * (r * k * weights.bonus).sum(1, keepdims=True)) * gate).ravel()


@pytest.mark.parametrize(
    ("size", "dtype"),
    [
        (64, np.float32),
        (64, np.float16),
        *(pytest.param(size, np.float32, marks=pytest.mark.slow) for size in (16, 32, 128)),
    ],
)
def test_wkv(normal, size, dtype):
    inputs, weights = normal(8, ROWS, 3 * size), normal(8, 3 * size)
    inputs[1, 4] = 0  # a key that cannot be normalised
    state = normal(6, 3, size, size).astype(dtype)
    exact_state = np.float64(state)
    exact = [
        exact_step(inputs[:, row], weights, exact_state[slot]) for row, slot in enumerate(np.repeat(SLOTS, LENGTHS))
    ]
    np.testing.assert_allclose(run_wkv(inputs, weights, state, tables(SLOTS, LENGTHS)), exact, rtol=1e-5, atol=3e-5)
    np.testing.assert_allclose(state, exact_state, rtol=1e-3 if dtype == np.float16 else 1e-6, atol=1e-5)
    assert np.array_equal(state[IDLE], exact_state[IDLE])


def test_a_prompt_gives_the_same_bits_however_it_is_split(normal):
    inputs, weights, whole = normal(8, 9, 128), normal(8, 128), normal(1, 2, 64, 64)
    split = whole.copy()
    expected = run_wkv(inputs, weights, whole, tables([0], [9]))
    pieces = [run_wkv(part, weights, split, tables([0], [part.shape[1]]), 1) for part in np.split(inputs, [1, 2, 7], 1)]
    assert np.array_equal(np.concatenate(pieces), expected)
    assert np.array_equal(split, whole)


def test_a_float16_state_follows_a_decay_too_slow_for_its_steps():
    inputs, weights = np.zeros((8, 1, 64), np.float32), np.zeros((8, 64), np.float32)
    weights[0] = -9
    state = np.full((1, 1, 64, 64), 1.5, np.float16)
    for position in range(100):
        run_wkv(inputs, weights, state, tables([0], [1], position), 1)
    np.testing.assert_allclose(np.float64(state), 1.5 * np.exp(-100 * np.exp(-0.5) * sigmoid(-9.0)), atol=3e-3)


def test_a_float16_state_saturates_and_keeps_its_smallest_numbers_and_nan():
    inputs, weights = np.zeros((8, 1, 64), np.float32), np.zeros((8, 64), np.float32)
    inputs[1, 0, 0] = 1
    inputs[2:4, 0, :5] = [1e6, -1e6, 3.2 * 2.0**-24, -701.7 * 2.0**-24, np.nan]
    state = np.zeros((1, 1, 64, 64), np.float16)
    run_wkv(inputs, weights, state, tables([0], [1]))
    np.testing.assert_array_equal(state[0, 0, :3, 0], [65504, -65504, 3 * 2.0**-24])
    assert state[0, 0, 3, 0] == -702 * 2.0**-24
    assert np.isnan(state[0, 0, 4, 0])
