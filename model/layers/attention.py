"""An attention layer of RWKV-X: softmax attention over a ring of keys and values, then RWKV-7's channel mix."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch

from rwkv7.kernels.attention.common import Ring
from rwkv7.kernels.matmul.stacked_weights import Projection, ProjectionPart
from rwkv7.kernels.norm.token_shift import TokenShift
from rwkv7.kernels.row_log import Logged, RowLog
from rwkv7.model.formats.base import Matrix
from rwkv7.model.layers.base import ResidualStream
from rwkv7.model.layers.rwkv7 import ChannelMix, load_channel_mix
from rwkv7.model.operations import Operations
from rwkv7.model.reader import WeightReader, round_up
from rwkv7.model.state import StatePool, StateTensor
from rwkv7.weights.shape import ATTENTION_HEAD_SIZE, ModelShape

# A ring has whole tiles, and one beyond its window. So storing new keys, or wrong guesses, loses none that is needed.
_RING_TILE = 64


class AttentionState(NamedTuple):
    time_shift: torch.Tensor  # (slots, width)
    ring: Ring
    channel_shift: torch.Tensor  # (slots, width)

    @classmethod
    def of(cls, pool: StatePool, layer: int) -> Self:
        tensors = pool.tensors
        time_shift, channel_shift = tensors["shifts"][layer]
        ring = layer - len(tensors["wkv"])
        return cls(time_shift, Ring(tensors["keys"][ring], tensors["values"][ring]), channel_shift)


@dataclass(frozen=True)
class Attention:
    shift: TokenShift  # with a mix of zero: only a layer norm, in the kernels that fuse or quantise one
    projections: tuple[Projection[Matrix]]  # q, k and v
    window: int
    output: Matrix

    def forward(self, ops: Operations, x: torch.Tensor, state: AttentionState) -> torch.Tensor:
        # q, k, v = u Qᵀ, u Kᵀ, u Vᵀ, with u = LN(x)
        normed = ops.token_shift(x, self.shift, state.time_shift)
        projected = ops.project(normed, self.projections, keep=False)
        # y = softmax(q kᵀ / 8) v for each head, with no encoding of positions
        y = ops.attend(projected, state.ring, self.window)
        return ops.add_product(x, y, self.output)


@dataclass(frozen=True)
class AttentionLayer:
    index: int  # of its token shifts, which follow those of all RWKV-7 layers
    time_mix: Attention
    channel_mix: ChannelMix

    def forward(self, ops: Operations, stream: ResidualStream, state: AttentionState) -> ResidualStream:
        x = self.time_mix.forward(ops, stream.x, state)
        x = self.channel_mix.forward(ops, x, state.channel_shift)
        return stream._replace(x=x)

    @classmethod
    def load(cls, reader: WeightReader, index: int) -> Self:
        block = f"moba.{index}"
        return cls(reader.shape.layers + index, _load_attention(reader, block), load_channel_mix(reader, block))

    @staticmethod
    def state_tensors(shape: ModelShape, dtype: torch.dtype) -> tuple[StateTensor, ...]:
        """Return the rings of all such layers."""
        if not shape.attention_layers:
            return ()
        capacity = round_up(shape.window, _RING_TILE) + _RING_TILE
        ring = (shape.width // ATTENTION_HEAD_SIZE, capacity, ATTENTION_HEAD_SIZE)
        layers = (shape.attention_layers,)
        return tuple(StateTensor(name, layers, ring, dtype, is_ring=True) for name in ("keys", "values"))

    def state(self, pool: StatePool) -> AttentionState:
        return AttentionState.of(pool, self.index)

    def logged_state(self, pool: StatePool, log: RowLog) -> Any:
        """The ring needs no log: nothing reads the entry of a wrong guess before the right token has replaced it."""
        (time_shift, ring, channel_shift), (time_log, channel_log) = self.state(pool), log.shifts[self.index]
        return AttentionState._make((Logged(time_shift, time_log), ring, Logged(channel_shift, channel_log)))


def _load_attention(reader: WeightReader, block: str) -> Attention:
    norm = reader.norm(f"{block}.ln1")
    qkv = [reader.matrix(f"{block}.att.{name}.weight") for name in ("receptance", "key", "value")]
    return Attention(
        shift=TokenShift(norm, torch.zeros_like(norm.weight)[None]),
        projections=(Projection(qkv[0].stack(qkv), (ProjectionPart(3 * reader.shape.width),)),),
        window=reader.shape.window,
        output=reader.matrix(f"{block}.att.output.weight"),
    )
