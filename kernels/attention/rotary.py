"""The RMS norm of each query and key head, and its rotation by the token's position p, in place.

    n = x / RMS(x) · weight        x[i] = n[i] cos(2π p turns[i]) + n[partners[i]] sin(2π p turns[i])

Whole turns are dropped in float64. In float32, an angle would be off by a degree after a million tokens.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from rwkv7.kernels.gpu import Gpu, start_next_kernel, wait_for_inputs
from rwkv7.kernels.language import kernel, tl

_TURN = tl.constexpr(math.tau)


class Rotary(NamedTuple):
    weights: torch.Tensor  # (query and key heads, head size)
    partners: torch.Tensor  # int32 (head size,)
    turns: torch.Tensor  # float64 (head size,): negative for the first of a pair, and zero for a channel that stays
    epsilon: float

    @classmethod
    def of(cls, weights: torch.Tensor, rotated: int, theta: float, epsilon: float) -> Rotary:
        """Pair channel i with i + rotated / 2, and turn them by theta^(−2i / rotated) radians a token."""
        partners = torch.arange(weights.shape[1], dtype=torch.int32)
        partners[:rotated] = partners[:rotated].roll(rotated // 2)
        pair_turns = theta ** (-torch.arange(0, rotated, 2, dtype=torch.float64) / rotated) / math.tau
        turns = torch.cat([-pair_turns, pair_turns, pair_turns.new_zeros(len(partners) - rotated)])
        return cls(weights, partners.to(weights.device), turns.to(weights.device), epsilon)


@kernel()
def _rotate_heads(x, rotary, ends, STRIDE: tl.constexpr, HEAD: tl.constexpr, OVERLAP: tl.constexpr):
    start_next_kernel(OVERLAP)
    head, row = tl.program_id(0), tl.program_id(1)
    channel = tl.arange(0, HEAD)
    partner, turns = tl.load(rotary.partners + channel), tl.load(rotary.turns + channel)
    weight = tl.load(rotary.weights + head * HEAD + channel).to(tl.float32)
    wait_for_inputs(OVERLAP)

    x += row * STRIDE + head * HEAD + channel
    values = tl.load(x).to(tl.float32)
    normed = values * tl.rsqrt(tl.sum(values * values) / HEAD + rotary.epsilon) * weight
    turns *= tl.load(ends + row) - 1
    angle = (turns - tl.floor(turns)).to(tl.float32) * _TURN
    tl.store(x, normed * tl.cos(angle) + tl.gather(normed, partner, 0) * tl.sin(angle))


def rotate_heads(gpu: Gpu, x: torch.Tensor, rotary: Rotary, ends: torch.Tensor) -> None:
    """x: (rows, at least the heads × their size); ends: each row's position plus one."""
    heads, size = rotary.weights.shape
    _rotate_heads[(heads, len(x))](x, rotary, ends, x.stride(0), size, num_warps=1, **gpu.overlap(len(x)))


def rotate_heads_reference(x: torch.Tensor, rotary: Rotary, ends: torch.Tensor) -> None:
    heads = x[:, : rotary.weights.numel()].unflatten(1, rotary.weights.shape)
    normed = torch.rms_norm(heads.float(), heads.shape[2:], eps=rotary.epsilon) * rotary.weights
    angles = ((ends[:, None, None] - 1) * rotary.turns).frac().float() * math.tau
    heads.copy_(normed * angles.cos() + normed[..., rotary.partners] * angles.sin())
