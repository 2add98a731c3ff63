"""The modes of `--quantize`. They apply to the embedding, r, k, v, the output, the channel mix and the head."""

from typing import NamedTuple

import torch

from rwkv7.kernels.multiply import block_rows
from rwkv7.kernels.quantized import FP8, Quantized, quantize_plain
from rwkv7.weights.errors import LoadError

# With fewer rows a product is bound by reading its weights, and rounding its inputs would gain nothing.
FEWEST_NARROW_ROWS = 65


class Quantization(NamedTuple):
    name: str
    dtype: torch.dtype
    narrows_inputs: bool = False  # the blocks' products take eight-bit activations too
    narrows_hidden: bool = False  # also those after relu², whose outliers would leave int8 no steps for the rest

    def apply(self, matrix: torch.Tensor, factors: torch.Tensor | float = 1.0) -> Quantized:
        """matrix: (outputs, inputs). It is first multiplied by `factors`, one for each input, in fp32."""
        scales = torch.empty(len(matrix), 1, device=matrix.device)
        out, rows = Quantized(torch.empty_like(matrix, dtype=self.dtype), scales), block_rows(matrix)
        for first in range(0, len(matrix), rows):
            quantize_plain(matrix[first : first + rows].float() * factors, out.at(slice(first, first + rows)))
        return out


QUANTIZATIONS = {
    mode.name: mode
    for mode in (
        Quantization("int8", torch.int8),
        Quantization("w8a8", torch.int8, narrows_inputs=True),
        Quantization("fp8", FP8, narrows_inputs=True, narrows_hidden=True),
    )
}


def quantize_embedding(table: torch.Tensor, group: int) -> Quantized:
    """In int8 whatever the mode, as no tensor core reads it. An outlier costs only its own group precision."""
    codes, scales = QUANTIZATIONS["int8"].apply(table.view(-1, group))
    return Quantized(codes.view(len(table), -1, group), scales.view(len(table), -1, 1))


def choose_quantization(name: str | None, device: torch.device) -> Quantization | None:
    if name is None:
        return None
    if name not in QUANTIZATIONS:
        raise LoadError(f"Unknown quantization {name!r}: use int8, w8a8 or fp8.")
    if name == "fp8" and device.type == "cpu":
        raise LoadError("fp8 needs a GPU with FP8 tensor cores. On a CPU, use int8.")
    if name == "fp8" and torch.cuda.get_device_capability(device) < (8, 9):
        card = torch.cuda.get_device_name(device)
        raise LoadError(f"fp8 needs FP8 tensor cores (compute capability 8.9 or later), which {card} lacks: use w8a8.")
    return QUANTIZATIONS[name]
