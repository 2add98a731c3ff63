"""The kernels that only a drafter uses."""

import pytest
import torch
import torch.nn.functional as F
from rig import DEVICE, GPU, error, make_batch, needs_triton, normal, poisoned

from rwkv7.kernels.attention.rotary import Rotary, rotate_heads, rotate_heads_reference
from rwkv7.kernels.drafter.copy_rows import RowCopy, copy_rows
from rwkv7.kernels.drafter.follow_round import Origins, follow_round, follow_round_reference
from rwkv7.kernels.drafter.gate import gate
from rwkv7.kernels.drafter.guess import guess
from rwkv7.kernels.norm.layer_norm import Norm
from rwkv7.kernels.row_log import Rows


@pytest.mark.parametrize("on_kernel", [False, pytest.param(True, marks=needs_triton)])
def test_rotation_is_exact_at_any_position(on_kernel):
    x, weights, positions = normal(3, 3 * 128), normal(2, 128), torch.tensor([0, 700, 50_000_001], device=DEVICE)
    heads = x[:, :256].double().view(3, 2, 128)
    normed = heads * (heads.square().mean(2, keepdim=True) + 1e-6).rsqrt() * weights
    angles = positions[:, None, None] * 1e6 ** (-torch.arange(16, dtype=torch.float64, device=DEVICE) / 16)
    turned = torch.complex(normed[..., :16], normed[..., 16:32]) * (1j * angles).exp()
    expected = torch.cat([turned.real, turned.imag, normed[..., 32:]], 2).flatten(1)
    untouched = x[:, 256:].clone()

    arguments = x, Rotary.of(weights, 32, 1e6, 1e-6), positions.int() + 1
    if on_kernel:
        rotate_heads(GPU, *arguments)
    else:
        rotate_heads_reference(*arguments)
    assert error(x[:, :256], expected) < 5e-4
    assert torch.equal(x[:, 256:], untouched)


@pytest.mark.parametrize("follow", [follow_round_reference, pytest.param(follow_round, marks=needs_triton)])
def test_guesses_start_from_the_last_row_that_each_sequence_kept(follow):
    slots, last_rows = [5, 5, 5, 0, 2, 2, -1], [2, -1, -1, 3, 5, -1, -1]
    ends, kept = [10, 11, 12, 1, 30, 31, -1], [2, 9, 9, 1, 2, 9, 9]
    verified = Rows(*torch.tensor([[0] * 7, slots, last_rows, ends, kept], dtype=torch.int32, device=DEVICE))
    last_kept, origins = torch.zeros_like(verified.kept), verified.kept.new_full((4, 4), 9)
    follow(verified, last_kept, Origins(*origins))
    assert last_kept.tolist() == [1, -1, -1, 3, 5, -1, -1]
    assert origins.tolist() == [[1, 3, 5, 0], [5, 0, 2, -1], [11, 1, 31, -1], [0, 1, 2, -1]]


@needs_triton
def test_a_guess_advances_its_sequence_and_skips_padding():
    batch, _ = make_batch([1, 1], [2, 0], [10, 4], padding=1)
    batch.decode_ends[2] = 11
    logits, vocabulary = -normal(3, 48, dtype=torch.float32).abs() - 1, torch.arange(100, 148, device=DEVICE).int()
    logits[0, 47] = logits[1, 5] = -0.5
    drafts = torch.zeros(4, 7, dtype=torch.int32, device=DEVICE)
    guess(GPU, logits, vocabulary, batch, drafts[1:], depth=1)
    assert drafts[:, 1].tolist() == [0, 105, 0, 147] and drafts.count_nonzero() == 2
    assert batch.tokens[:2].tolist() == [147, 105]
    assert batch.decode_ends.tolist() == [12, 6, -1]


@needs_triton
def test_rows_are_chosen_normalised_and_copied_side_by_side():
    x, rows, out = normal(5, 192), torch.tensor([4, 0, 4], dtype=torch.int32, device=DEVICE), poisoned(3, 4, 192)
    first, second = Norm(*normal(2, 192)), Norm(*normal(2, 192))
    copy_rows(
        GPU,
        RowCopy(out[:, 0], x, first, second, rows),
        RowCopy(out[:, 1], x, first),
        RowCopy(out[:, 2], x[1].expand(3, -1)),
    )
    once = F.layer_norm(x.double(), [192], first.weight.double(), first.bias.double())
    twice = F.layer_norm(once, [192], second.weight.double(), second.bias.double())
    assert error(out[:, 0], twice[rows]) < 5e-4 and error(out[:, 1], once[:3]) < 5e-4
    assert (out[:, 2] == x[1]).all() and out[:, 3].isnan().all()


@needs_triton
def test_gates_are_read_from_the_end_of_a_wider_row():
    y, gates = normal(3, 1280), normal(3, 1536)[:, 256:]
    expected = y.double() * gates.double().sigmoid()
    gate(GPU, y, gates)
    assert error(y, expected) < 5e-4
