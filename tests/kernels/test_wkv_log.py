"""Decode with deferred writes, and merging the log, against a float64 recurrence."""

import pytest
import torch
from rig import DEVICE, GPU, ON_GPU, error, identical, make_batch, needs_triton, normal, poisoned
from wkv_cases import DECODE_STATE_LIMIT, LONG, OUTPUT_LIMIT, REPEATED_DECODE_LIMIT, draw, exact

from rwkv7.kernels.wkv.common import WkvInputs
from rwkv7.kernels.wkv.deferred import PERIOD, SLOT_ENTRIES, LayerLog, wkv_deferred
from rwkv7.kernels.wkv.log import allocate_log, merge_log, merge_log_reference

pytestmark = needs_triton


def decode_all(inputs, weights, state, slot=0, start=0):
    """Feed the rows one at a time to a slot of a one-layer state. Returns the outputs, the log and its entries."""
    log, logged = allocate_log(state, state.shape[1] * SLOT_ENTRIES).fill_(torch.nan), 0
    layer_log = LayerLog(log[0], poisoned(1, *log.shape[2:]))
    out = poisoned(len(inputs.gates), inputs.gates.shape[-1])
    batch, _ = make_batch([1], [slot], [start], padding=1)
    for t in range(len(out)):
        batch.decode_logged[0] = logged
        token = WkvInputs(*(x[t : t + 1] for x in inputs))
        wkv_deferred(GPU, token, weights, state[0], layer_log, batch, out[t : t + 1])
        logged = logged + 1 if (start + t + 1) % PERIOD else 0
        batch.decode_ends[0] += 1
    return out, log, logged


def merges(slot, count):
    return torch.tensor([[slot, slot * SLOT_ENTRIES, count, 77], [0, 0, 0, 0]], dtype=torch.int32, device=DEVICE)


@pytest.mark.parametrize("start", range(PERIOD))
def test_from_any_position_and_state_and_touching_no_other_slot(start):
    inputs, weights = draw(6, heads=2)
    before = normal(1, 3, 2, 64, 64, std=0.5)
    state = before.clone()
    out, log, logged = decode_all(inputs, weights, state, slot=1, start=start)
    merge_log(state, log, merges(1, logged))
    expected, expected_state = exact(inputs, weights, before[0, 1], slice(None))
    assert error(out, expected) < OUTPUT_LIMIT
    assert error(state[0, 1], expected_state) < OUTPUT_LIMIT
    assert identical(state[:, [0, 2]], before[:, [0, 2]])
    assert log[:, :SLOT_ENTRIES].isnan().all()
    assert log[:, 2 * SLOT_ENTRIES :].isnan().all()


@pytest.mark.parametrize("merge", [merge_log, merge_log_reference])
@pytest.mark.parametrize("decay_bias", [30, -3, -30])
def test_merging_fewer_entries_undoes_the_later_tokens(merge, decay_bias):
    inputs, weights = draw(SLOT_ENTRIES, heads=1)
    weights.decay_bias.fill_(decay_bias)
    before = normal(1, 1, 1, 64, 64)
    state = before.clone()
    _, log, _ = decode_all(inputs, weights, state)
    assert identical(state, before)
    for kept in range(1, SLOT_ENTRIES + 1):
        state = before.clone()
        merge(state, log, merges(0, kept))
        assert error(state[0, 0], exact(inputs, weights, before[0, 0], slice(kept))[1]) < OUTPUT_LIMIT


@pytest.mark.slow
@pytest.mark.parametrize("repeated", [False, True])
def test_error_does_not_build_up(repeated, record_property):
    heads, steps = (8, LONG) if ON_GPU else (1, 256)
    inputs, weights = draw(steps, heads, repeated, bare=True)
    state = normal(1, 1, heads, 64, 64, std=0)
    expected, expected_state = exact(inputs, weights, state[0, 0], slice(None))
    out, _, _ = decode_all(inputs, weights, state)
    record_property("errors", (error(out, expected), error(state[0, 0], expected_state)))
    assert error(out, expected) < (REPEATED_DECODE_LIMIT if repeated else OUTPUT_LIMIT)
    assert error(state[0, 0], expected_state) < DECODE_STATE_LIMIT


def test_a_poisoned_state_stays_poisoned():
    state = poisoned(1, 1, 1, 64, 64)
    decode_all(*draw(PERIOD, heads=1), state)
    assert state.isnan().all()


def test_a_state_at_the_end_of_the_fp16_range_saturates():
    inputs, weights = draw(PERIOD, heads=1)
    weights.decay_bias.fill_(-30)
    state = normal(1, 1, 1, 64, 64).sign() * 65504
    out, _, _ = decode_all(inputs, weights, state)
    assert state.abs().max() == 65504
    assert out.isfinite().all()


@pytest.mark.gpu
def test_a_slot_beyond_32_bit_offsets_equals_slot_zero():
    heads, last = 64, 2**31 // 64**3 + 8
    inputs, weights = draw(PERIOD + 2, heads)
    state = torch.empty(1, last + 1, heads, 64, 64, dtype=torch.float16, device=DEVICE)
    state[0, 0] = state[0, last] = normal(heads, 64, 64)
    outs = []
    for slot in (0, last):
        out, log, logged = decode_all(inputs, weights, state, slot)
        merge_log(state, log, merges(slot, logged))
        outs.append(out)
    assert torch.equal(*outs)
    assert torch.equal(state[0, 0], state[0, last])
