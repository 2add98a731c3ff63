"""The compiled kernels against their PyTorch references, on this processor and as other processors run them."""

import itertools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from rwkv7.kernels.batch import Capacity, pack
from rwkv7.kernels.cpu import norm, sample, wkv
from rwkv7.kernels.cpu.program import Program
from rwkv7.kernels.cpu.target import CPU_FEATURES
from rwkv7.kernels.norm.layer_norm import Norm
from rwkv7.kernels.norm.token_shift import TokenShift, norm_shift_reference
from rwkv7.kernels.sample import IN_PROMPT, SamplerState, Settings, sample_reference
from rwkv7.kernels.sequence_feed import Feed
from rwkv7.kernels.wkv.common import WkvInputs, WkvWeights
from rwkv7.kernels.wkv.decode import wkv_decode_reference
from rwkv7.kernels.wkv.prefill import wkv_prefill_reference

FEEDS = [Feed(4, 7, [0]), Feed(0, 0, [0]), Feed(2, 1000, [0] * 67), Feed(5, 3, [0] * 2)]
ROWS, WIDTH = 71, 192


@pytest.fixture
def batch():
    capacity = Capacity.needed_for(FEEDS)
    tables = torch.empty(capacity.size, dtype=torch.int32)
    pack(FEEDS, capacity, tables.numpy())
    return capacity.view(tables)


def sequences(batch):
    ends = np.int32([feed.position + index + 1 for feed in FEEDS for index in range(len(feed.tokens))])
    return norm.Sequences(batch.slots.numpy(), batch.last_rows.numpy(), ends)


def test_norm_shift(batch):
    x, weights, mixes, state = (torch.randn(rows, WIDTH) for rows in (ROWS, 2, 6, 6))
    our_state, out = state.numpy().copy(), np.empty((6, ROWS, WIDTH), np.float32)
    Program([[norm.norm_shift(x.numpy(), weights.numpy(), mixes.numpy(), our_state, sequences(batch), out)]]).run(ROWS)
    expected = norm_shift_reference(x, TokenShift(Norm(*weights), mixes), state, batch)
    np.testing.assert_allclose(out, expected, atol=1e-5)
    np.testing.assert_allclose(our_state, state, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_wkv(batch, dtype):
    projected, first_projected = torch.randn(2, ROWS, 3, WIDTH)
    gates, weights, state = torch.randn(ROWS, 4, WIDTH), torch.randn(8, WIDTH), torch.randn(6, 3, 64, 64).to(dtype)
    inputs = wkv.InputArrays(*(x.numpy() for x in (*projected.unbind(1), first_projected[:, 2], *gates.unbind(1))))
    our_state, out = state.numpy().copy(), np.empty((ROWS, WIDTH), np.float32)
    Program([[wkv.wkv(inputs, wkv.WeightArrays(*weights.numpy()), our_state, sequences(batch), out)]]).run(ROWS)

    expected, inputs = torch.empty(ROWS, WIDTH), WkvInputs(projected.flatten(1), first_projected.flatten(1), gates)
    for reference in (wkv_decode_reference, wkv_prefill_reference):
        reference(inputs, WkvWeights(*weights), state, batch, expected)
    np.testing.assert_allclose(out, expected, rtol=1e-4, atol=1e-4)
    # Another dither would round a third of a float16 state's elements the other way.
    assert np.isclose(our_state, state, rtol=1e-5, atol=2e-5).mean() > (0.995 if dtype == torch.float16 else 0.99999)


def test_the_sampler_chooses_the_same_tokens():
    vocab, columns = 4099, 4128
    grid = itertools.product([0, 0.3, 1, 100], [0.01, 0.6, 1], [2, 50, vocab])
    settings = [
        Settings(*row, [0, 0, 0.05, 0.9][i % 4], i % 3, i % 2 / 4, 0.9, 1.3 if i % 7 < 2 else 1, biased=i % 5 == 0)
        for i, row in enumerate(grid)
    ]
    rows = len(settings)
    seeds, slots = torch.randint(-(2**31), 2**31 - 9, (rows, 4), dtype=torch.int32), torch.randperm(rows).int()
    counts = IN_PROMPT * (torch.rand(rows, columns) < 0.3)
    theirs = SamplerState(torch.tensor(settings), seeds, counts, torch.randn(rows, columns), torch.zeros_like(slots))
    ours = sample.SamplerArrays(*(tensor.numpy().copy() for tensor in theirs))
    logits, tokens, expected = 3 * torch.randn(rows, columns), np.zeros(rows, np.int32), torch.zeros_like(slots)
    logits[:, vocab:] = 1e4
    for _ in range(10):
        Program([[sample.sample(logits.numpy().copy(), vocab, slots.numpy(), ours, tokens)]]).run(rows, 2)
        sample_reference(logits, vocab, slots, theirs, expected)
        assert tokens.tolist() == expected.tolist()
    for mine, reference in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(mine[..., :vocab], reference[..., :vocab], rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "features"),
    [("haswell", "+avx2,+fma,+f16c"), ("alderlake", "+avx2,+fma,+f16c,+avxvnni"), ("generic", "")],
)
def test_with_fewer_instructions(name, features):
    if not set(features.split(",")) <= {"", *CPU_FEATURES.split(",")}:
        pytest.skip("this processor lacks them")
    arguments = [Path(__file__).parent, "--slow", "--numprocesses=0", "-k", "not fewer_instructions and not runtime"]
    variables = os.environ | {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    run = subprocess.run(
        [sys.executable, "-P", "-m", "pytest", *arguments], env=variables, capture_output=True, check=False
    )
    assert run.returncode == 0, run.stdout.decode()
