"""The activations of a forward pass, allocated once so that CUDA graphs can hold their addresses."""

from typing import NamedTuple

import torch

from rwkv7.kernels.attention.attend import AttentionScratch
from rwkv7.kernels.batch import Capacity
from rwkv7.kernels.gpu import Gpu
from rwkv7.kernels.matmul.split_k import SplitKScratch
from rwkv7.kernels.norm.token_shift import QUANTIZED_MIXES
from rwkv7.kernels.quant import dequantize
from rwkv7.kernels.quant.eight_bit import Quantized
from rwkv7.kernels.wkv.prefill import PrefillScratch
from rwkv7.model.formats.base import Format
from rwkv7.model.layers.rwkv7 import padded_hidden, padded_ranks
from rwkv7.weights.shape import ATTENTION_HEAD_SIZE, ModelShape

MOST_FUSED_ROWS = 2  # each reads the weights for itself, and the second finds them in the L2 cache


class Activations(NamedTuple):
    x: torch.Tensor  # (rows, width): the residual stream
    mixed: torch.Tensor  # (6, rows, width)
    projected: torch.Tensor  # (rows, 3 × width + ranks): r, k, v and the low-rank inner values
    first_projected: torch.Tensor  # the first layer's, kept for its v
    gates: torch.Tensor  # (rows, 4, width)
    y: torch.Tensor  # (rows, width)
    hidden: torch.Tensor  # (rows, hidden)


class QuantizedActivations(NamedTuple):
    mixed: Quantized
    y: Quantized
    hidden: Quantized


class Buffers:
    """Activations whose lives do not overlap share memory."""

    def __init__(self, shape: ModelShape, format: Format, capacity: Capacity, device: torch.device, gpu: Gpu) -> None:
        def empty(*size: int, dtype: torch.dtype = torch.float16) -> torch.Tensor:
            return torch.empty(size, dtype=dtype, device=device)

        rows, width, hidden = capacity.rows, shape.width, padded_hidden(shape)
        self._hidden, self._quantizes_hidden = hidden, format.quantizes_hidden
        self.x = empty(rows, width)
        self._mixed = empty(6, rows, width)
        self._projected = empty(2, rows, 3 * width + sum(padded_ranks(shape)))
        self._fused_projected = empty(2, MOST_FUSED_ROWS, self._projected.shape[2], dtype=torch.float32)
        self._gates_or_hidden = empty(rows * max(4 * width, hidden))
        self.split_k = SplitKScratch.allocate(width, device)

        carried = self._mixed[:2].flatten().view(torch.float32)  # the mixes are spent by the time the WKV kernels run
        self._arrived = empty(capacity.chunks, shape.heads, dtype=torch.int32).zero_()
        self.prefill_scratch = PrefillScratch(carried.view(rows, width), self._arrived)

        quantized_rows = rows if format.input_dtype else 0
        codes_per_row = max(QUANTIZED_MIXES * width, 0 if format.quantizes_hidden else hidden)
        self._codes = empty(quantized_rows * codes_per_row, dtype=format.input_dtype or torch.int8)
        self._scales = empty(QUANTIZED_MIXES, quantized_rows, 1, dtype=torch.float32)
        converts = format.is_quantized and not format.quantizes_hidden and rows >= dequantize.FEWEST_ROWS
        self.converted = empty(width * max(3 * width, hidden) if converts else 0)

        heads = width // ATTENTION_HEAD_SIZE
        int8 = shape.attention_layers > 0 and format.input_dtype == torch.int8
        self.attention_scratch = AttentionScratch.allocate(
            gpu, capacity, heads, heads, ATTENTION_HEAD_SIZE, device, int8
        )

    @property
    def nbytes(self) -> int:
        partials, int8_keys = self.attention_scratch
        buffers = (*vars(self).values(), partials, *(int8_keys or ()))
        return sum(buffer.nbytes for buffer in buffers if isinstance(buffer, torch.Tensor))

    def activations(self, rows: int) -> Activations:
        width = self.x.shape[1]
        return Activations(
            x=self.x[:rows],
            mixed=self._mixed[:, :rows],
            projected=self._projected[0, :rows],
            first_projected=self._projected[1, :rows],
            gates=self._gates_or_hidden[: rows * 4 * width].view(rows, 4, width),
            y=self._mixed[4, :rows],
            hidden=self._gates_or_hidden[: rows * self._hidden].view(rows, self._hidden),
        )

    def fused_activations(self, rows: int) -> Activations:
        """Return activations with r, k and v in fp32.

        The group norm can magnify their rounding, and so few rows cost no bandwidth.
        """
        projected, first_projected = self._fused_projected[:, :rows]
        return self.activations(rows)._replace(projected=projected, first_projected=first_projected)

    def quantized_activations(self, rows: int) -> QuantizedActivations:
        all_rows, width = self.x.shape
        mixes = self._codes[: QUANTIZED_MIXES * all_rows * width].view(QUANTIZED_MIXES, all_rows, width)
        mixed = Quantized(mixes[:, :rows], self._scales[:, :rows])
        # relu² is rounded either by the product that reads the mix, or afterwards from fp16.
        room = self._gates_or_hidden.view(mixes.dtype) if self._quantizes_hidden else self._codes
        hidden = Quantized(room[: rows * self._hidden].view(rows, self._hidden), mixed.scales[1])
        return QuantizedActivations(mixed, y=mixed.at(0), hidden=hidden)
