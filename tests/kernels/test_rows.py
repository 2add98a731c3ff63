"""The kernels that work a row at a time, against their references."""

from dataclasses import replace

import pytest
import torch
from rig import DEVICE, GPU, GPUS, as_matrix, error, identical, make_batch, needs_triton, normal, poisoned

from rwkv7.kernels.copy_slots import copy_slots, copy_slots_reference
from rwkv7.kernels.embed import embed, resolve_tokens
from rwkv7.kernels.norm.layer_norm import Norm, layer_norm_reference, norm_rows
from rwkv7.kernels.norm.token_shift import TokenShift, norm_shift, norm_shift_reference
from rwkv7.kernels.quant.eight_bit import Quantized
from rwkv7.kernels.sequence_feed import SAMPLED

pytestmark = needs_triton
on_each_gpu = pytest.mark.parametrize("gpu", GPUS)

LIMIT = 5e-4
WIDTH = 192


@pytest.mark.parametrize("mixes", [1, 6])
@on_each_gpu
def test_norm_shift(gpu, mixes):
    batch, _ = make_batch([5, 1, 2, 1], [3, 0, 5, 2], padding=2)
    x = normal(11, WIDTH) * 3 + 20
    shift = TokenShift(Norm(normal(WIDTH), normal(WIDTH)), normal(mixes, WIDTH))
    before = normal(7, WIDTH)
    state, expected_state = before.clone(), before.float()
    out = poisoned(mixes, 12, WIDTH)
    norm_shift(gpu, x, shift, state, batch, out[:, :11])
    expected = norm_shift_reference(x, shift, expected_state, batch)
    assert error(out[:, :9], expected[:, :9]) < LIMIT
    assert error(state, expected_state) < LIMIT
    assert identical(state[[1, 4, 6]], before[[1, 4, 6]])
    assert out[:, 11].isnan().all()


@on_each_gpu
def test_norm_shift_adds_up_shares(gpu):
    batch, _ = make_batch([5, 1, 2], [2, 0, 1])
    shares, x = normal(3, 8, WIDTH, dtype=torch.float32), poisoned(8, WIDTH)
    shift = TokenShift(Norm(normal(WIDTH), normal(WIDTH)), normal(6, WIDTH))
    state, out = normal(3, WIDTH), poisoned(6, 8, WIDTH)
    expected_state = state.float()
    norm_shift(gpu, x, shift, state, batch, out, shares=shares)
    assert error(x, shares.sum(0)) < LIMIT
    assert error(out, norm_shift_reference(x, shift, expected_state, batch)) < LIMIT
    assert error(state, expected_state) < LIMIT


def test_norm_shift_is_the_same_however_many_rows_a_program_takes():
    lengths = [1, 1, 1, 5, 2, 19, 3, 9]  # they start anywhere among a program's eight rows
    batch, _ = make_batch(lengths, range(len(lengths)), padding=7)
    x = normal(48, WIDTH) * 3 + 20
    shift = TokenShift(Norm(normal(WIDTH), normal(WIDTH)), normal(6, WIDTH))
    before = normal(len(lengths), WIDTH)
    expected_state = before.float()
    expected = norm_shift_reference(x, shift, expected_state, batch)
    for sm_count in (4, 8, 16):
        state, out = before.clone(), poisoned(6, 48, WIDTH)
        norm_shift(replace(GPU, sm_count=sm_count), x, shift, state, batch, out)
        assert error(out[:, :41], expected[:, :41]) < LIMIT
        assert error(state, expected_state) < LIMIT


@on_each_gpu
def test_norm_rows(gpu):
    x, norm = normal(6, WIDTH) + 5, Norm(normal(WIDTH), normal(WIDTH))
    rows = torch.tensor([5, 0, 3], dtype=torch.int32, device=DEVICE)
    out = poisoned(3, WIDTH)
    norm_rows(gpu, x, rows, norm, out)
    expected = layer_norm_reference(x[rows], norm)
    assert error(out, expected) < LIMIT


def test_norm_of_rows_that_lie_far_from_zero():
    x, norm = normal(2, WIDTH) + 50, Norm(normal(WIDTH), normal(WIDTH))
    x[1] = 1000  # whose variance must not cancel to less than zero
    out = poisoned(2, WIDTH)
    norm_rows(GPU, x, torch.arange(2, dtype=torch.int32, device=DEVICE), norm, out)
    expected = torch.layer_norm(x.double(), (WIDTH,), norm.weight.double(), norm.bias.double())
    assert error(out[0], expected[0]) < LIMIT
    assert out[1].isfinite().all()


@on_each_gpu
def test_embed_finds_the_sampled_token(gpu):
    batch, _ = make_batch([1, 1, 2], [2, 0, 1], padding=1)
    batch.tokens[:4] = torch.tensor([SAMPLED, 4, 9, 0])
    table, sampled = normal(10, WIDTH), torch.tensor([1, 2, 7], dtype=torch.int32, device=DEVICE)
    out = poisoned(5, WIDTH)
    embed(gpu, table, sampled, batch, out)
    reference = table[resolve_tokens(batch, sampled)]
    assert torch.equal(out[:4], table[[7, 4, 9, 0]])
    assert torch.equal(reference[:4], out[:4])


@on_each_gpu
def test_embed_scales_each_group_of_an_eight_bit_table(gpu):
    batch, _ = make_batch([3], [0])
    batch.tokens[:] = torch.tensor([9, 0, 4])
    codes, scales = normal(10, 3, 64, std=30, dtype=torch.int8), normal(10, 3, 1, dtype=torch.float32)
    out, sampled = poisoned(4, WIDTH), torch.zeros(1, dtype=torch.int32, device=DEVICE)
    embed(gpu, Quantized(codes, scales), sampled, batch, out[:3])
    reference = as_matrix(Quantized(codes, scales)).rows(batch.tokens).dequantize().half()
    assert torch.equal(out[:3], (codes * scales).flatten(1)[[9, 0, 4]].half())
    assert torch.equal(reference, out[:3])
    assert out[3].isnan().all()


def test_copy_slots():
    pool = normal(3, 7, 4100)
    expected, reference, pairs = pool[:, [5, 1, 2, 5, 4, 5, 1]], pool.clone(), torch.tensor([[5, 0], [1, 6], [5, 3]])
    copy_slots(pool, pairs.to(DEVICE))
    copy_slots_reference(reference, pairs)
    assert torch.equal(pool, expected)
    assert torch.equal(reference, expected)
