"""The verifying kernel and the one that keeps its rows, against the recurrence in float64."""

import pytest
import torch
from rig import DEVICE, GPU, error, identical, needs_triton, normal, poisoned
from wkv_cases import OUTPUT_LIMIT, draw, exact

from rwkv7.kernels.batch import NONE
from rwkv7.kernels.row_log import Logged, RowLog, Rows, keep_rows
from rwkv7.kernels.wkv.log import allocate_log
from rwkv7.kernels.wkv.rounding import LARGEST
from rwkv7.kernels.wkv.verify import wkv_verify

pytestmark = needs_triton

HEADS, SLOTS, ROWS = 2, 5, 16
SEQUENCES = {4: (range(8), 8), 0: (range(8, 9), 1), 2: (range(9, 14), 3)}  # by slot: its rows, and how many are kept


def tables():
    rows = Rows(*torch.full((5, ROWS), NONE, dtype=torch.int32, device=DEVICE))
    for slot, (span, kept) in SEQUENCES.items():
        rows.slots[span], rows.last_rows[span.start], rows.kept[span.start] = slot, span[-1], kept
        rows.ends[span] = 100 + torch.tensor(span, dtype=torch.int32, device=DEVICE)
    return rows


def verify_and_keep(inputs, weights, state):
    """Returns the outputs and the states after them. There is one more layer of shifts than of matrices."""
    rows, out, after = tables(), poisoned(ROWS, 64 * HEADS), state.clone()
    shifts = poisoned(2, 2, SLOTS, 64 * HEADS)
    log = RowLog(normal(2, 2, ROWS, 64 * HEADS), allocate_log(state, ROWS).fill_(torch.nan))
    wkv_verify(GPU, inputs, weights, Logged(after[0], log.wkv[0]), rows, out)
    assert identical(after, state)
    keep_rows(shifts, after, log, rows)
    for slot, (span, kept) in SEQUENCES.items():
        assert identical(shifts[:, :, slot], log.shifts[:, :, span[kept - 1]])
    assert shifts[:, :, [1, 3]].isnan().all() and out[14:].isnan().all()
    assert identical(after[:, [1, 3]], state[:, [1, 3]])
    return out, after


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("case", ["random", "repeated", "fastest decay"])
def test_outputs_and_kept_states(case, dtype):
    inputs, weights = draw(ROWS, HEADS, repeated=case == "repeated", bare=case != "random")
    if case == "fastest decay":
        inputs.gates[:, 0] = 20
    state = normal(1, SLOTS, HEADS, 64, 64, dtype=dtype)
    out, after = verify_and_keep(inputs, weights, state)
    for slot, (span, kept) in SEQUENCES.items():
        expected, _ = exact(inputs, weights, state[0, slot], span)
        _, expected_state = exact(inputs, weights, state[0, slot], span[:kept])
        assert error(out[span], expected) < OUTPUT_LIMIT
        assert error(after[0, slot], expected_state) < OUTPUT_LIMIT


def test_a_saturated_state_stays_finite():
    state = normal(1, SLOTS, HEADS, 64, 64).sign() * LARGEST
    out, after = verify_and_keep(*draw(ROWS, HEADS), state)
    assert out[:14].isfinite().all() and after.isfinite().all()
