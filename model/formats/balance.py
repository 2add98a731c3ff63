"""Evening out the inputs of a layer's large matrices, before both are rounded to int8.

A channel that is far larger than the rest, and read by weights that are as much smaller, takes all the steps of its
token's scale, while those weights round to zero. Shrinking the channel where it is made, and growing the weights that
read it, leaves every product the same. The factors are powers of four, so they and their roots only move exponents.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from rwkv7.weights.checkpoint import Checkpoint

_MOST_QUARTERINGS = 6  # after which a channel of ordinary size still has all of float16's precision
_LARGEST_WEIGHT = 2.0**15  # that growing may give a low-rank matrix, which is kept in float16


class _Input(NamedTuple):
    """An input of large matrices: the names of the layer's tensors that read it, and of those that produce it."""

    matrices: tuple[str, ...]  # the large matrices that read it: (outputs, channels)
    low_rank: tuple[str, ...] = ()  # the low-rank matrices that read it: (channels, rank)
    producers: tuple[str, ...] = ()  # it is proportional to these: (…, channels)
    squared_producers: tuple[str, ...] = ()  # it is proportional to the square of these: (channels, inputs)


_TIME_MIX = _Input(
    matrices=("att.receptance.weight", "att.key.weight", "att.value.weight"), producers=("ln1.weight", "ln1.bias")
)
_CHANNEL_MIX = (
    _Input(matrices=("ffn.key.weight",), producers=("ln2.weight", "ln2.bias")),
    _Input(matrices=("ffn.value.weight",), squared_producers=("ffn.key.weight",)),
)
# By the start of the tensors' names: RWKV-7's layers, and RWKV-X's attention layers.
_INPUTS = {
    "blocks": (
        _TIME_MIX._replace(low_rank=("att.w1", "att.a1", "att.v1", "att.g1")),
        _Input(matrices=("att.output.weight",), producers=("att.g2",)),
        *_CHANNEL_MIX,
    ),
    "moba": (_TIME_MIX, *_CHANNEL_MIX),
}


class BalancedTensors:
    """Reads a checkpoint's tensors by name, with the channels of each layer's inputs evened out."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        self._checkpoint, self._device = checkpoint, device
        self._factors: dict[tuple[str, _Input], Tensor] = {}

    def __call__(self, name: str) -> Tensor:
        tensor = self._checkpoint.tensor(name).to(self._device)
        if name.partition(".")[0] not in _INPUTS:
            return tensor
        kind, number, part = name.split(".", 2)
        for vector in _INPUTS[kind]:
            if not any(part in names for names in vector):
                continue
            factors = self._factors_of(f"{kind}.{number}", vector).to(tensor.dtype)
            if part in vector.matrices:
                tensor = tensor / factors
            elif part in vector.low_rank:
                tensor = tensor / factors[:, None]
            elif part in vector.producers:
                tensor = tensor * factors
            else:
                tensor = tensor * factors.sqrt()[:, None]
        return tensor

    def _factors_of(self, layer: str, vector: _Input) -> Tensor:
        """Return each channel's factor: the power of four nearest to its weights' relative norm, and at most one."""
        if (layer, vector) not in self._factors:
            norms = torch.stack([self._relative_norms(f"{layer}.{name}") for name in vector.matrices]).amax(0)
            quarterings = (norms.log2() / -2).round()
            for name in vector.low_rank:
                if (layer, name) != ("blocks.0", "att.v1"):  # the first layer has no value residual
                    quarterings = quarterings.minimum(self._headroom(f"{layer}.{name}"))
            quarterings = quarterings.clamp(0, _MOST_QUARTERINGS).long()
            self._factors[layer, vector] = 1 / (1 << 2 * quarterings)
        return self._factors[layer, vector]

    def _relative_norms(self, name: str) -> Tensor:
        """Return the norm of each channel's weights in a large matrix, divided by the mean of all."""
        norms = torch.linalg.vector_norm(self._checkpoint.tensor(name).to(self._device), dim=0, dtype=torch.float32)
        relative: Tensor = norms / norms.mean()
        return relative.nan_to_num(1)  # a matrix of zeros

    def _headroom(self, name: str) -> Tensor:
        """Return how many times each channel's weights in a low-rank matrix can be multiplied by four."""
        largest = self._checkpoint.tensor(name).to(self._device).abs().amax(1).float()
        return ((_LARGEST_WEIGHT / largest).log2() / 2).floor()
