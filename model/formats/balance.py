"""Evening out the inputs of a layer's large matrices, before both are rounded to int8.

A channel that is far larger than the rest, and read by weights that are as much smaller, takes all the steps of its
token's scale, while those weights round to zero. Shrinking the channel where it is made, and growing the weights that
read it, changes no result. The factors are powers of four, so they round nothing, and leave ordinary channels alone.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from rwkv7.weights.checkpoint import Checkpoint

_MOST_QUARTERINGS = 6  # after which a channel of ordinary size still has all of float16's precision


class _Input(NamedTuple):
    """A vector that large matrices multiply, by the names of a layer's tensors."""

    matrices: tuple[str, ...]  # (outputs, channels)
    low_rank: tuple[str, ...] = ()  # others that multiply it: (channels, rank)
    factors: tuple[str, ...] = ()  # what it is proportional to: (…, channels)
    roots: tuple[str, ...] = ()  # what it is proportional to the square of: (channels, inputs)


_INPUTS = (
    _Input(
        matrices=("att.receptance.weight", "att.key.weight", "att.value.weight"),
        low_rank=("att.w1", "att.a1", "att.v1", "att.g1"),
        factors=("ln1.weight", "ln1.bias"),
    ),
    _Input(matrices=("att.output.weight",), factors=("att.g2",)),
    _Input(matrices=("ffn.key.weight",), factors=("ln2.weight", "ln2.bias")),
    _Input(matrices=("ffn.value.weight",), roots=("ffn.key.weight",)),
)


class BalancedTensors:
    """Reads the tensors of a model that computes the same as a checkpoint's."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        self._checkpoint, self._device = checkpoint, device
        self._factors: dict[tuple[str, _Input], Tensor] = {}

    def __call__(self, name: str) -> Tensor:
        tensor = self._checkpoint.tensor(name).to(self._device)
        if not name.startswith("blocks."):
            return tensor
        _, layer, part = name.split(".", 2)
        for vector in _INPUTS:
            if not any(part in names for names in vector):
                continue
            factors = self._factors_of(layer, vector).to(tensor.dtype)
            if part in vector.matrices:
                tensor = tensor / factors
            elif part in vector.low_rank:
                tensor = tensor / factors[:, None]
            elif part in vector.factors:
                tensor = tensor * factors
            else:
                tensor = tensor * factors.sqrt()[:, None]
        return tensor

    def _factors_of(self, layer: str, vector: _Input) -> Tensor:
        """Return about the length of each channel's weights, as a share of the usual length, and at most one."""
        if (layer, vector) not in self._factors:
            shares = torch.stack([self._shares(f"blocks.{layer}.{name}") for name in vector.matrices]).amax(0)
            quarterings = (shares.log2() / -2).round().clamp(0, _MOST_QUARTERINGS).long()
            self._factors[layer, vector] = 1 / (1 << 2 * quarterings)
        return self._factors[layer, vector]

    def _shares(self, name: str) -> Tensor:
        lengths = torch.linalg.vector_norm(self._checkpoint.tensor(name).to(self._device), dim=0, dtype=torch.float32)
        shares: Tensor = lengths / lengths.mean()
        return shares.nan_to_num(1)  # a matrix of zeros
