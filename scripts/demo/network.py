"""A trainable RWKV-7 in plain PyTorch, as functions of a dict that has the names and shapes of a .pth checkpoint."""

import functools
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

HEAD = 64
CHUNK = 64
LOW_RANKS = {"w": 32, "a": 32, "v": 32, "g": 64}

Weights = dict[str, Tensor]


def initial_weights(vocabulary: int, width: int, layers: int) -> Weights:
    """RWKV-7's recommended initialisation."""
    weights = {
        "emb.weight": torch.empty(vocabulary, width).uniform_(-1e-4, 1e-4),
        "head.weight": _orthogonal(vocabulary, width, 0.5 * math.sqrt(vocabulary / width)),
    }
    for layer in range(layers):
        weights |= {f"blocks.{layer}.{name}": value for name, value in _initial_block(layer, layers, width).items()}
    for norm in ["blocks.0.ln0", "ln_out", *(f"blocks.{layer}.ln{n}" for layer in range(layers) for n in (1, 2))]:
        weights |= {f"{norm}.weight": torch.ones(width), f"{norm}.bias": torch.zeros(width)}
    return weights


def _initial_block(layer: int, layers: int, width: int) -> Weights:
    depth, shallowness = layer / (layers - 1), 1 - layer / layers
    channel = torch.arange(width).view(1, 1, width)
    ramp = channel / (width - 1)
    zigzag = 2 * (channel % HEAD) / (HEAD - 1) - 1
    zigzag = zigzag * zigzag.abs()
    shift_powers = {"r": 0.2, "w": 0.9, "k": 0.7, "v": 0.7, "a": 0.9, "g": 0.2}
    block = {f"att.x_{name}": 1 - (channel / width) ** (power * shallowness) for name, power in shift_powers.items()}
    for name, rank in LOW_RANKS.items():
        block |= {f"att.{name}1": torch.zeros(width, rank), f"att.{name}2": _orthogonal(rank, width, 0.1)}
    block |= {
        "att.w0": -5.5 + 6 * ramp ** (1 + depth**0.3) + 2.5 * zigzag,
        "att.a0": -0.19 + 0.3 * zigzag + 0.4 * (ramp - 0.5),
        "att.v0": 0.73 - 0.4 * (ramp - 0.5),
        "att.k_k": 0.71 - 0.1 * (ramp - 0.5),
        "att.k_a": torch.full((1, 1, width), 1.02),
        "att.r_k": torch.full((width // HEAD, HEAD), -0.04),
        "att.receptance.weight": _orthogonal(width, width, 1),
        "att.key.weight": _orthogonal(width, width, 0.1),
        "att.value.weight": _orthogonal(width, width, 1),
        "att.output.weight": torch.zeros(width, width),
        "att.ln_x.weight": torch.full((width,), ((layer + 1) / layers) ** 0.7),
        "att.ln_x.bias": torch.zeros(width),
        "ffn.x_k": 1 - (channel / width) ** (shallowness**4),
        "ffn.key.weight": _orthogonal(4 * width, width, 1),
        "ffn.value.weight": torch.zeros(width, 4 * width),
    }
    unused = ("att.v0", "att.v1", "att.v2") if layer == 0 else ()
    return {name: value for name, value in block.items() if name not in unused}


def _orthogonal(rows: int, columns: int, gain: float) -> Tensor:
    return nn.init.orthogonal_(torch.empty(rows, columns), gain)


def forward(weights: Weights, tokens: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
    """Logits for tokens (rows, length), and the new states (layers, rows · heads, key, value).

    The length is a multiple of CHUNK. The token shift starts from zero in every call.
    """
    x = _norm(weights, "blocks.0.ln0", F.embedding(tokens, weights["emb.weight"]))
    v_first, new_states = None, []
    for layer, state in enumerate(states):
        prefix = f"blocks.{layer}."
        block = {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}
        mixed, v_first, state = _time_mix(block, _norm(block, "ln1", x), v_first, state)
        x = x + mixed
        x = x + _channel_mix(block, _norm(block, "ln2", x))
        new_states.append(state)
    return F.linear(_norm(weights, "ln_out", x), weights["head.weight"]), torch.stack(new_states)


def _norm(weights: Weights, name: str, x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], weights[f"{name}.weight"], weights[f"{name}.bias"])


def _shift_difference(x: Tensor) -> Tensor:
    return F.pad(x, (0, 0, 1, -1)) - x


def _channel_mix(block: Weights, x: Tensor) -> Tensor:
    hidden = F.linear(torch.addcmul(x, _shift_difference(x), block["ffn.x_k"]), block["ffn.key.weight"]).relu()
    return F.linear(hidden * hidden, block["ffn.value.weight"])


def _time_mix(block: Weights, x: Tensor, v_first: Tensor | None, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    att = {name.removeprefix("att."): value for name, value in block.items()}
    difference = _shift_difference(x)
    mix = {name: torch.addcmul(x, difference, att[f"x_{name}"]) for name in "rwkvag"}

    def up(name: str, hidden: Tensor) -> Tensor:
        return F.linear(hidden, att[f"{name}2"].T, att[f"{name}0"].flatten()).sigmoid()

    def heads(t: Tensor) -> Tensor:
        return t.unflatten(-1, (-1, HEAD))

    r = F.linear(mix["r"], att["receptance.weight"])
    k = F.linear(mix["k"], att["key.weight"])
    v = F.linear(mix["v"], att["value.weight"])
    log_decay = -math.exp(-0.5) * up("w", (mix["w"] @ att["w1"]).tanh())
    rate = up("a", mix["a"] @ att["a1"])
    gate = (mix["g"] @ att["g1"]).sigmoid() @ att["g2"]
    kappa = heads(k * att["k_k"])
    kappa = kappa * ((kappa * kappa).sum(-1, keepdim=True) + 1e-12).rsqrt()
    k = k * torch.addcmul(1 - att["k_a"], rate, att["k_a"])
    if v_first is None:
        v_first = v
    else:
        v = torch.lerp(v, v_first, up("v", mix["v"] @ att["v1"]))

    r, k, v = heads(r), heads(k), heads(v)
    y, state = wkv(r, heads(log_decay), k, v, -kappa, kappa * heads(rate), state)
    y = y - y.mean(-1, keepdim=True)
    y = y * ((y * y).mean(-1, keepdim=True) + 64e-5).rsqrt()
    y = torch.addcmul(heads(att["ln_x.bias"]), y, heads(att["ln_x.weight"]))
    y = torch.addcmul(y, v, (r * k * att["r_k"]).sum(-1, keepdim=True))
    return F.linear(y.flatten(2) * gate, att["output.weight"]), v_first, state


def wkv(r: Tensor, log_w: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """S ← diag(w)·S + b·(aᵀS) + k·vᵀ and y = rᵀS in the chunked WY form, on inputs (rows, length, heads, HEAD).

    Inputs may be bf16, whose range holds a chunk's inverse decay (up to 7e16), but not fp16.
    """
    rows, length, heads, _ = r.shape
    chunks, dtype = length // CHUNK, r.dtype
    r, log_w, k, v, a, b = (
        t.view(rows, chunks, CHUNK, heads, HEAD).permute(1, 0, 3, 2, 4).reshape(-1, CHUNK, HEAD)
        for t in (r, log_w, k, v, a, b)
    )
    log_w = log_w.float()
    total = log_w.cumsum(1)
    decayed, undecayed = total.exp().to(dtype), (-total).exp().to(dtype)
    r, a, k, b = r * decayed, a * (total - log_w).exp().to(dtype), k * undecayed, b * undecayed

    # What a token removes from the state is linear in the state S that its chunk starts from: W·S + U.
    inverse = _UnitTriangularInverse.apply((a @ b.mT).tril(-1))
    w, u = inverse @ a, inverse @ ((a @ k.mT).tril(-1) @ v)

    chunk_decay = log_w.sum(1).exp().unsqueeze(-1)
    transitions = chunk_decay * (torch.eye(HEAD, device=r.device) + b.mT @ w)
    writes = chunk_decay * torch.baddbmm(k.mT @ v, b.mT, u)
    starts = []
    for transition, write in zip(transitions.chunk(chunks), writes.chunk(chunks), strict=True):
        starts.append(state)
        state = torch.baddbmm(write, transition, state)
    start = torch.cat(starts).to(dtype)

    y = r @ start + (r @ b.mT).tril() @ torch.baddbmm(u, w, start) + (r @ k.mT).tril() @ v
    return y.view(chunks, rows, heads, CHUNK, HEAD).permute(1, 0, 3, 2, 4).reshape(rows, length, heads, HEAD), state


class _UnitTriangularInverse(torch.autograd.Function):
    """(I − A)⁻¹ for strictly lower triangular A, by substitution over blocks that double in size."""

    @staticmethod
    def forward(ctx: Any, lower: Tensor) -> Tensor:
        first, *others = _joining_masks(lower.device)
        inverse = torch.eye(CHUNK, device=lower.device) + lower * first
        for mask in others:
            inverse = torch.baddbmm(inverse, inverse @ (lower * mask), inverse)
        inverse = inverse.to(lower.dtype)
        ctx.save_for_backward(inverse)
        return inverse

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (inverse,) = ctx.saved_tensors
        return inverse.mT @ gradient @ inverse.mT


@functools.cache
def _joining_masks(device: torch.device) -> list[Tensor]:
    """For each block size 1, 2, 4 …, the entries that join two neighbouring blocks of that size."""
    index = torch.arange(CHUNK, device=device)
    differing_bits = index[:, None] ^ index
    return [(differing_bits >> level == 1).float() for level in range(CHUNK.bit_length() - 1)]
