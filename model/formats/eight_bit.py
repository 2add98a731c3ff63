"""Weights in int8 or FP8, with a scale for each output."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from rwkv7.kernels.matmul.reference import block_rows, multiply
from rwkv7.kernels.quant.eight_bit import FP8, LARGEST, SMALLEST_SCALE, Quantized, quantize_reference, round_reference
from rwkv7.kernels.quant.fp8_scale import measure_key
from rwkv7.kernels.quant.rotate import rotate_reference
from rwkv7.model.formats.balance import BalancedTensors
from rwkv7.model.formats.base import Format, Matrix
from rwkv7.model.formats.quantized import QuantizedMatrix
from rwkv7.weights.checkpoint import Checkpoint
from rwkv7.weights.shape import ModelShape


@dataclass(frozen=True)
class EightBitMatrix(QuantizedMatrix):
    stored: Quantized

    @classmethod
    def stack(cls, matrices: Sequence[Self]) -> Self:
        codes, scales = zip(*(matrix.stored for matrix in matrices), strict=True)
        return cls(Quantized(torch.cat(codes), torch.cat(scales)))

    def rows(self, index: slice | Tensor) -> Self:
        return type(self)(self.stored.at(index))

    def input_major(self) -> Self:
        return type(self)(self.stored._replace(codes=self.stored.codes.T.contiguous().T))

    def dequantize(self) -> Tensor:
        return self.stored.float().flatten(1)  # an embedding's rows are in groups

    def multiply(self, x: Tensor) -> Tensor:
        return multiply(x, self.stored.codes).mul_(self.stored.scales.T)


@dataclass(frozen=True)
class EightBit(Format):
    code_dtype: torch.dtype = torch.int8

    def matrix(self, weight: Tensor) -> Matrix:
        return EightBitMatrix(quantize_weight(weight, self.code_dtype))

    def embedding(self, table: Tensor, shape: ModelShape) -> Matrix:
        """Quantise to int8, as no tensor core reads it. Each head has a scale, so an outlier costs only its own."""
        codes, scales = quantize_weight(table.view(-1, shape.head_size), torch.int8)
        return EightBitMatrix(Quantized(codes.view(len(table), shape.heads, -1), scales.view(len(table), -1, 1)))

    def embedding_bytes(self, shape: ModelShape) -> int:
        return shape.vocab * (shape.width + 4 * shape.heads)


class W8A8(EightBit):
    """int8 weights that are made ready to meet int8 activations."""

    def tensors(self, checkpoint: Checkpoint, device: torch.device) -> Callable[[str], Tensor]:
        return BalancedTensors(checkpoint, device)

    def matrix(self, weight: Tensor) -> Matrix:
        """Quantise with scales that hold each row both as it is and rotated: see `kernels/quant/rotate.py`."""
        blocks = []
        for rows in weight.split(block_rows(weight)):
            largest = torch.maximum(rows.abs(), rotate_reference(rows).abs_()).amax(1, keepdim=True)
            scales = (largest / LARGEST[torch.int8]).clamp_(min=SMALLEST_SCALE)
            blocks.append(EightBitMatrix(round_reference(rows.float(), scales, torch.int8)))
        return EightBitMatrix.stack(blocks)


EIGHT_BIT_FORMATS = (
    EightBit("int8", bytes_per_weight=1),
    W8A8("w8a8", bytes_per_weight=1, input_dtype=torch.int8),
    EightBit("fp8", bytes_per_weight=1, input_dtype=FP8, quantizes_hidden=True, code_dtype=FP8),
)


def quantize_weight(weight: Tensor, dtype: torch.dtype, factors: Tensor | float = 1.0) -> Quantized:
    """Quantise weight · factors, with a factor for each input. It goes in blocks, to bound the fp32 temporaries."""
    codes, scales = torch.empty_like(weight, dtype=dtype), torch.empty(len(weight), 1, device=weight.device)
    size = block_rows(weight)
    for first in range(0, len(weight), size):
        block = slice(first, first + size)
        codes[block], scales[block] = quantize_reference(weight[block].float() * factors, dtype)
    return Quantized(codes, scales)


def quantize_fp8_key(key: Tensor) -> tuple[Matrix, Tensor, Tensor]:
    """Quantise the channel mix's key, rescaled for `fp8_scale.py`. Also returns c, and each row's divisor."""
    columns, divisors = measure_key(key)
    quantized = quantize_weight(key, FP8)
    quantized.scales.div_(divisors[:, None])
    return EightBitMatrix(quantized), columns, divisors


def quantize_fp8_value(value: Tensor, divisors: Tensor) -> Matrix:
    """Quantise the channel mix's value, and undo the key's rescaling: relu(d · z)² = d² · relu(z)².

    It stays output-major, because FP8 tensor cores cannot read the other order.
    """
    return EightBitMatrix(quantize_weight(value, FP8, divisors.square()))
