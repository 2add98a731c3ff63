"""The CPU's attention kernel against float64."""

import numpy as np
import pytest

from rwkv7.kernels.cpu.attention import RingArrays, attend
from rwkv7.kernels.cpu.buffers import activations
from rwkv7.kernels.cpu.norm import Sequences
from rwkv7.kernels.cpu.program import Program

HEADS, SLOTS, ROWS = 3, 3, 300
STEPS = [{2: 1}, {0: 1, 2: 70}, {2: 3, 1: 200, 0: 65}, {1: 1, 0: 130, 2: 150}]  # each slot's new tokens


def exact(q, k, v, window):
    """q, k and v: (tokens, heads, 64). Keys and values are kept in float16."""
    k, v = (each.astype(np.float16).astype(np.float64) for each in (k, v))
    ages = np.arange(len(q))[:, None] - np.arange(len(q))
    scores = np.where((ages >= 0) & (ages < window), np.einsum("qhd,khd->hqk", q, k) / 8, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v)


@pytest.mark.parametrize(("window", "capacity"), [(1, 128), (50, 128), (64, 128), (256, 320)])
def test_ragged_batches_over_rings_that_wrap(window, capacity):
    inputs = 2 * np.random.default_rng(0).standard_normal((SLOTS, 3, 224, HEADS, 64), np.float32)
    expected = [exact(*each, window) for each in inputs]
    buffers, sequences = activations(4, ROWS, HEADS * 64), Sequences(*np.zeros((3, ROWS), np.int32))
    ring = RingArrays(*np.full((2, SLOTS, HEADS, capacity, 64), np.nan, np.float16))
    program = Program([[attend(*buffers[:3], ring, window, sequences, buffers[3])]])
    positions = [0] * SLOTS
    for step in STEPS:
        row, wanted = 0, []
        for slot, length in step.items():
            tokens, end = slice(positions[slot], positions[slot] + length), row + length
            buffers[:3, row:end, : HEADS * 64] = inputs[slot, :, tokens].reshape(3, length, -1)
            sequences.slots[row], sequences.last_rows[row], sequences.ends[end - 1] = slot, end - 1, tokens.stop
            wanted.append(expected[slot][tokens].reshape(length, -1))
            row, positions[slot] = end, tokens.stop
        program.run(row, threads=2)
        # A value that lies midway between two of float16 may round the other way.
        errors = np.abs(buffers[3, :row, : HEADS * 64] - np.concatenate(wanted))
        assert errors.max() < 4e-3
        assert np.median(errors) < 1e-6


def test_a_ring_without_room_for_a_block_of_queries_is_refused():
    buffers, ring = activations(4, 1, 64), RingArrays(*np.zeros((2, 1, 1, 128, 64), np.float16))
    with pytest.raises(ValueError, match="whole tiles"):
        attend(*buffers[:3], ring, 65, Sequences(*np.zeros((3, 1), np.int32)), buffers[3])
