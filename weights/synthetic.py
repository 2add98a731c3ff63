"""Random weights with a published model's shapes, for timing only.

Two properties of trained weights decide speed, and both are reproduced: about 88% of the channel-mix activations
are zero, differently for each token, and the decays span slow to fast. The text such a model writes is noise.
"""

import torch
from torch import Tensor

from rwkv7.weights.checkpoint import Checkpoint
from rwkv7.weights.errors import LoadError
from rwkv7.weights.releases import RWKV_X_SIZES, SIZES
from rwkv7.weights.shape import ModelShape

ZERO_THRESHOLD = 1.15  # standard deviations below zero at which channel-mix inputs are centred


def synthetic_checkpoint(size: str, device: str = "cpu") -> Checkpoint:
    """Random weights in the shape of the published model of that size."""
    shapes = SIZES | RWKV_X_SIZES
    if size.upper() not in shapes:
        raise LoadError(f"There is no synthetic model of size {size!r}; choose from {', '.join(shapes)}.")
    return random_checkpoint(shapes[size.upper()], device)


def random_checkpoint(shape: ModelShape, device: str) -> Checkpoint:
    """bf16 weights made on `device` as they are asked for. Only the latest layer is kept, so read layer by layer."""
    latest: dict[str, Tensor] = {}

    # Each part has its own seed, so values do not depend on the order of reading.
    def read(name: str) -> Tensor:
        if name in latest:
            return latest[name]
        latest.clear()
        if name == "emb.weight":
            return _Random(shape.width, device, seed=0).normal(shape.vocab, shape.width, std=1).bfloat16()
        if name == "head.weight":
            std = 2 * shape.width**-0.5
            return _Random(shape.width, device, seed=1).normal(shape.vocab, shape.width, std=std).bfloat16()
        if name.startswith(("blocks.0.ln0.", "ln_out.")):
            random = _Random(shape.width, device, seed=2)
            return (random.norm("blocks.0.ln0") | random.norm("ln_out"))[name].bfloat16()
        kind, layer, _ = name.split(".", 2)
        seed = 3 + int(layer) + (shape.layers if kind == "moba" else 0)
        tensors = _block(_Random(shape.width, device, seed), shape)  # an attention layer reads only some of them
        latest.update({f"{kind}.{layer}.{part}": tensor.bfloat16() for part, tensor in tensors.items()})
        return latest[name]

    return Checkpoint(shape, read)


class _Random:
    def __init__(self, width: int, device: str, seed: int) -> None:
        self._width = width
        self._device = device
        self._generator = torch.Generator(device).manual_seed(seed)

    def normal(self, *dims: int, std: float) -> Tensor:
        return torch.randn(dims, generator=self._generator, device=self._device).mul_(std)

    def vector(self, low: float, high: float) -> Tensor:
        return low + (high - low) * torch.rand(self._width, generator=self._generator, device=self._device)

    def norm(self, name: str) -> dict[str, Tensor]:
        return {f"{name}.weight": self.vector(0.9, 1.1), f"{name}.bias": self.normal(self._width, std=0.01)}


def _block(random: _Random, shape: ModelShape) -> dict[str, Tensor]:
    normal, vector, width = random.normal, random.vector, shape.width
    unit = width**-0.5
    block = random.norm("ln1") | random.norm("ln2") | random.norm("att.ln_x")
    block |= {f"att.x_{c}": vector(0, 1) for c in "rwkvag"}
    for c, rank in zip("wavg", shape.ranks, strict=True):
        block[f"att.{c}1"] = normal(width, rank, std=unit)
        block[f"att.{c}2"] = normal(rank, width, std=max(rank, 1) ** -0.5)
    block |= {"att.w0": vector(-7, 1), "att.a0": vector(-1, 1), "att.v0": vector(-1, 1)}
    block |= {"att.k_k": vector(0.5, 1), "att.k_a": vector(0.9, 1.1), "att.r_k": normal(width, std=0.05)}
    block |= {f"att.{m}.weight": normal(width, width, std=unit).bfloat16() for m in ("receptance", "key", "value")}
    block["att.output.weight"] = normal(width, width, std=0.3 * unit)

    # The channel mix has no bias, so the shift that makes it sparse rides on the norm's bias.
    sign = normal(width, std=1).sign()
    key = normal(shape.hidden, width, std=unit)
    block["ln2.bias"] = sign
    block["ffn.key.weight"] = key.addr_((key @ sign + ZERO_THRESHOLD) / width, -sign).bfloat16()
    del key  # a GPU that just holds the quantised model has little room for these
    block["ffn.x_k"] = vector(0, 0.1)
    block["ffn.value.weight"] = normal(width, shape.hidden, std=0.3 * unit)
    return block
