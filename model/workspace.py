"""The activations of a forward pass, allocated once so that CUDA graphs can hold their addresses."""

from typing import NamedTuple

import torch

from rwkv7.kernels import dequantize
from rwkv7.kernels.batch import Capacity
from rwkv7.kernels.expand import RANK_MULTIPLE
from rwkv7.kernels.norm_shift import NARROW_MIXES
from rwkv7.kernels.quantized import Quantized
from rwkv7.kernels.split_sum import SplitScratch
from rwkv7.kernels.wkv_chunk import ChunkScratch, make_selectors
from rwkv7.model.placement import Placement
from rwkv7.model.quantization import FEWEST_NARROW_ROWS
from rwkv7.weights.shape import ModelShape

HIDDEN_MULTIPLE = 128
FEW_STEPS = 2  # each reads the weights for itself, and the second finds them in the L2 cache


def padded_ranks(shape: ModelShape) -> tuple[int, ...]:
    return tuple(round_up(max(rank, 1), RANK_MULTIPLE) for rank in shape.ranks)


def padded_hidden(shape: ModelShape) -> int:
    return round_up(shape.hidden, HIDDEN_MULTIPLE)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class Activations(NamedTuple):
    x: torch.Tensor  # (rows, width): the residual stream
    mixed: torch.Tensor  # (6, rows, width)
    projected: torch.Tensor  # (rows, 3 × width + ranks): r, k, v and the low-rank inner values
    first_projected: torch.Tensor  # the first layer's, kept for its v
    gates: torch.Tensor  # (rows, 4, width)
    y: torch.Tensor  # (rows, width)
    hidden: torch.Tensor  # (rows, hidden)
    # Eight-bit copies, for the products that take them.
    narrow_mixed: Quantized | None = None
    narrow_y: Quantized | None = None
    narrow_hidden: Quantized | None = None


class Workspace:
    """Buffers whose lives do not overlap share memory."""

    def __init__(self, shape: ModelShape, placement: Placement, capacity: Capacity) -> None:
        def empty(*size: int, dtype: torch.dtype = placement.activation_dtype) -> torch.Tensor:
            return torch.empty(size, dtype=dtype, device=placement.device)

        rows, width, self._hidden = capacity.rows, shape.width, padded_hidden(shape)
        self.x = empty(rows, width)
        self._mixed = empty(6, rows, width)
        self._projected = empty(2, rows, 3 * width + sum(padded_ranks(shape)))
        self._few_projected = empty(2, FEW_STEPS, self._projected.shape[2], dtype=torch.float32)
        self._wide = empty(rows * max(4 * width, self._hidden))  # the gates, then the channel mix
        self.splits = SplitScratch.allocate(width, self._hidden, placement.device)
        chunks = capacity.chunks if placement.card else 0
        self._per_chunk = empty(2, chunks, shape.heads, shape.head_size, shape.head_size)
        self._decays = empty(chunks, width, dtype=torch.float32)
        self._quantization = mode = placement.quantization
        narrow_rows = rows if mode and mode.narrows_inputs else 0
        self._codes = empty(NARROW_MIXES, narrow_rows, width, dtype=placement.large_dtype)
        widens = placement.card and mode and not mode.narrows_hidden and rows >= dequantize.FEWEST_ROWS
        self.widened = empty(width * max(3 * width, self._hidden) if widens else 0)
        self._scales = empty(NARROW_MIXES, narrow_rows, 1, dtype=torch.float32)

    @property
    def bytes(self) -> int:
        return sum(buffer.nbytes for buffer in vars(self).values() if isinstance(buffer, torch.Tensor))

    def chunk_scratch(self) -> ChunkScratch:
        """The mixed inputs are spent by the time the WKV kernels run."""
        mixed = self._mixed
        transitions, states = self._per_chunk
        return ChunkScratch(
            mixed[1], mixed[2], mixed[3], transitions, states, self._decays, make_selectors(mixed.device)
        )

    def activations(self, rows: int) -> Activations:
        width = self.x.shape[1]
        act = Activations(
            x=self.x[:rows],
            mixed=self._mixed[:, :rows],
            projected=self._projected[0, :rows],
            first_projected=self._projected[1, :rows],
            gates=self._wide[: rows * 4 * width].view(rows, 4, width),
            y=self._mixed[4, :rows],
            hidden=self._wide[: rows * self._hidden].view(rows, self._hidden),
        )
        if not (self._quantization and self._quantization.narrows_inputs and rows >= FEWEST_NARROW_ROWS):
            return act
        mixed = Quantized(self._codes[:, :rows], self._scales[:, :rows])
        codes = self._wide.view(mixed.codes.dtype)[: rows * self._hidden]
        hidden = Quantized(codes.view(rows, self._hidden), mixed.scales[1])  # the channel mix has only one mix
        return act._replace(
            narrow_mixed=mixed,
            narrow_y=mixed.at(0),
            narrow_hidden=hidden if self._quantization.narrows_hidden else None,
        )

    def few_activations(self, rows: int) -> Activations:
        """So few rows cost no bandwidth, so r, k and v stay in fp32: the group norm can magnify their rounding."""
        projected, first_projected = self._few_projected[:, :rows]
        return self.activations(rows)._replace(projected=projected, first_projected=first_projected)
