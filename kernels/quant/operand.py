"""One kernel argument for a weight matrix of any format. Kernels are compiled for the fields that it has."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from rwkv7.kernels.language import tl
from rwkv7.kernels.quant.eight_bit import Quantized
from rwkv7.kernels.quant.planes import Planes

Weight = Tensor | Quantized | Planes  # (outputs, inputs)


class Operand(NamedTuple):
    data: Tensor  # fp16 weights, eight-bit codes, or the low plane
    scales: Tensor | None = None
    offsets: Tensor | None = None
    high: Tensor | None = None
    shifts: Tensor | None = None
    BITS: Any = tl.constexpr(0)  # both are zero unless the weights are grouped
    GROUP: Any = tl.constexpr(0)


def operand(weight: Weight) -> Operand:
    if isinstance(weight, Planes):
        bits, group_size = tl.constexpr(weight.bits), tl.constexpr(weight.group_size)
        return Operand(weight.low, weight.scales, weight.offsets, weight.high, weight.shifts, bits, group_size)
    return Operand(weight.codes, weight.scales) if isinstance(weight, Quantized) else Operand(weight)


def is_input_major(weight: Weight) -> bool:
    """Return whether each input's weights are contiguous, so that a product can skip inputs."""
    return weight.input_major if isinstance(weight, Planes) else operand(weight).data.T.is_contiguous()


def count_strands(weight: Quantized | Planes) -> int:
    """Return how many outputs share a word: see `tiles.py`."""
    if not is_input_major(weight):
        return 1
    return 4 if isinstance(weight, Planes) else 2
