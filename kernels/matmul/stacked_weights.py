"""Several weight matrices stacked into one, so that one launch multiplies by all of them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Generic, NamedTuple, TypeVar

import torch

from rwkv7.kernels.functions import sigmoid
from rwkv7.kernels.language import tl, triton

LINEAR, TANH, SIGMOID, RELU_SQUARED = range(4)
_TANH, _SIGMOID, _RELU_SQUARED = tl.constexpr(TANH), tl.constexpr(SIGMOID), tl.constexpr(RELU_SQUARED)

W = TypeVar("W")


class ProjectionPart(NamedTuple):
    """One of the stacked matrices."""

    size: int  # outputs; a multiple of 16 unless it is the only part
    source: int = 0  # which of the inputs it multiplies
    activation: int = LINEAR


class Projection(NamedTuple, Generic[W]):
    weight: W  # (outputs of all parts, inputs)
    parts: tuple[ProjectionPart, ...]

    @property
    def outputs(self) -> int:
        return sum(part.size for part in self.parts)

    def spans(self) -> Iterator[tuple[ProjectionPart, slice]]:
        """Yield each part with its range of outputs."""
        start = 0
        for part in self.parts:
            yield part, slice(start, start + part.size)
            start += part.size

    def tiles(self, size: int) -> int:
        """Return how many tiles of `size` outputs cover it. No tile crosses from one part into the next."""
        return sum(-(-part.size // size) for part in self.parts)

    def table(self) -> tuple[tuple[int, ...], ...]:
        """Return the parts in the form that `find_tile` takes."""
        return tuple(zip(*self.parts, strict=True))


@triton.jit
def find_tile(tile, PARTS: tl.constexpr, SIZE: tl.constexpr):
    """Return a tile's first output, and the end, source and activation of its part."""
    first, end, source, activation = 0, 0, 0, 0
    tiles_before, outputs_before = 0, 0
    for i in tl.static_range(len(PARTS[0])):
        reached = tile >= tiles_before
        first = tl.where(reached, outputs_before + (tile - tiles_before) * SIZE, first)
        end = tl.where(reached, outputs_before + PARTS[0][i], end)
        source = tl.where(reached, PARTS[1][i], source)
        activation = tl.where(reached, PARTS[2][i], activation)
        tiles_before += (PARTS[0][i] + SIZE - 1) // SIZE
        outputs_before += PARTS[0][i]
    return first, end, source, activation


@triton.jit
def activate(x, activation):
    if activation == _RELU_SQUARED:
        x = tl.where(x < 0, 0.0, x * x)  # unlike a maximum, this lets NaN through
    elif activation == _SIGMOID:
        x = sigmoid(x)
    elif activation == _TANH:
        x = 2 * sigmoid(2 * x) - 1
    return x


def activate_reference(x: torch.Tensor, activation: int) -> None:
    if activation == RELU_SQUARED:
        x.relu_().square_()
    elif activation == SIGMOID:
        x.sigmoid_()
    elif activation == TANH:
        x.tanh_()
