"""What layers and backends ask of a weight matrix, and what the loader asks of a format."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor

from rwkv7.kernels.batch import Batch
from rwkv7.kernels.embed import embed
from rwkv7.kernels.gpu import Gpu
from rwkv7.kernels.matmul.split_k import SplitKScratch
from rwkv7.kernels.matmul.stacked_weights import Projection, ProjectionPart, activate_reference
from rwkv7.kernels.quant.eight_bit import Quantized
from rwkv7.kernels.quant.operand import Weight
from rwkv7.weights.checkpoint import Checkpoint
from rwkv7.weights.grouped_format import GroupLayout
from rwkv7.weights.shape import ModelShape

# With fewer rows a product is bound by reading its weights, and quantising its inputs would gain nothing.
FEWEST_QUANTIZED_ROWS = 65


class Linear(Protocol):
    def multiply(self, x: Tensor) -> Tensor:
        """Return x @ selfᵀ, in fp32."""


class LaunchContext(NamedTuple):
    """What a Triton product needs beside its operands."""

    gpu: Gpu
    split_k: SplitKScratch
    converted: Tensor  # room for one matrix in fp16, or empty
    side_stream: torch.cuda.Stream | None = None  # for a small product to run on beside a large one


class Matrix(ABC):
    """A weight matrix of (outputs, inputs), in some format."""

    stored: Weight  # as the kernels that are compiled for every format read it

    @property
    def kind(self) -> Hashable:
        """Matrices of one kind can be stacked."""
        return type(self)

    @classmethod
    @abstractmethod
    def stack(cls, matrices: Sequence[Self]) -> Self:
        """Return one matrix with the outputs of all."""

    @abstractmethod
    def rows(self, index: slice | Tensor) -> Self:
        """Return the matrix of these outputs."""

    @abstractmethod
    def input_major(self) -> Self:
        """Return the matrix with each input's weights together, so that a product can skip inputs that are zero."""

    @abstractmethod
    def dequantize(self) -> Tensor:
        """Return the weights in fp32."""

    # The products in PyTorch, which are the references for the others.

    @abstractmethod
    def multiply(self, x: Tensor) -> Tensor:
        """Return x @ selfᵀ, in fp32."""

    def multiply_sparse(self, x: Tensor) -> Tensor:
        """Return the same for an input-major matrix, and an x that is mostly zero."""
        return self.multiply(x)

    def multiply_parts(self, inputs: Tensor, parts: tuple[ProjectionPart, ...], out: Tensor) -> None:
        """Multiply each part by its source among `inputs`, and apply its activation."""
        for part, span in Projection(self, parts).spans():
            out[:, span] = self.rows(span).multiply(inputs[part.source])
            activate_reference(out[:, span], part.activation)

    def for_triton(self) -> "Matrix":
        """Return the matrix in a layout that the Triton kernels read. Only such a one has the methods that follow."""
        return self

    # Only a format that has an `input_dtype` is given eight-bit inputs or outputs.

    def look_up(self, context: LaunchContext, sampled: Tensor, batch: Batch, x: Tensor) -> None:
        """Launch x = the row of each token."""
        embed(context.gpu, self.stored, sampled, batch, x)

    def project(
        self,
        context: LaunchContext,
        inputs: Tensor | Quantized,
        parts: tuple[ProjectionPart, ...],
        out: Tensor | Quantized,
    ) -> None:
        """Launch `multiply_parts`."""
        raise NotImplementedError

    def accumulate(self, context: LaunchContext, inputs: Tensor | Quantized, x: Tensor) -> None:
        """Launch x += inputs @ selfᵀ."""
        raise NotImplementedError


@dataclass(frozen=True)
class Format(ABC):
    """How a model stores its embedding and its large matrices: r, k, v, the output, the channel mix and the head."""

    name: str
    bytes_per_weight: float
    dense_dtype: torch.dtype = torch.float16  # of the other matrices
    input_dtype: torch.dtype | None = None  # what large batches round the inputs of the layers' large matrices to
    quantizes_hidden: bool = False  # whether that includes relu² and the WKV output as they are, outliers and all

    @abstractmethod
    def matrix(self, weight: Tensor) -> Matrix:
        """Convert a contiguous matrix of `dense_dtype`."""

    def tensors(self, checkpoint: Checkpoint, device: torch.device) -> Callable[[str], Tensor]:
        """Return what reads the tensors that are to be converted."""
        return checkpoint.tensor

    def layout(self, name: str, inputs: int) -> GroupLayout | None:
        """Return a large matrix's layout if it is to be grouped. Otherwise `matrix` or `embedding` converts it."""
        return None

    def embedding(self, table: Tensor, shape: ModelShape) -> Matrix:
        return self.matrix(table)

    @property
    def is_quantized(self) -> bool:
        return self.bytes_per_weight < self.dense_dtype.itemsize

    def input_dtype_for(self, rows: int) -> torch.dtype | None:
        return self.input_dtype if rows >= FEWEST_QUANTIZED_ROWS else None

    def embedding_bytes(self, shape: ModelShape) -> int:
        return int(shape.vocab * shape.width * self.bytes_per_weight)

    def weight_bytes(self, shape: ModelShape) -> int:
        """Return the size of a whole model."""
        large = shape.all_layers * shape.width * (4 * shape.width + 2 * shape.hidden) + shape.vocab * shape.width
        small = shape.parameters - large - shape.vocab * shape.width
        return self.embedding_bytes(shape) + int(large * self.bytes_per_weight) + small * self.dense_dtype.itemsize

    def triton_bytes(self, shape: ModelShape) -> int:
        """Return the same after `Matrix.for_triton`."""
        return self.weight_bytes(shape)
