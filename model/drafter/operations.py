"""The operations that a drafter is written in, in Triton and in PyTorch. All write into the caller's buffers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor

from rwkv7.kernels.attention.attend import AttentionScratch, attend
from rwkv7.kernels.attention.common import HEAD_SIZES, AttentionInputs, Ring
from rwkv7.kernels.attention.reference import attend_reference
from rwkv7.kernels.attention.rotary import Rotary, rotate_heads, rotate_heads_reference
from rwkv7.kernels.batch import Batch, Capacity
from rwkv7.kernels.drafter.copy_rows import RowCopy, copy_rows, copy_rows_reference
from rwkv7.kernels.drafter.follow_round import Origins, follow_round, follow_round_reference
from rwkv7.kernels.drafter.gate import gate, gate_reference
from rwkv7.kernels.drafter.guess import guess, guess_reference
from rwkv7.kernels.embed import resolve_tokens
from rwkv7.kernels.matmul.sparse_matvec import sparse_matvec
from rwkv7.kernels.matmul.split_k import SplitKScratch
from rwkv7.kernels.matmul.stacked_weights import LINEAR, ProjectionPart, activate_reference
from rwkv7.kernels.norm.token_shift import TokenShift, norm_shift, norm_shift_reference
from rwkv7.kernels.row_log import Rows
from rwkv7.model.backends.base import Backend, Size
from rwkv7.model.backends.triton.backend import TritonBackend
from rwkv7.model.formats.base import LaunchContext, Linear, Matrix
from rwkv7.weights.drafter import DrafterSource
from rwkv7.weights.errors import LoadError


class DrafterOperations(ABC):
    @abstractmethod
    def arrange(self, matrix: Matrix, sparse: bool) -> Linear:
        """Return a matrix in the layout of the products. A `sparse` one is for `add_sparse_product`."""

    def capture(self, run: Callable[[Size], None], sizes: Sequence[Size]) -> Callable[[Size], None]:
        """See `Backend.capture`."""
        return run

    @abstractmethod
    def follow_round(self, verified: Rows, last_kept: Tensor, origins: Origins) -> None: ...

    @abstractmethod
    def embed(self, table: Matrix, sampled: Tensor, batch: Batch, out: Tensor) -> None: ...

    @abstractmethod
    def copy_rows(self, *copies: RowCopy) -> None: ...

    @abstractmethod
    def token_shift(self, x: Tensor, shift: TokenShift, state: Tensor, batch: Batch, out: Tensor) -> None: ...

    @abstractmethod
    def project(self, inputs: Tensor, matrix: Linear, out: Tensor, activation: int = LINEAR) -> None: ...

    @abstractmethod
    def add_product(self, x: Tensor, inputs: Tensor, matrix: Linear) -> None: ...

    def add_sparse_product(self, x: Tensor, inputs: Tensor, matrix: Linear) -> None:
        self.add_product(x, inputs, matrix)

    @abstractmethod
    def rotate(self, x: Tensor, rotary: Rotary, ends: Tensor) -> None: ...

    @abstractmethod
    def attend(self, inputs: AttentionInputs, ring: Ring, batch: Batch, out: Tensor, window: int) -> None: ...

    @abstractmethod
    def attend_in_order(self, inputs: AttentionInputs, ring: Ring, batch: Batch, out: Tensor, window: int) -> None:
        """`attend` for a round: every row is a decode, and sees its sequence's rows before it."""

    @abstractmethod
    def gate(self, y: Tensor, gates: Tensor) -> None: ...

    @abstractmethod
    def guess(self, logits: Tensor, vocabulary: Tensor, batch: Batch, drafts: Tensor, depth: int) -> None: ...


class TorchOperations(DrafterOperations):
    """PyTorch, but for the products, which are the backend's own."""

    follow_round = staticmethod(follow_round_reference)
    copy_rows = staticmethod(copy_rows_reference)
    rotate = staticmethod(rotate_heads_reference)
    attend = staticmethod(attend_reference)
    gate = staticmethod(gate_reference)
    guess = staticmethod(guess_reference)

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def arrange(self, matrix: Matrix, sparse: bool) -> Linear:
        return self._backend.linear(matrix)

    def embed(self, table: Matrix, sampled: Tensor, batch: Batch, out: Tensor) -> None:
        out.copy_(table.rows(resolve_tokens(batch, sampled)).dequantize())

    def token_shift(self, x: Tensor, shift: TokenShift, state: Tensor, batch: Batch, out: Tensor) -> None:
        out.copy_(norm_shift_reference(x, shift, state, batch)[0])

    def project(self, inputs: Tensor, matrix: Linear, out: Tensor, activation: int = LINEAR) -> None:
        activate_reference(out.copy_(matrix.multiply(inputs)), activation)

    def add_product(self, x: Tensor, inputs: Tensor, matrix: Linear) -> None:
        x.add_(matrix.multiply(inputs))

    def attend_in_order(self, inputs: AttentionInputs, ring: Ring, batch: Batch, out: Tensor, window: int) -> None:
        attend_reference(inputs, ring, batch._replace(last_rows=torch.arange(len(out)).to(batch.slots)), out, window)


class TritonOperations(DrafterOperations):
    follow_round = staticmethod(follow_round)

    def __init__(self, backend: TritonBackend, source: DrafterSource) -> None:
        (heads, key_heads, size, hidden), device = source.shape, backend.device
        if size not in HEAD_SIZES or hidden % 128 or len(source.vocabulary) % 16:
            raise LoadError(f"The GPU kernels cannot run a drafter of these sizes: {source.shape}.")
        self._backend, self._gpu = backend, backend.gpu
        split_k = SplitKScratch.allocate(source.config.width, device)
        self._context = LaunchContext(self._gpu, split_k, converted=torch.empty(0, device=device))
        no_prefills = Capacity(0, 0, 0, 0)  # only those in int8 need room
        self._scratch = AttentionScratch.allocate(self._gpu, no_prefills, heads, key_heads, size, device, int8=False)

    def arrange(self, matrix: Matrix, sparse: bool) -> Linear:
        return matrix.input_major() if sparse else matrix

    def capture(self, run: Callable[[Size], None], sizes: Sequence[Size]) -> Callable[[Size], None]:
        return self._backend.capture(run, sizes)

    def embed(self, table: Matrix, sampled: Tensor, batch: Batch, out: Tensor) -> None:
        table.look_up(self._context, sampled, batch, out)

    def copy_rows(self, *copies: RowCopy) -> None:
        copy_rows(self._gpu, *copies)

    def token_shift(self, x: Tensor, shift: TokenShift, state: Tensor, batch: Batch, out: Tensor) -> None:
        norm_shift(self._gpu, x, shift, state, batch, out[None])

    def project(self, inputs: Tensor, matrix: Linear, out: Tensor, activation: int = LINEAR) -> None:
        cast(Matrix, matrix).project(self._context, inputs[None], (ProjectionPart(out.shape[1], 0, activation),), out)

    def add_product(self, x: Tensor, inputs: Tensor, matrix: Linear) -> None:
        cast(Matrix, matrix).accumulate(self._context, inputs, x)

    def add_sparse_product(self, x: Tensor, inputs: Tensor, matrix: Linear) -> None:
        if len(x) == 1:
            sparse_matvec(self._gpu, self._context.split_k, inputs, cast(Matrix, matrix).stored, x)
        else:
            self.add_product(x, inputs, matrix)

    def rotate(self, x: Tensor, rotary: Rotary, ends: Tensor) -> None:
        rotate_heads(self._gpu, x, rotary, ends)

    def attend(self, inputs: AttentionInputs, ring: Ring, batch: Batch, out: Tensor, window: int) -> None:
        attend(self._gpu, self._scratch, inputs, ring, batch, out, window)

    def attend_in_order(self, inputs: AttentionInputs, ring: Ring, batch: Batch, out: Tensor, window: int) -> None:
        self.attend(inputs, ring, batch, out, window=1)  # which only stores the rows in the ring
        self.attend(inputs, ring, batch, out, window)

    def gate(self, y: Tensor, gates: Tensor) -> None:
        gate(self._gpu, y, gates)

    def guess(self, logits: Tensor, vocabulary: Tensor, batch: Batch, drafts: Tensor, depth: int) -> None:
        guess(self._gpu, logits, vocabulary, batch, drafts, depth)


def choose_operations(backend: Backend, source: DrafterSource) -> DrafterOperations:
    return TritonOperations(backend, source) if isinstance(backend, TritonBackend) else TorchOperations(backend)
