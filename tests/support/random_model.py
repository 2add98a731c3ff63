"""Small random RWKV-7 models in the original .pth layout, on which a mistake in any equation moves the logits."""

import re
from pathlib import Path

import torch


def random_weights(*, layers=2, width=128, head_size=64, hidden=None, vocab=256, ranks=(32, 48, 16, 96), seed=0):
    """A bf16 state dict whose values are exact in fp16 too. `ranks` are those of w, a, v and g."""
    hidden = hidden or 4 * width
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape, std):
        return torch.randn(shape, generator=generator) * std

    def uniform(low, high):
        return low + (high - low) * torch.rand((1, 1, width), generator=generator)

    def norm(name):
        return {f"{name}.weight": uniform(0.6, 1.4).flatten(), f"{name}.bias": normal(width, std=0.1)}

    def block():
        unit = width**-0.5
        t = norm("ln1") | norm("ln2") | norm("att.ln_x")
        t |= {f"att.x_{c}": uniform(0, 1) for c in "rwkvag"}
        t |= {"att.w0": uniform(-7, 1.5), "att.a0": uniform(-1.5, 1.5), "att.v0": uniform(-1, 1.5)}
        for c, rank in zip("wavg", ranks, strict=True):
            t[f"att.{c}1"] = normal(width, rank, std=unit)
            t[f"att.{c}2"] = normal(rank, width, std=rank**-0.5)
        t |= {"att.k_k": uniform(0.4, 1.3), "att.k_a": uniform(0.5, 1.3)}
        t["att.r_k"] = normal(width // head_size, head_size, std=0.2)
        # Small keys keep the group norm's input small enough for its epsilon to matter.
        for matrix, gain in {"receptance": 0.7, "key": 0.3, "value": 0.7, "output": 1.0}.items():
            t[f"att.{matrix}.weight"] = normal(width, width, std=gain * unit)
        t["ffn.x_k"] = uniform(0, 1)
        t["ffn.key.weight"] = normal(hidden, width, std=unit)
        t["ffn.value.weight"] = normal(width, hidden, std=0.5 * hidden**-0.5)
        return t

    weights = {"emb.weight": normal(vocab, width, std=0.05)} | norm("blocks.0.ln0")
    for layer in range(layers):
        weights |= {f"blocks.{layer}.{name}": tensor for name, tensor in block().items()}
    weights |= norm("ln_out") | {"head.weight": normal(vocab, width, std=2.5 * width**-0.5)}
    # The trip through fp16 rounds the tiniest values to its coarser steps, which bf16 then holds exactly.
    return {name: tensor.bfloat16().half().bfloat16() for name, tensor in weights.items()}


def random_rwkv_x_weights(attention_layers=1, **sizes):
    """The same for RWKV-X. Larger keys make its attention sharp."""
    weights = {f"rwkv.{name}": tensor for name, tensor in random_weights(**sizes).items()}
    for name, tensor in random_weights(**sizes | {"layers": attention_layers, "seed": 1}).items():
        if re.fullmatch(r"blocks\.\d+\.(ln[12]\..*|ffn\..*|att\.[a-z]+\.weight)", name):
            weights[name.replace("blocks", "moba")] = tensor * 8 if name.endswith("att.key.weight") else tensor
    return weights


def write_random_model(path, **sizes):
    """Save `random_weights(**sizes)` as the .pth file `path`. With `attention_layers`, it is an RWKV-X."""
    torch.save((random_rwkv_x_weights if "attention_layers" in sizes else random_weights)(**sizes), path)
    return Path(path)
