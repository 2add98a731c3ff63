"""The reference backend on tiled matrices, with a shortcut for one token."""

from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor

from rwkv7.kernels.batch import Batch, Capacity
from rwkv7.kernels.matmul.expand import Expansion
from rwkv7.kernels.matmul.projection import Projection
from rwkv7.model.backends.base import Workspace
from rwkv7.model.backends.reference import ReferenceBackend, ReferenceOperations, ReferenceWorkspace
from rwkv7.model.backends.tiled.lone_step import LoneStep
from rwkv7.model.backends.tiled.matrix import Tiled
from rwkv7.model.formats.base import Format, Linear, Matrix
from rwkv7.model.layers.base import Layer
from rwkv7.model.layers.rwkv7 import Rwkv7Layer
from rwkv7.model.network import Network
from rwkv7.model.reader import WeightReader
from rwkv7.model.state import StatePool


class TiledBackend(ReferenceBackend):
    @staticmethod
    def suits(format: Format) -> bool:
        """Other processors have no generated code, but a quick fp16 matrix-vector product."""
        generated = torch.backends.cpu.get_cpu_capability().startswith("AVX")
        return format.name in ("int8", "w8a8") or (format.name == "float16" and generated)

    def load_layer(self, reader: WeightReader, index: int) -> Layer:
        layer = Rwkv7Layer.load(reader, index)
        time, channel = layer.time_mix, layer.channel_mix
        projections = time.projections
        if len(projections) == 1:  # r, k and v take wider tiles than the low-rank parts
            (matrix, parts), end = projections[0], 3 * reader.shape.width
            rkv, low_rank = matrix.rows(slice(end)), matrix.rows(slice(end, None))
            projections = Projection(rkv, parts[:3]), Projection(low_rank, parts[3:])
        expansion = Expansion(_tiled(time.expansion.weight, bounds=time.expansion.bounds()), time.expansion.ranks)
        projections, output = tuple(map(_tiled_projection, projections)), _tiled(time.output.stored)
        time = replace(time, projections=projections, expansion=expansion, output=output)
        channel = replace(channel, key=_tiled_projection(channel.key), value=_tiled(channel.value.stored))
        return Rwkv7Layer(index, time, channel)

    def load_head(self, reader: WeightReader) -> Linear:
        return Tiled(reader.matrix("head.weight").stored)

    def workspace(self, network: Network, pool: StatePool, capacity: Capacity) -> Workspace:
        return _Workspace(network, pool)


class _Operations(ReferenceOperations):
    def expand(self, inner: Tensor, expansion: Expansion) -> Tensor:
        return cast(Tiled, expansion.weight).multiply(inner).unflatten(1, (4, -1))  # type: ignore[no-any-return]


class _Workspace(ReferenceWorkspace):
    operations_type = _Operations

    def __init__(self, network: Network, pool: StatePool) -> None:
        super().__init__(network, pool)
        layers = cast(list[Rwkv7Layer], network.layers)
        self._lone_step = LoneStep(layers, self._states) if network.backend.state_dtype == torch.float32 else None

    def forward(self, batch: Batch) -> None:
        if len(batch.tokens) == 1 and self._lone_step:
            self.x = self._operations(batch).embed(self._network.embedding)
            self._lone_step.run(self.x[0], int(batch.slots))
        else:
            super().forward(batch)


def _tiled(*arguments: Any, **options: Any) -> Any:
    return Tiled(*arguments, **options)


def _tiled_projection(projection: Projection[Matrix]) -> Projection[Matrix]:
    matrix, parts = projection
    return Projection(_tiled(matrix.stored, [(part.size, part.source) for part in parts]), parts)
