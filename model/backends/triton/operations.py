"""The operations as Triton launches, in three forms: for any batch, for eight-bit inputs, and for a row or two."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from rwkv7.kernels.batch import Batch
from rwkv7.kernels.embed import embed
from rwkv7.kernels.matmul.expand import Expansion, expand
from rwkv7.kernels.matmul.matvec import PendingShift, add_matvec, shift_matvec
from rwkv7.kernels.matmul.projection import Projection
from rwkv7.kernels.matmul.sparse_matvec import MOST_SPARSE_ROWS, can_skip_inputs, sparse_matvec
from rwkv7.kernels.norm.token_shift import TokenShift, norm_shift
from rwkv7.kernels.quant.eight_bit import quantize
from rwkv7.kernels.wkv.common import WkvInputs, WkvWeights
from rwkv7.kernels.wkv.decode import wkv_decode
from rwkv7.kernels.wkv.fused_decode import expand_decode
from rwkv7.kernels.wkv.prefill import wkv_prefill
from rwkv7.model.backends.triton.buffers import Buffers
from rwkv7.model.formats.base import LaunchContext, Matrix
from rwkv7.model.operations import Intermediate, Operations


class TritonOperations(Operations):
    """A launch or so for each operation, on fp16 activations."""

    def __init__(self, context: LaunchContext, buffers: Buffers, batch: Batch, sampled: Tensor) -> None:
        self._context, self._gpu, self._batch, self._sampled = context, context.gpu, batch, sampled
        self._out = buffers.activations(len(batch.tokens))
        self._prefill_scratch = buffers.prefill_scratch

    def embed(self, table: Matrix) -> Tensor:
        embed(self._gpu, table.stored, self._sampled, self._batch, self._out.x)
        return self._out.x

    def token_shift(self, x: Tensor, shift: TokenShift, state: Tensor) -> Intermediate:
        norm_shift(self._gpu, x, shift, state, self._batch, self._out.mixed)
        return self._out.mixed

    def project(self, mixed: Intermediate, projections: Sequence[Projection[Matrix]], *, keep: bool) -> Tensor:
        out = self._out.first_projected if keep else self._out.projected
        self._project(mixed, projections, out)
        return out

    def _project(self, mixed: Intermediate, projections: Sequence[Projection[Matrix]], out: Tensor) -> None:
        columns = out.split([projection.outputs for projection in projections], 1)
        for (matrix, parts), target in zip(projections, columns, strict=True):
            matrix.project(self._context, mixed, parts, target)

    def expand(self, inner: Tensor, expansion: Expansion) -> Intermediate:
        expand(self._gpu, inner, expansion, self._out.gates)
        return self._out.gates

    def wkv(
        self, projected: Tensor, first_projected: Tensor, gates: Intermediate, weights: WkvWeights, state: Tensor
    ) -> Tensor:
        inputs = WkvInputs(projected, first_projected, gates)
        if len(self._batch.decode_ends):
            wkv_decode(self._gpu, inputs, weights, state, self._batch, self._out.y)
        if len(self._batch.prefill_slots):
            wkv_prefill(self._prefill_scratch, inputs, weights, state, self._batch, self._out.y)
        return self._out.y

    def relu_squared(self, mixed: Intermediate, key: Projection[Matrix]) -> Intermediate:
        self._project(mixed, [key], self._out.hidden)
        return self._out.hidden

    def add_product(self, x: Tensor, y: Tensor, matrix: Matrix) -> Tensor:
        matrix.accumulate(self._context, y, x)
        return x

    def add_sparse_product(self, x: Tensor, hidden: Intermediate, matrix: Matrix) -> Tensor:
        if len(x) <= MOST_SPARSE_ROWS and can_skip_inputs(matrix.stored.T):
            sparse_matvec(self._gpu, self._context.split_k, hidden, matrix.stored.T, x)
        else:
            matrix.accumulate(self._context, hidden, x)
        return x


class EightBitOperations(TritonOperations):
    """The large matrices get eight-bit inputs, which tensor cores multiply at twice the rate."""

    def __init__(self, context: LaunchContext, buffers: Buffers, batch: Batch, sampled: Tensor) -> None:
        super().__init__(context, buffers, batch, sampled)
        self._quantized = buffers.quantized_activations(len(batch.tokens))

    def token_shift(self, x: Tensor, shift: TokenShift, state: Tensor) -> Intermediate:
        mixed, _, hidden = self._quantized
        hidden_scales = hidden.scales if hidden and shift.key_columns is not None else None
        norm_shift(self._gpu, x, shift, state, self._batch, self._out.mixed, mixed, hidden_scales)
        return mixed

    def _project(self, mixed: Intermediate, projections: Sequence[Projection[Matrix]], out: Tensor) -> None:
        rkv, low_rank = projections
        rkv.weight.project(self._context, mixed, rkv.parts, out[:, : rkv.outputs])
        low_rank.weight.project(self._context, self._out.mixed, low_rank.parts, out[:, rkv.outputs :])

    def relu_squared(self, mixed: Intermediate, key: Projection[Matrix]) -> Intermediate:
        hidden = self._quantized.hidden or self._out.hidden
        key.weight.project(self._context, mixed, key.parts, hidden)
        return hidden

    def add_product(self, x: Tensor, y: Tensor, matrix: Matrix) -> Tensor:
        quantize(self._gpu, y, self._quantized.y)
        matrix.accumulate(self._context, self._quantized.y, x)
        return x


class FusedOperations(TritonOperations):
    """Five launches a layer, for so few decodes that the gaps between launches matter.

    `token_shift` and `expand` launch nothing. They return their arguments, and the next operation does their work.
    The token-shift state is written one launch later still, once no program reads it.
    """

    _pending: PendingShift

    def __init__(
        self, context: LaunchContext, buffers: Buffers, batch: Batch, sampled: Tensor, next_matrices: Sequence[Matrix]
    ) -> None:
        """`next_matrices` has the first matrix that is read after each layer, for prefetching."""
        super().__init__(context, buffers, batch, sampled)
        self._out = buffers.fused_activations(len(batch.tokens))
        self._next_matrices = iter(next_matrices)

    def token_shift(self, x: Tensor, shift: TokenShift, state: Tensor) -> Intermediate:
        self._pending = PendingShift(state, self._out.mixed[0], self._batch.slots)
        return x, shift

    def _project(self, mixed: Intermediate, projections: Sequence[Projection[Matrix]], out: Tensor) -> None:
        x, shift = mixed
        stored: list[Projection[Any]] = [Projection(matrix.stored, parts) for matrix, parts in projections]
        shift_matvec(self._gpu, x, shift, self._pending, stored[0], out, *stored[1:])

    def expand(self, inner: Tensor, expansion: Expansion) -> Intermediate:
        return expansion

    def wkv(
        self, projected: Tensor, first_projected: Tensor, gates: Intermediate, weights: WkvWeights, state: Tensor
    ) -> Tensor:
        inputs, expansion = WkvInputs(projected, first_projected, self._out.gates), gates
        expand_decode(self._gpu, inputs, expansion, weights, state, self._pending, self._batch, self._out.y)
        return self._out.y

    def add_product(self, x: Tensor, y: Tensor, matrix: Matrix) -> Tensor:
        add_matvec(self._gpu, y, matrix.stored.T, x)
        return x

    def add_sparse_product(self, x: Tensor, hidden: Intermediate, matrix: Matrix) -> Tensor:
        weight, following = matrix.stored.T, next(self._next_matrices).stored
        if can_skip_inputs(weight):
            sparse_matvec(self._gpu, self._context.split_k, hidden, weight, x, self._pending, following)
        else:
            add_matvec(self._gpu, hidden, weight, x, self._pending)
        return x
