"""What the decode and prefill kernels share: everything around the state's update.

Per head, with i a value index and j a key index, and `gates` the four low-rank outputs:

    w = exp(−e^(−½) · σ(decay_bias + gates₀))        rate = σ(rate_bias + gates₁)
    κ = normalise(k · removal_scale)                  k ← k · (1 + (rate − 1) · key_rate)
    v ← v + (first layer's v − v) · σ(residual_bias + gates₂)
    S[i,j] ← S[i,j]·w[j] − (S κ)[i]·κ[j]·rate[j] + v[i]·k[j]
    out = (GroupNorm(S r) + v · Σ r·k·bonus) · gates₃
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F

from rwkv7.kernels.functions import sigmoid
from rwkv7.kernels.language import tl, triton

HEAD_SIZE = 64  # of the Triton kernels; the references take any
FASTEST_LOG_DECAY = -math.exp(-0.5)
KEY_EPSILON = 1e-12

HEAD = tl.constexpr(HEAD_SIZE)
_FASTEST_LOG_DECAY = tl.constexpr(FASTEST_LOG_DECAY)
_KEY_EPSILON_SQUARED = tl.constexpr(KEY_EPSILON**2)


class WkvWeights(NamedTuple):
    """Vectors of the model's width, and the group norm's epsilon."""

    decay_bias: torch.Tensor
    rate_bias: torch.Tensor
    residual_bias: torch.Tensor
    removal_scale: torch.Tensor
    key_rate: torch.Tensor
    bonus: torch.Tensor
    norm_weight: torch.Tensor
    norm_bias: torch.Tensor
    epsilon: float = 64e-5


class WkvInputs(NamedTuple):
    projected: torch.Tensor  # (rows, at least 3 × width): r, k and v side by side
    first_projected: torch.Tensor  # the same of the first layer
    gates: torch.Tensor  # (rows, 4, width), before bias and activation


@triton.jit
def load_float(pointer):
    return tl.load(pointer).to(tl.float32)


@triton.jit
def to_log_decay(gate, bias):
    return sigmoid(gate.to(tl.float32) + bias.to(tl.float32)) * _FASTEST_LOG_DECAY


@triton.jit
def to_keys(k, gate, bias, removal_scale, key_rate):
    """Return κ, κ·rate and the key that is written. Heads lie along the last axis."""
    k = k.to(tl.float32)
    rate = sigmoid(gate.to(tl.float32) + bias.to(tl.float32))
    removal = k * removal_scale.to(tl.float32)
    removal *= tl.rsqrt(tl.maximum(tl.sum(removal * removal, -1, keep_dims=True), _KEY_EPSILON_SQUARED))
    return removal, removal * rate, k * (1 + (rate - 1) * key_rate.to(tl.float32))


@triton.jit
def to_value(v, first_v, gate, bias):
    v = v.to(tl.float32)
    return v + (first_v.to(tl.float32) - v) * sigmoid(gate.to(tl.float32) + bias.to(tl.float32))


@triton.jit
def group_norm(y, weight, bias, epsilon):
    y -= tl.sum(y, -1, keep_dims=True) / HEAD
    y *= tl.rsqrt(tl.sum(y * y, -1, keep_dims=True) / HEAD + epsilon)
    return y * weight.to(tl.float32) + bias.to(tl.float32)


class Heads(NamedTuple):
    """The reference implementations' inputs to the update, each fp32 (rows, heads, head size)."""

    r: torch.Tensor
    log_decay: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    removal: torch.Tensor  # κ
    replacement: torch.Tensor  # κ · rate


def to_heads_reference(inputs: WkvInputs, weights: WkvWeights, rows: slice, head_size: int) -> Heads:
    width = inputs.gates.shape[-1]
    split = (-1, width // head_size, head_size)
    r, k, v = inputs.projected[rows, : 3 * width].float().split(width, 1)
    gates = inputs.gates[rows].float().unbind(1)
    rate = (gates[1] + weights.rate_bias).sigmoid_()
    removal = F.normalize((k * weights.removal_scale).view(split), dim=-1, eps=KEY_EPSILON)
    first_v = inputs.first_projected[rows, 2 * width : 3 * width].float()
    return Heads(
        r=r.view(split),
        log_decay=(gates[0] + weights.decay_bias).sigmoid_().mul(FASTEST_LOG_DECAY).view(split),
        k=torch.addcmul(k, k, (rate - 1).mul_(weights.key_rate)).view(split),
        v=torch.lerp(v, first_v, (gates[2] + weights.residual_bias).sigmoid_()).view(split),
        removal=removal,
        replacement=removal * rate.view(split),
    )


def read_out_reference(y: torch.Tensor, heads: Heads, gate: torch.Tensor, weights: WkvWeights) -> torch.Tensor:
    """Return the output, (rows, width), from S r in the shape of the heads."""
    bonus = (heads.r * heads.k).mul_(weights.bonus.view(y.shape[1:])).sum(-1, keepdim=True)
    normed = F.layer_norm(y, y.shape[-1:], eps=weights.epsilon).flatten(1)
    out = torch.addcmul(weights.norm_bias.float(), normed, weights.norm_weight)
    out.view(y.shape).addcmul_(bonus, heads.v)
    return out.mul_(gate)
