"""The WKV kernels and their references against a float64 recurrence."""

from functools import partial

import pytest
import torch
from rig import DEVICE, GPU, GPUS, ON_GPU, error, identical, make_batch, needs_triton, normal, poisoned
from wkv_cases import DECODE_STATE_LIMIT, LONG, OUTPUT_LIMIT, PREFILL_STATE_LIMIT, REPEATED_DECODE_LIMIT, draw, exact

from rwkv7.kernels.matmul.expand import Expansion, expand_reference
from rwkv7.kernels.wkv.common import WkvInputs
from rwkv7.kernels.wkv.decode import wkv_decode, wkv_decode_reference
from rwkv7.kernels.wkv.prefill import PrefillScratch, wkv_prefill, wkv_prefill_reference

pytestmark = needs_triton


def prefill(inputs, expansion, weights, state, batch, out, gpu=GPU):
    arrived = torch.zeros(len(batch.chunk_rows), state.shape[1], dtype=torch.int32, device=DEVICE)
    scratch = PrefillScratch(poisoned(*out.shape, dtype=torch.float32), arrived)
    wkv_prefill(
        gpu, scratch, inputs._replace(gates=poisoned(*inputs.gates.shape)), expansion, weights, state, batch, out
    )
    assert not arrived.any()


def fused(inputs, weights, state, batch, out, gpu=GPU):
    width = out.shape[1]
    if len(batch.decode_ends):
        wkv_decode(gpu, inputs, weights, state, batch, out)
    if len(batch.chunk_rows):
        # The gates are their own inner values, and the identity expands them.
        rows = [torch.cat([x[:, : 3 * width], inputs.gates.flatten(1)], 1) for x in inputs[:2]]
        identities = Expansion(torch.eye(width, dtype=torch.float16, device=DEVICE).repeat(1, 4), (width,) * 4)
        prefill(WkvInputs(*rows, inputs.gates), identities, weights, state, batch, out, gpu)


def reference(inputs, weights, state, batch, out):
    if len(batch.decode_ends):
        wkv_decode_reference(inputs, weights, state, batch, out)
    wkv_prefill_reference(inputs, weights, state, batch, out)


both = pytest.mark.parametrize("run", [fused, reference])


@pytest.mark.parametrize("run", [*(partial(fused, gpu=gpu) for gpu in GPUS), reference])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_ragged_batch_from_any_state_touches_nothing_else(run, dtype):
    lengths, slots = [63, 1, 2, 64, 1, 65, 130, 8, 9, 72, 73], [4, 8, 0, 2, 5, 7, 1, 13, 10, 12, 11]
    batch, spans = make_batch(lengths, slots, positions=[0, 7, 3, 64, 0, 1, 9, 5, 0, 2, 6], padding=3)
    inputs, weights = draw(len(batch.tokens), heads=2)
    inputs.projected[sum(lengths) :] = inputs.gates[sum(lengths) :] = torch.nan
    before = normal(14, 2, 64, 64, std=0.5, dtype=dtype)
    state, out = before.clone(), poisoned(len(batch.tokens), 128)
    run(inputs, weights, state, batch, out)

    for slot, rows in zip(slots, spans, strict=True):
        expected, expected_state = exact(inputs, weights, before[slot], rows)
        assert error(out[rows], expected) < OUTPUT_LIMIT
        assert error(state[slot], expected_state) < OUTPUT_LIMIT
    assert out[sum(lengths) :].isnan().all()
    assert identical(state[[3, 6, 9]], before[[3, 6, 9]])


@pytest.mark.parametrize("run", [pytest.param(fused, marks=pytest.mark.slow), reference])
@pytest.mark.parametrize("repeated", [False, True])
def test_prefill_error_over_a_long_prompt(run, repeated, record_property):
    heads = 8 if ON_GPU else 1
    inputs, weights = draw(LONG, heads, repeated, bare=True)
    state, out = normal(1, heads, 64, 64, std=0), poisoned(LONG, 64 * heads)
    expected, expected_state = exact(inputs, weights, state[0], slice(None))
    run(inputs, weights, state, make_batch([LONG], [0])[0], out)
    record_property("errors", (error(out, expected), error(state[0], expected_state)))
    assert error(out, expected) < OUTPUT_LIMIT
    assert error(state[0], expected_state) < PREFILL_STATE_LIMIT


@pytest.mark.parametrize("run", [pytest.param(fused, marks=pytest.mark.slow), reference])
@pytest.mark.parametrize("repeated", [False, True])
def test_decode_error_does_not_build_up_in_an_fp16_state(run, repeated, record_property):
    # The interpreter takes 10 ms a step. The reference, which rounds the same way, goes the whole length everywhere.
    heads, steps = 8 if ON_GPU else 1, LONG if ON_GPU or run is reference else 256
    inputs, weights = draw(steps, heads, repeated, bare=True)
    state, out = normal(1, heads, 64, 64, std=0), poisoned(steps, 64 * heads)
    expected, expected_state = exact(inputs, weights, state[0], slice(None))
    batch, _ = make_batch([1], [0])
    for t in range(steps):
        run(WkvInputs(*(x[t : t + 1] for x in inputs)), weights, state, batch, out[t : t + 1])
        batch.decode_ends.add_(1)
    record_property("errors", (error(out, expected), error(state[0], expected_state)))
    assert error(out, expected) < (REPEATED_DECODE_LIMIT if repeated else OUTPUT_LIMIT)
    assert error(state[0], expected_state) < DECODE_STATE_LIMIT


@pytest.mark.parametrize(("length", "ends"), [(8, [85]), (72, [141, 149]), (73, [141, 150])])
def test_each_chunk_knows_its_position(length, ends):
    batch, _ = make_batch([length], [0], [77])
    assert batch.chunk_ends.tolist() == ends


def test_prefill_expands_gates_of_unequal_ranks():
    ranks, width = (32, 128, 64, 96), 128
    batch, spans = make_batch([70, 20], [0, 1])
    _, weights = draw(1, heads=2)
    expansion = Expansion(normal(width, sum(ranks), std=0.2), ranks)
    projected, first_projected = normal(2, 90, 3 * width + sum(ranks), std=0.5)
    inputs = WkvInputs(projected, first_projected, expand_reference(projected[:, 3 * width :].float(), expansion))
    before = normal(2, 2, 64, 64, std=0.5)
    state, out = before.clone(), poisoned(90, width)
    prefill(inputs, expansion, weights, state, batch, out)
    for slot, rows in enumerate(spans):
        expected, expected_state = exact(inputs, weights, before[slot], rows)
        assert error(out[rows], expected) < OUTPUT_LIMIT
        assert error(state[slot], expected_state) < OUTPUT_LIMIT


@pytest.mark.gpu
def test_prefill_repeats_exactly_with_more_chunks_than_run_at_once():
    lengths, heads = [3000, 5, 1030, 64, 700], 16
    batch, _ = make_batch(lengths, range(len(lengths)))
    inputs, weights = draw(sum(lengths), heads)
    before = normal(len(lengths), heads, 64, 64, std=0.5)
    states, outs = before.repeat(21, 1, 1, 1, 1), poisoned(21, sum(lengths), 64 * heads)
    for run, state, out in zip([reference, *[fused] * 20], states, outs, strict=True):
        run(inputs, weights, state, batch, out)
    assert error(outs[1], outs[0]) < OUTPUT_LIMIT
    assert error(states[1], states[0]) < OUTPUT_LIMIT
    assert identical(outs[2:], outs[1:-1])
    assert identical(states[2:], states[1:-1])


@pytest.mark.parametrize("length", [1, 2, 8])
def test_kernel_and_reference_round_alike_whatever_the_slot(length):
    inputs, weights = draw(length, heads=2)
    start = normal(1, 2, 64, 64).expand(3, -1, -1, -1)
    ours, references = start.clone(), start.clone()
    fused(inputs, weights, ours, make_batch([length], [2], [77])[0], poisoned(length, 128))
    reference(inputs, weights, references, make_batch([length], [0], [77])[0], poisoned(length, 128))
    # Only fp32's own rounding separates them. Another dither would change about a third of the elements.
    assert (ours[2] != references[0]).float().mean() < 0.01


@both
@pytest.mark.parametrize("decay_bias", [30, -30])
def test_fastest_and_slowest_decay_over_full_chunks(run, decay_bias):
    inputs, weights = draw(128, heads=1)
    weights.decay_bias.fill_(decay_bias)
    state, out = normal(1, 1, 64, 64), poisoned(128, 64)
    expected, expected_state = exact(inputs, weights, state[0], slice(None))
    run(inputs, weights, state, make_batch([128], [0])[0], out)
    assert error(out, expected) < OUTPUT_LIMIT
    assert error(state[0], expected_state) < PREFILL_STATE_LIMIT


@both
@pytest.mark.parametrize("length", [1, 5, 20])
def test_a_poisoned_state_stays_poisoned(run, length):
    inputs, weights = draw(length, heads=1)
    state = poisoned(1, 1, 64, 64)
    run(inputs, weights, state, make_batch([length], [0])[0], poisoned(length, 64))
    assert state.isnan().all()


@both
@pytest.mark.parametrize("length", [1, 5, 100])
def test_a_state_at_the_end_of_the_fp16_range_saturates(run, length):
    inputs, weights = draw(length, heads=1)
    state, out = normal(1, 1, 64, 64).sign() * 65504, poisoned(length, 64)
    weights.decay_bias.fill_(-30)
    run(inputs, weights, state, make_batch([length], [0])[0], out)
    assert state.abs().max() == 65504
    assert out.isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize("length", [1, 70, 100])
def test_a_slot_beyond_32_bit_offsets_equals_slot_zero(length):
    heads, last = 64, 2**31 // 64**3 + 8
    inputs, weights = draw(length, heads)
    state = torch.empty(last + 1, heads, 64, 64, dtype=torch.float16, device=DEVICE)
    state[0] = state[last] = normal(heads, 64, 64)
    outs = poisoned(2, length, 64 * heads)
    for slot, out in zip((0, last), outs, strict=True):
        fused(inputs, weights, state, make_batch([length], [slot])[0], out)
    assert torch.equal(outs[0], outs[1])
    assert torch.equal(state[0], state[last])
