"""Weights in float16 or float32."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from rwkv7.kernels.matmul.project import project
from rwkv7.kernels.matmul.reference import multiply
from rwkv7.kernels.matmul.residual_add import accumulate
from rwkv7.kernels.matmul.sparse_matvec import multiply_sparse_reference
from rwkv7.kernels.matmul.stacked_weights import Projection, ProjectionPart
from rwkv7.model.formats.base import Format, LaunchContext, Matrix

_MOST_SPARSE_ROWS = 48  # with more, PyTorch's dense product is faster


@dataclass(frozen=True)
class DenseMatrix(Matrix):
    stored: Tensor

    @classmethod
    def stack(cls, matrices: Sequence[Self]) -> Self:
        return cls(torch.cat([matrix.stored for matrix in matrices]))

    def rows(self, index: slice | Tensor) -> Self:
        return type(self)(self.stored[index])

    def input_major(self) -> Self:
        return type(self)(self.stored.T.contiguous().T)

    def dequantize(self) -> Tensor:
        return self.stored.float()

    def multiply(self, x: Tensor) -> Tensor:
        return multiply(x, self.stored)

    def multiply_sparse(self, x: Tensor) -> Tensor:
        return multiply_sparse_reference(x, self.stored.T) if len(x) <= _MOST_SPARSE_ROWS else self.multiply(x)

    def project(self, context: LaunchContext, inputs: Any, parts: tuple[ProjectionPart, ...], out: Any) -> None:
        project(context.gpu, inputs, Projection(self.stored, parts), out)

    def accumulate(self, context: LaunchContext, inputs: Any, x: Tensor) -> None:
        accumulate(context.gpu, context.split_k, inputs, self.stored, x)


class Dense(Format):
    def matrix(self, weight: Tensor) -> Matrix:
        return DenseMatrix(weight)


FLOAT16 = Dense("float16", bytes_per_weight=2)
FLOAT32 = Dense("float32", bytes_per_weight=4, dense_dtype=torch.float32)
