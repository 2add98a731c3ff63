"""From a checkpoint's tensors to the layouts of the compiled kernels."""

from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray

from rwkv7.kernels.cpu.buffers import Arena, Floats
from rwkv7.kernels.cpu.embed import embed
from rwkv7.kernels.cpu.norm import layer_norm
from rwkv7.kernels.cpu.panels import Panels, pack_panels
from rwkv7.kernels.cpu.program import Stage
from rwkv7.kernels.cpu.sparse_layout import Strips, pack_strips
from rwkv7.kernels.cpu.wkv import WeightArrays
from rwkv7.model.backends.cpu.attention_layer import CompiledAttentionLayer, PackedAttention
from rwkv7.model.backends.cpu.layer import LOW_RANK_ACTIVATIONS, CompiledLayer, PackedChannelMix, PackedTimeMix
from rwkv7.model.formats.base import Matrix
from rwkv7.model.formats.dense import DenseMatrix
from rwkv7.model.formats.eight_bit import EightBitMatrix
from rwkv7.model.formats.grouped import GroupedEmbedding, GroupedMatrix
from rwkv7.model.layers.rwkv7 import MIXES, WKV_VECTORS
from rwkv7.model.reader import WeightReader, round_up
from rwkv7.weights.grouped_format import RUN, Grouped, GroupValues, pack_codes


class Packer:
    def __init__(self, reader: WeightReader, arena: Arena) -> None:
        self._reader, self._arena = reader, arena

    def layer(self, index: int) -> CompiledLayer:
        block, att = f"blocks.{index}", f"blocks.{index}.att"
        time_mix = PackedTimeMix(
            norm=self._vectors([f"{block}.ln1.weight", f"{block}.ln1.bias"]),
            mixes=self._vectors(f"{att}.x_{name}" for name in MIXES),
            down=[self._low_rank(f"{att}.{name}1") for name in LOW_RANK_ACTIVATIONS],
            up=[self._low_rank(f"{att}.{name}2") for name in LOW_RANK_ACTIVATIONS],
            rkv=[self._panels(f"{att}.{name}.weight") for name in ("receptance", "key", "value")],
            wkv=WeightArrays(*self._vectors(f"{att}.{name}" for name in WKV_VECTORS)),
            output=self._panels(f"{att}.output.weight"),
        )
        return CompiledLayer(index, time_mix, self._channel_mix(block))

    def attention_layer(self, index: int) -> CompiledAttentionLayer:
        block, shape = f"moba.{index}", self._reader.shape
        attention = PackedAttention(
            norm=self._vectors([f"{block}.ln1.weight", f"{block}.ln1.bias"]),
            mixes=self._arena.zeros((1, shape.width), np.float32),
            qkv=[self._panels(f"{block}.att.{name}.weight") for name in ("receptance", "key", "value")],
            window=shape.window,
            output=self._panels(f"{block}.att.output.weight"),
        )
        return CompiledAttentionLayer(shape.layers + index, attention, self._channel_mix(block))

    def _panels(self, name: str) -> Panels:
        return pack_panels(as_arrays(self._reader.matrix(name)), self._arena)

    def _channel_mix(self, block: str) -> PackedChannelMix:
        return PackedChannelMix(
            norm=self._vectors([f"{block}.ln2.weight", f"{block}.ln2.bias"]),
            mixes=self._vectors([f"{block}.ffn.x_k"]),
            key=self._panels(f"{block}.ffn.key.weight"),
            value=self._strips(f"{block}.ffn.value.weight"),
        )

    def _strips(self, name: str) -> Strips:
        matrix = self._reader.matrix(name, inputs=round_up(self._reader.shape.hidden, RUN))
        return pack_strips(as_arrays(matrix), self._arena)

    def _low_rank(self, name: str) -> Panels:
        return pack_panels(self._reader.tensor(name).numpy().T, self._arena)

    def _vectors(self, names: Iterable[str]) -> Floats:
        return self._arena.copy(np.stack([self._reader.vector(name).numpy().ravel() for name in names]))


def embedding_stages(table: Matrix, tokens: NDArray[np.int32], x: Floats) -> list[Stage]:
    """Return the stages that look tokens up. They read the table where it is."""
    if isinstance(table, EightBitMatrix):
        codes, scales = (tensor.flatten(1).numpy() for tensor in table.stored)
        return [[embed(Grouped(pack_codes(codes.view(np.uint8), 8), GroupValues(scales)), tokens, x, signed=True)]]
    lookup = [embed(as_arrays(table), tokens, x)]
    if isinstance(table, GroupedEmbedding):
        return [lookup, [layer_norm(x, np.arange(len(x), dtype=np.int32), torch.stack(tuple(table.norm)).numpy(), x)]]
    return [lookup]


def as_arrays(matrix: Matrix) -> NDArray[np.float16] | Grouped:
    if isinstance(matrix, DenseMatrix):
        return matrix.stored.numpy()
    if isinstance(matrix, GroupedMatrix):
        return matrix.numpy()
    if isinstance(matrix, EightBitMatrix):  # as one group for each output
        codes, scales = matrix.stored
        return Grouped(pack_codes(codes.view(torch.uint8).numpy() ^ 128, 8), GroupValues(scales.numpy()))
    raise TypeError(f"the CPU kernels cannot read a {type(matrix).__name__}")
