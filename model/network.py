"""A whole model's weights, arranged for the kernels."""

import hashlib
from dataclasses import dataclass

import torch

from rwkv7.kernels.norm import Norm
from rwkv7.kernels.projection import Projection
from rwkv7.kernels.quantized import Quantized
from rwkv7.model.block import Block
from rwkv7.model.placement import Placement
from rwkv7.weights.shape import ModelShape


@dataclass(frozen=True)
class Network:
    shape: ModelShape
    placement: Placement
    embedding: torch.Tensor | Quantized  # with the first layer norm applied
    blocks: list[Block]
    final_norm: Norm
    head: Projection
    checksums: torch.Tensor  # of the checkpoint's tensors, so the same on every device and in every arrangement

    def fingerprint(self) -> str:
        """What a stored state has to match."""
        digest = hashlib.sha256(self.checksums.cpu().numpy().data)
        if quantization := self.placement.quantization:
            digest.update(quantization.name.encode())
        return digest.hexdigest()[:32]
