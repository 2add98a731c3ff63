"""Sampling the rows of a round equals sampling one row a step, in all three forms."""

import pytest
import torch
from models import CPU_HALF, EXACT, TRITON
from rig import needs_triton

from rwkv7.kernels.batch import NONE
from rwkv7.kernels.row_log import Rows
from rwkv7.kernels.sample import FAILED, SamplerState, Settings, sample_reference
from rwkv7.kernels.sequence_feed import DISCARDED

VOCAB, COLUMNS, UNTOUCHED = 45, 64, -9
SETTINGS = [
    Settings(0, 1, VOCAB, 0, 2, 0.5, 0.9, 1, 0),
    Settings(1, 0.7, VOCAB, 0, 1, 1, 0.5, 1.5, 1),
    Settings(2, 1, 5, 0.1, 0, 0, 1, 1, 0),
]
SEQUENCES = [(2, 8, 8), (0, 6, 4), (4, 1, 1), (1, 5, 1), (3, 4, 2)]  # slot, rows, rows kept
NOT_FINITE = 21  # the last sequence's second row


@pytest.mark.parametrize("backend", [EXACT, CPU_HALF, pytest.param(TRITON, marks=needs_triton)], ids=lambda b: b.name)
def test_rows_up_to_the_first_wrong_guess_are_sampled_as_steps_and_the_others_change_nothing(backend):
    count = sum(length for _, length, _ in SEQUENCES) + 2
    logits = 3 * torch.randn(1, COLUMNS) + 0.1 * torch.randn(count, COLUMNS)  # so that penalties decide
    seeds = torch.randint(999, (5, 4), dtype=torch.int32)
    tables = torch.tensor((SETTINGS * 2)[:5]), seeds, torch.zeros(5, COLUMNS), torch.randn(5, COLUMNS), seeds[:, 3] * 0
    stepped, state = SamplerState(*tables), SamplerState(*(table.to(backend.device, copy=True) for table in tables))
    rows = Rows(*torch.full((5, count), NONE, dtype=torch.int32))
    expected, first = torch.full((count,), UNTOUCHED, dtype=torch.int32), 0
    for slot, length, kept in SEQUENCES:
        rows.slots[first : first + length], rows.last_rows[first] = slot, first + length - 1
        expected[first : first + length] = DISCARDED
        for row in range(first, first + kept):
            sample_reference(logits[row : row + 1].clone(), VOCAB, rows.slots[row : row + 1], stepped, expected[row:])
            rows.tokens[row + 1] = (expected[row] + (row + 1 == first + kept < first + length)) % VOCAB
        first += length
    logits[NOT_FINITE, 3], expected[NOT_FINITE] = torch.nan, FAILED
    logits[expected == DISCARDED] = torch.nan

    rows = Rows(*(table.to(backend.device, copy=True) for table in rows))
    out = torch.full_like(rows.kept, UNTOUCHED)
    backend.sample_round(logits.to(backend.device), VOCAB, rows, state, out)
    assert out.tolist() == expected.tolist()
    assert rows.kept[rows.last_rows != NONE].tolist() == [kept for _, _, kept in SEQUENCES]
    finite = [0, 1, 2, 4]
    for ours, theirs in zip(state, stepped, strict=True):
        torch.testing.assert_close(ours.cpu()[finite], theirs[finite])
