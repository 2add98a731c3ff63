"""The network: an embedding, a stack of layers, and a head."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from rwkv7.kernels.norm.layer_norm import Norm, layer_norm_reference
from rwkv7.model.formats.base import Linear, Matrix
from rwkv7.model.layers.base import Layer, ResidualStream
from rwkv7.model.operations import Operations
from rwkv7.weights.shape import ModelShape

if TYPE_CHECKING:
    from rwkv7.model.backends.base import Backend


@dataclass(frozen=True)
class Network:
    shape: ModelShape
    backend: Backend
    embedding: Matrix  # with the first layer norm applied
    layers: Sequence[Layer]
    final_norm: Norm
    head: Linear
    fingerprint: str  # of the weights and their format: what a stored state has to match

    def forward(
        self, ops: Operations, states: Sequence[Any], residuals: Mapping[int, torch.Tensor] | None = None
    ) -> torch.Tensor:
        """Read the batch that `ops` was made for, and advance each layer's state. Returns x: (tokens, width).

        `residuals` get a copy of x as it leaves the layers that they name.
        """
        stream = ResidualStream(ops.embed(self.embedding))
        for index, (layer, state) in enumerate(zip(self.layers, states, strict=True)):
            stream = layer.forward(ops, stream, state)
            if residuals and index in residuals:
                residuals[index][: len(stream.x)].copy_(ops.settle(stream.x))
        return ops.settle(stream.x)

    def logits(self, x: torch.Tensor) -> torch.Tensor:
        """Return the fp32 logits that follow any rows of x."""
        normed = layer_norm_reference(x, self.final_norm)
        return self.head.multiply(normed.to(x.dtype))
