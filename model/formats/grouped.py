"""Weights of four to eight bits with a scale for each group of inputs: GGUF files, and `--quantize int4` and `int6`."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from rwkv7.kernels.matmul.reference import multiply
from rwkv7.kernels.norm.layer_norm import Norm, layer_norm_reference
from rwkv7.kernels.quant.grouped import GroupedWeight, dequantize_reference
from rwkv7.kernels.quant.planes import BUNDLE, to_planes
from rwkv7.model.formats.base import Format, Matrix
from rwkv7.model.formats.dense import DenseMatrix
from rwkv7.model.formats.grouped_quantizer import quantize_grouped
from rwkv7.model.formats.planar import PlanarEmbedding, PlanarMatrix
from rwkv7.weights.grouped_format import (
    EIGHT_BITS,
    FIVE_BITS,
    FOUR_BITS,
    RUN,
    SIX_BITS,
    Grouped,
    GroupLayout,
    GroupValues,
)
from rwkv7.weights.schema import large_matrices
from rwkv7.weights.shape import ModelShape

# Weights held in fp32 at a time: few enough for a CPU's cache, and enough to keep a GPU busy.
_CPU_CHUNK, _GPU_CHUNK = 2**18, 2**23


@dataclass(frozen=True)
class GroupedMatrix(Matrix):
    stored: GroupedWeight  # type: ignore[assignment]  # the Triton kernels do not read it
    layout: GroupLayout

    @property
    def kind(self) -> Hashable:
        return self.layout

    @classmethod
    def from_numpy(cls, matrix: Grouped, layout: GroupLayout, device: torch.device) -> Self:
        arrays = (matrix.packed, *matrix.scales, *(matrix.minimums or ()))
        tensors: list[Any] = [None if array is None else torch.from_numpy(array).to(device) for array in arrays]
        return cls(GroupedWeight(*tensors), layout)

    @classmethod
    def quantize(cls, source: "DenseMatrix | GroupedMatrix", layout: GroupLayout, device: torch.device) -> Self:
        """Convert a matrix a chunk of rows at a time."""
        outputs, inputs = source.stored.shape
        matrix = cls.from_numpy(layout.empty(outputs, inputs), layout, device)
        for rows in _chunks(outputs, inputs, device):
            matrix.rows(rows).stored.map(Tensor.copy_, quantize_grouped(source.rows(rows).dequantize(), layout))
        return matrix

    def numpy(self) -> Grouped:
        """Return a view of a matrix on the CPU."""
        arrays: list[Any] = [None if tensor is None else tensor.numpy() for tensor in self.stored]
        packed, *values = arrays
        return Grouped(packed, GroupValues(*values[:2]), GroupValues(*values[2:]) if self.layout.has_minimums else None)

    def padded(self, outputs: int, inputs: int) -> Self:
        """Add zeros up to at least that size. More inputs have to come in whole blocks."""
        rows, columns = self.stored.shape
        more_rows, more_columns = max(outputs - rows, 0), max(inputs - columns, 0)

        def pad(tensor: Tensor) -> Tensor:
            ends = (0, tensor.shape[1] * more_columns // columns, 0, more_rows)
            return F.pad(tensor, (0, 0) * (tensor.ndim - 2) + ends)

        return replace(self, stored=self.stored.map(pad)) if more_rows or more_columns else self

    @classmethod
    def stack(cls, matrices: Sequence[Self]) -> Self:
        first, *others = matrices
        return replace(first, stored=first.stored.map(lambda *same: torch.cat(same), *(m.stored for m in others)))

    def rows(self, index: slice | Tensor) -> Self:
        return replace(self, stored=self.stored.map(lambda tensor: tensor[index]))

    def input_major(self) -> Self:
        return self  # the reference product skips nothing

    def dequantize(self) -> Tensor:
        return dequantize_reference(self.stored)

    def multiply(self, x: Tensor) -> Tensor:
        x = x.float()
        chunks = map(self.rows, _chunks(*self.stored.shape, x.device))
        return torch.cat([multiply(x, chunk.dequantize()) for chunk in chunks], 1)

    def for_triton(self) -> PlanarMatrix:
        chunks = _chunks(*self.stored.shape, self.stored.packed.device)
        return PlanarMatrix.stack([PlanarMatrix(to_planes(self.rows(rows).stored)) for rows in chunks])


@dataclass(frozen=True)
class GroupedEmbedding(GroupedMatrix):
    """Applies the first layer norm to the rows that are looked up. Folding it in would round the table again."""

    norm: Norm

    def dequantize(self) -> Tensor:
        return layer_norm_reference(super().dequantize(), self.norm)

    def for_triton(self) -> PlanarMatrix:
        return PlanarEmbedding(super().for_triton().stored, self.norm)


class Recipe(NamedTuple):
    """The layouts that a mode of `--quantize` gives the large matrices."""

    layers: GroupLayout
    embedding: GroupLayout
    head: GroupLayout

    def layout(self, name: str, inputs: int) -> GroupLayout | None:
        # In trained models, one input of the first layer's output matrix dwarfs the others.
        wider = {"emb.weight": self.embedding, "head.weight": self.head, "blocks.0.att.output.weight": EIGHT_BITS}
        layout = wider.get(name, self.layers)
        if inputs % RUN:
            return None
        if inputs % (layout.block_size or RUN):
            return GroupLayout(layout.bits, has_minimums=True)
        return layout


@dataclass(frozen=True)
class GroupedFormat(Format):
    """Each large matrix has its own layout: the checkpoint's, or the recipe's where that has fewer bits."""

    recipe: Recipe | None = None
    stored: Mapping[str, GroupLayout] = field(default_factory=dict, hash=False)  # as in `Checkpoint.layouts`

    def layout(self, name: str, inputs: int) -> GroupLayout | None:
        choices = (self.stored.get(name), self.recipe.layout(name, inputs) if self.recipe else None)
        return min(filter(None, choices), key=lambda layout: layout.bits, default=None)

    def matrix(self, weight: Tensor) -> Matrix:
        """Keep a matrix that has no layout."""
        return DenseMatrix(weight)

    @property
    def is_quantized(self) -> bool:
        return True

    def embedding_bytes(self, shape: ModelShape) -> int:
        return self._bytes("emb.weight", shape.vocab, shape.width)

    def weight_bytes(self, shape: ModelShape) -> int:
        large = large_matrices(shape)
        small = shape.parameters - sum(outputs * inputs for outputs, inputs in large.values())
        return sum(self._bytes(name, *size) for name, size in large.items()) + small * self.dense_dtype.itemsize

    def triton_bytes(self, shape: ModelShape) -> int:
        """The kernels take each group's scale and minimum in fp16, where blocks have multipliers of a byte."""
        total = self.weight_bytes(shape)
        for name, size in large_matrices(shape).items():
            if layout := self.layout(name, size[1]):
                total += layout._replace(block_size=None).nbytes(*size) - layout.nbytes(*size)
        return total

    def _bytes(self, name: str, outputs: int, inputs: int) -> int:
        layout = self.layout(name, inputs)
        return layout.nbytes(outputs, inputs) if layout else outputs * inputs * self.dense_dtype.itemsize


GROUPED_FORMATS = (
    GroupedFormat("int6", SIX_BITS.bytes_per_weight, recipe=Recipe(SIX_BITS, embedding=SIX_BITS, head=EIGHT_BITS)),
    GroupedFormat("int4", FOUR_BITS.bytes_per_weight, recipe=Recipe(FOUR_BITS, embedding=FIVE_BITS, head=SIX_BITS)),
)


def _chunks(outputs: int, inputs: int, device: torch.device) -> list[slice]:
    size = max((_CPU_CHUNK if device.type == "cpu" else _GPU_CHUNK) // inputs // BUNDLE, 1) * BUNDLE
    return [slice(first, first + size) for first in range(0, outputs, size)]
