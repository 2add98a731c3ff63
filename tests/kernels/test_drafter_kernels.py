"""The kernels that only a drafter uses."""

import pytest
import torch
from rig import DEVICE, GPU, error, make_batch, needs_triton, normal

from rwkv7.kernels.attention.rotary import Rotary, rotate_heads, rotate_heads_reference
from rwkv7.kernels.guess import guess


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


@needs_triton
def test_a_guess_advances_its_sequence_and_skips_padding():
    batch, _ = make_batch([1, 1], [2, 0], [10, 4], padding=1)
    batch.decode_ends[2] = 11
    logits, vocabulary = -normal(3, 48, dtype=torch.float32).abs() - 1, torch.arange(100, 148, device=DEVICE).int()
    logits[0, 47] = logits[1, 5] = -0.5
    drafts = torch.zeros(4, 7, dtype=torch.int32, device=DEVICE)
    guess(logits, vocabulary, batch, drafts[1:], depth=1)
    assert drafts[:, 1].tolist() == [0, 105, 0, 147] and drafts.count_nonzero() == 2
    assert batch.tokens[:2].tolist() == [147, 105]
    assert batch.decode_ends.tolist() == [12, 6, -1]
