"""The kernels that work a row at a time, against their twins."""

import pytest
import torch
from rig import CARDS, DEVICE, error, identical, make_batch, needs_triton, normal, poisoned

from rwkv7.kernels.copy_slots import copy_slots, copy_slots_plain
from rwkv7.kernels.embed import embed, embed_plain
from rwkv7.kernels.feed import SAMPLED
from rwkv7.kernels.norm import Norm, norm_rows, norm_rows_plain
from rwkv7.kernels.norm_shift import Shift, norm_shift, norm_shift_plain
from rwkv7.kernels.quantized import Quantized

pytestmark = needs_triton
on_each_card = pytest.mark.parametrize("card", CARDS)

LIMIT = 5e-4
WIDTH = 192


@pytest.mark.parametrize("mixes", [1, 6])
@on_each_card
def test_norm_shift(card, mixes):
    batch, _ = make_batch([5, 1, 2, 1], [3, 0, 5, 2], padding=2)
    x = normal(11, WIDTH) * 3 + 20
    shift = Shift(Norm(normal(WIDTH), normal(WIDTH)), normal(mixes, WIDTH))
    before = normal(7, WIDTH)
    state, expected_state = before.clone(), before.float()
    out, expected = poisoned(mixes, 12, WIDTH), poisoned(mixes, 11, WIDTH, dtype=torch.float32)
    norm_shift(card, x, shift, state, batch, out[:, :11])
    norm_shift_plain(x, shift, expected_state, batch, expected)
    assert error(out[:, :9], expected[:, :9]) < LIMIT
    assert error(state, expected_state) < LIMIT
    assert identical(state[[1, 4, 6]], before[[1, 4, 6]])
    assert out[:, 11].isnan().all()


def test_norm_rows():
    x, norm = normal(6, WIDTH) + 5, Norm(normal(WIDTH), normal(WIDTH))
    rows = torch.tensor([5, 0, 3], dtype=torch.int32, device=DEVICE)
    out, expected = poisoned(3, WIDTH), poisoned(3, WIDTH, dtype=torch.float32)
    norm_rows(x, rows, norm, out)
    norm_rows_plain(x, rows, norm, expected)
    assert error(out, expected) < LIMIT


@on_each_card
def test_embed_finds_the_sampled_token(card):
    batch, _ = make_batch([1, 1, 2], [2, 0, 1], padding=1)
    batch.tokens[:4] = torch.tensor([SAMPLED, 4, 9, 0])
    table, sampled = normal(10, WIDTH), torch.tensor([1, 2, 7], dtype=torch.int32, device=DEVICE)
    out, twin = poisoned(5, WIDTH), poisoned(5, WIDTH)
    embed(card, table, sampled, batch, out)
    embed_plain(table, sampled, batch, twin)
    assert torch.equal(out[:4], table[[7, 4, 9, 0]])
    assert torch.equal(twin[:4], out[:4])


@on_each_card
def test_embed_scales_each_group_of_an_eight_bit_table(card):
    batch, _ = make_batch([3], [0])
    batch.tokens[:] = torch.tensor([9, 0, 4])
    codes, scales = normal(10, 3, 64, std=30, dtype=torch.int8), normal(10, 3, 1, dtype=torch.float32)
    out, twin, sampled = poisoned(4, WIDTH), poisoned(3, WIDTH), torch.zeros(1, dtype=torch.int32, device=DEVICE)
    embed(card, Quantized(codes, scales), sampled, batch, out[:3])
    embed_plain(Quantized(codes, scales), sampled, batch, twin)
    assert torch.equal(out[:3], (codes * scales).flatten(1)[[9, 0, 4]].half())
    assert torch.equal(twin, out[:3])
    assert out[3].isnan().all()


def test_copy_slots():
    pool = normal(3, 7, 4100)
    expected, twin, pairs = pool[:, [5, 1, 2, 5, 4, 5, 1]], pool.clone(), torch.tensor([[5, 0], [1, 6], [5, 3]])
    copy_slots(pool, pairs.to(DEVICE))
    copy_slots_plain(twin, pairs)
    assert torch.equal(pool, expected)
    assert torch.equal(twin, expected)
