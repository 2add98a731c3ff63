"""Grouped weights in the layout of the Triton kernels, which `kernels/quant/planes.py` describes."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from rwkv7.kernels.batch import Batch
from rwkv7.kernels.embed import embed
from rwkv7.kernels.matmul.reference import block_rows, multiply
from rwkv7.kernels.norm.layer_norm import Norm, layer_norm_reference
from rwkv7.kernels.quant.planes import Planes, bundle, pack_lines, unbundle, unpack_lines
from rwkv7.model.formats.base import LaunchContext
from rwkv7.model.formats.quantized import QuantizedMatrix


@dataclass(frozen=True)
class PlanarMatrix(QuantizedMatrix):
    stored: Planes

    @property
    def kind(self) -> Hashable:
        return self.stored.bits, self.stored.group_size, self.stored.offsets is None

    @classmethod
    def stack(cls, matrices: Sequence[Self]) -> Self:
        """All are output-major, and all but the last have whole bundles."""
        first = matrices[0]
        names = [name for name in ("low", "high", "scales", "offsets") if getattr(first.stored, name) is not None]
        stacked = {name: torch.cat([getattr(matrix.stored, name) for matrix in matrices]) for name in names}
        return replace(first, stored=first.stored._replace(**stacked))  # type: ignore[arg-type]

    def rows(self, index: slice | Tensor) -> Self:
        stored = self._ordered(input_major=False)
        outputs = torch.arange(len(stored.low), device=stored.low.device)[index]
        chosen = stored._replace(
            low=stored.low[index],
            high=None if stored.high is None else stored.high[index],
            scales=bundle(unbundle(stored.scales, outputs)),
            offsets=None if stored.offsets is None else bundle(unbundle(stored.offsets, outputs)),
        )
        return replace(self, stored=chosen)

    def input_major(self) -> Self:
        return replace(self, stored=self._ordered(input_major=True))

    def _ordered(self, *, input_major: bool) -> Planes:
        stored = self.stored
        if stored.input_major == input_major:
            return stored
        low, high = pack_lines(unpack_lines(stored.low, stored.high, stored.bits).T.contiguous(), stored.bits)
        return stored._replace(low=low, high=high, input_major=input_major)

    def dequantize(self) -> Tensor:
        low, high, _, scales, offsets, bits, _ = self._ordered(input_major=False)
        outputs = torch.arange(len(low), device=low.device)
        codes = unpack_lines(low, high, bits).reshape(len(low), scales.shape[1], -1)
        weights = codes.float().mul_(2.0 ** -(bits + 3)).sub_(1 / 16).mul_(unbundle(scales, outputs)[..., None])
        if offsets is not None:
            weights += unbundle(offsets, outputs)[..., None]
        return weights.flatten(1)

    def multiply(self, x: Tensor) -> Tensor:
        whole, size = PlanarMatrix(self._ordered(input_major=False)), block_rows(self.stored)
        blocks = (whole.rows(slice(first, first + size)) for first in range(0, self.stored.shape[0], size))
        return torch.cat([multiply(x, block.dequantize().to(x.dtype)) for block in blocks], 1)


@dataclass(frozen=True)
class PlanarEmbedding(PlanarMatrix):
    """Applies the first layer norm to the rows that are looked up, as `GroupedEmbedding` does."""

    norm: Norm

    def dequantize(self) -> Tensor:
        return layer_norm_reference(super().dequantize(), self.norm)

    def look_up(self, context: LaunchContext, sampled: Tensor, batch: Batch, x: Tensor) -> None:
        embed(context.gpu, self.stored, sampled, batch, x, self.norm)
