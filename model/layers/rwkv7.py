"""An RWKV-7 layer: the time mix, then the channel mix."""

from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple, Self

import torch

from rwkv7.kernels.matmul.expand import RANK_MULTIPLE, Expansion
from rwkv7.kernels.matmul.stacked_weights import LINEAR, RELU_SQUARED, SIGMOID, TANH, Projection, ProjectionPart
from rwkv7.kernels.norm.token_shift import TokenShift
from rwkv7.kernels.row_log import Logged, RowLog
from rwkv7.kernels.wkv.common import WkvWeights
from rwkv7.model.formats.base import Matrix
from rwkv7.model.formats.dense import DenseMatrix
from rwkv7.model.formats.eight_bit import quantize_fp8_key, quantize_fp8_value
from rwkv7.model.layers.base import ResidualStream
from rwkv7.model.operations import Operations
from rwkv7.model.reader import WeightReader, pad, round_up
from rwkv7.model.state import StatePool, StateTensor
from rwkv7.weights.shape import ModelShape

MIXES = "rkvwag"
_LOW_RANK_ACTIVATIONS = {"w": TANH, "a": LINEAR, "v": LINEAR, "g": SIGMOID}  # in the order of `Ranks`
WKV_VECTORS = ("w0", "a0", "v0", "k_k", "k_a", "r_k", "ln_x.weight", "ln_x.bias")
_HIDDEN_MULTIPLE = 128


class Rwkv7State(NamedTuple):
    time_shift: torch.Tensor  # (slots, width)
    wkv: torch.Tensor  # (slots, heads, values, keys)
    channel_shift: torch.Tensor  # (slots, width)

    @classmethod
    def of(cls, pool: StatePool, layer: int) -> Self:
        time_shift, channel_shift = pool.tensors["shifts"][layer]
        return cls(time_shift, pool.tensors["wkv"][layer], channel_shift)


@dataclass(frozen=True)
class TimeMix:
    shift: TokenShift
    projections: tuple[Projection[Matrix], ...]  # r, k, v, w₁, a₁, v₁ and g₁, stacked where their formats agree
    expansion: Expansion  # w₂, a₂, v₂ and g₂
    wkv: WkvWeights
    output: Matrix

    def forward(self, ops: Operations, stream: ResidualStream, state: Rwkv7State) -> ResidualStream:
        x, first_projected = stream
        # m = u + (previous u − u) · mix, with u = LN(x) and a mix for each of r, k, v, w, a and g
        mixed = ops.token_shift(x, self.shift, state.time_shift)
        # r, k, v = m Rᵀ, m Kᵀ, m Vᵀ        inner = tanh(m w₁), m a₁, m v₁, σ(m g₁)
        projected = ops.project(mixed, self.projections, keep=first_projected is None)
        inner = projected[:, 3 * x.shape[1] :]
        # The decay, the learning rate, the value residual and the gate = inner times w₂, a₂, v₂, g₂
        gates = ops.expand(inner, self.expansion)
        if first_projected is None:  # the first layer mixes its v with itself, which changes nothing
            first_projected = projected
        # S ← S · diag(w) − (S κ)(κ · a)ᵀ + v kᵀ        y = (GroupNorm(S r) + bonus) · g
        y = ops.wkv(projected, first_projected, gates, self.wkv, state.wkv)
        return ResidualStream(ops.add_product(x, y, self.output), first_projected)


@dataclass(frozen=True)
class ChannelMix:
    shift: TokenShift
    key: Projection[Matrix]
    value: Matrix

    def forward(self, ops: Operations, x: torch.Tensor, state: torch.Tensor) -> torch.Tensor:
        # x + relu(m Kᵀ)² Vᵀ
        mixed = ops.token_shift(x, self.shift, state)
        hidden = ops.relu_squared(mixed, self.key)
        return ops.add_sparse_product(x, hidden, self.value)


@dataclass(frozen=True)
class Rwkv7Layer:
    index: int
    time_mix: TimeMix
    channel_mix: ChannelMix

    def forward(self, ops: Operations, stream: ResidualStream, state: Rwkv7State) -> ResidualStream:
        x, first_projected = self.time_mix.forward(ops, stream, state)
        x = self.channel_mix.forward(ops, x, state.channel_shift)
        return ResidualStream(x, first_projected)

    @classmethod
    def load(cls, reader: WeightReader, index: int) -> Self:
        block = f"blocks.{index}"
        return cls(index, _load_time_mix(reader, block), load_channel_mix(reader, block))

    @staticmethod
    def state_tensors(shape: ModelShape, shift_dtype: torch.dtype, wkv_dtype: torch.dtype) -> tuple[StateTensor, ...]:
        """Return the state of all such layers, and every layer's token shifts. Stored states have these shapes."""
        matrices = (shape.heads, shape.head_size, shape.head_size)
        shifts = StateTensor("shifts", (shape.all_layers, 2), (shape.width,), shift_dtype)
        return shifts, StateTensor("wkv", (shape.layers,), matrices, wkv_dtype)

    def state(self, pool: StatePool) -> Rwkv7State:
        return Rwkv7State.of(pool, self.index)

    def logged_state(self, pool: StatePool, log: RowLog) -> Any:
        time_shift, channel_shift = log.shifts[self.index]
        return Rwkv7State._make(map(Logged, self.state(pool), (time_shift, log.wkv[self.index], channel_shift)))


def padded_ranks(shape: ModelShape) -> tuple[int, ...]:
    return tuple(round_up(max(rank, 1), RANK_MULTIPLE) for rank in shape.ranks)


def padded_hidden(shape: ModelShape) -> int:
    return round_up(shape.hidden, _HIDDEN_MULTIPLE)


def _load_time_mix(reader: WeightReader, block: str) -> TimeMix:
    att, ranks = f"{block}.att", padded_ranks(reader.shape)
    parts = [ProjectionPart(reader.shape.width, source) for source in range(3)]
    matrices = [reader.matrix(f"{att}.{name}.weight") for name in ("receptance", "key", "value")]
    second_halves = []
    for (name, activation), rank in zip(_LOW_RANK_ACTIVATIONS.items(), ranks, strict=True):
        parts.append(ProjectionPart(rank, MIXES.index(name), activation))
        matrices.append(DenseMatrix(pad(reader.tensor(f"{att}.{name}1").T, rows=rank)))
        second_halves.append(pad(reader.tensor(f"{att}.{name}2"), rows=rank))

    mixes = torch.stack([reader.vector(f"{att}.x_{name}") for name in MIXES])
    return TimeMix(
        shift=TokenShift(reader.norm(f"{block}.ln1"), mixes),
        projections=_stack(matrices, parts),
        expansion=Expansion(torch.cat(second_halves).T.contiguous(), ranks),
        wkv=WkvWeights(*(reader.vector(f"{att}.{name}") for name in WKV_VECTORS)),  # type: ignore[arg-type]
        output=reader.matrix(f"{att}.output.weight"),
    )


def _stack(matrices: list[Matrix], parts: list[ProjectionPart]) -> tuple[Projection[Matrix], ...]:
    """Join neighbours of one format, so that one launch multiplies by all of them."""
    projections = []
    for _, run in groupby(zip(matrices, parts, strict=True), lambda pair: pair[0].kind):
        run_matrices, run_parts = zip(*run, strict=True)
        projections.append(Projection(run_matrices[0].stack(run_matrices), run_parts))
    return tuple(projections)


def load_channel_mix(reader: WeightReader, block: str) -> ChannelMix:
    key_name, value_name = f"{block}.ffn.key.weight", f"{block}.ffn.value.weight"
    hidden = padded_hidden(reader.shape)
    shift = TokenShift(reader.norm(f"{block}.ln2"), reader.vector(f"{block}.ffn.x_k")[None])
    if reader.format.quantizes_hidden:
        key, key_columns, divisors = quantize_fp8_key(pad(reader.tensor(key_name), rows=hidden))
        value = quantize_fp8_value(pad(reader.tensor(value_name), columns=hidden), divisors)
        shift = shift._replace(key_columns=key_columns)
    else:
        key = reader.matrix(key_name, outputs=hidden)
        value = reader.matrix(value_name, inputs=hidden).input_major()
    return ChannelMix(shift, Projection(key, (ProjectionPart(hidden, 0, RELU_SQUARED),)), value)
