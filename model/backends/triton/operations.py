"""The operations as Triton launches, for any batch, for eight-bit inputs, and for a row or two."""

from collections.abc import Sequence
from typing import Any, cast

from torch import Tensor

from rwkv7.kernels.attention.attend import attend
from rwkv7.kernels.attention.common import AttentionInputs, Ring
from rwkv7.kernels.batch import Batch
from rwkv7.kernels.matmul.expand import Expansion, expand
from rwkv7.kernels.matmul.few_rows import FEW_ROWS
from rwkv7.kernels.matmul.matvec import PendingShift, add_matvec, shift_matvec
from rwkv7.kernels.matmul.residual_add import add_up, split_product
from rwkv7.kernels.matmul.sparse_matvec import MOST_SPARSE_ROWS, sparse_matvec
from rwkv7.kernels.matmul.stacked_weights import Projection
from rwkv7.kernels.norm.token_shift import TokenShift, norm_shift
from rwkv7.kernels.quant.dequantize import FEWEST_ROWS
from rwkv7.kernels.quant.eight_bit import Quantized, quantize
from rwkv7.kernels.quant.matmul import accumulate_quantized
from rwkv7.kernels.quant.operand import is_input_major
from rwkv7.kernels.quant.rotate import rotate_inputs, rotate_weight
from rwkv7.kernels.wkv.common import WkvInputs, WkvWeights
from rwkv7.kernels.wkv.decode import wkv_decode
from rwkv7.kernels.wkv.deferred import LayerLog, wkv_deferred
from rwkv7.kernels.wkv.fused_decode import expand_decode
from rwkv7.kernels.wkv.prefill import wkv_prefill
from rwkv7.model.backends.triton.buffers import Buffers
from rwkv7.model.backends.triton.graphs import alongside
from rwkv7.model.formats.base import LaunchContext, Matrix
from rwkv7.model.operations import Intermediate, Operations


class TritonOperations(Operations):
    """A launch or so for each operation, on fp16 activations."""

    attends_in_int8 = False
    _shares: Tensor | None = None  # of the latest x, if they have yet to be added up

    def __init__(
        self, context: LaunchContext, buffers: Buffers, batch: Batch, sampled: Tensor, logs: Sequence[LayerLog] = ()
    ) -> None:
        """With `logs`, one for each WKV layer, decodes defer their updates."""
        self._layer_logs = iter(logs) if logs else None
        self._context, self._gpu, self._batch, self._sampled = context, context.gpu, batch, sampled
        self._out = buffers.activations(len(batch.tokens))
        self._prefill_scratch = buffers.prefill_scratch
        self._attention_scratch = buffers.attention_scratch
        if not self.attends_in_int8:
            self._attention_scratch = self._attention_scratch._replace(int8_keys=None)

    def embed(self, table: Matrix) -> Tensor:
        table.look_up(self._context, self._sampled, self._batch, self._out.x)
        return self._out.x

    def token_shift(self, x: Tensor, shift: TokenShift, state: Tensor) -> Intermediate:
        self._norm_shift(x, shift, state)
        return self._out.mixed

    def _norm_shift(self, x: Tensor, shift: TokenShift, state: Tensor, **outputs: Any) -> None:
        """Launch `norm_shift`, which first adds up any shares of x."""
        norm_shift(self._gpu, x, shift, state, self._batch, self._out.mixed, shares=self._shares, **outputs)
        self._shares = None

    def settle(self, x: Tensor) -> Tensor:
        if self._shares is not None:
            add_up(self._gpu, self._shares, x)
            self._shares = None
        return x

    def project(self, mixed: Intermediate, projections: Sequence[Projection[Matrix]], *, keep: bool) -> Tensor:
        room = self._out.first_projected if keep else self._out.projected
        out = room[:, : sum(projection.outputs for projection in projections)]
        self._project(mixed, projections, out)
        return out

    def _project(self, mixed: Intermediate, projections: Sequence[Projection[Matrix]], out: Tensor) -> None:
        """The first projection takes `mixed`, and any others the fp16 mixes."""
        first, *others = projections
        target, *other_targets = out.split([projection.outputs for projection in projections], 1)

        def launch_others() -> None:
            for (matrix, parts), other_target in zip(others, other_targets, strict=True):
                matrix.project(self._context, self._out.mixed, parts, other_target)

        # The low-rank products fit on the SMs that r, k and v leave idle. With more rows none is, and any of the
        # products may need the buffer for converted weights.
        stream = self._context.side_stream if others and len(out) < FEWEST_ROWS else None
        with alongside(stream, launch_others):
            first.weight.project(self._context, mixed, first.parts, target)

    def expand(self, inner: Tensor, expansion: Expansion) -> Intermediate:
        """Write the decodes' gates, and return the expansion, from which the prefill kernel works out its own."""
        decodes = len(self._batch.decode_ends)
        if decodes:
            expand(self._gpu, inner[:decodes], expansion, self._out.gates[:decodes])
        return expansion

    def wkv(
        self, projected: Tensor, first_projected: Tensor, gates: Intermediate, weights: WkvWeights, state: Tensor
    ) -> Tensor:
        inputs, expansion = WkvInputs(projected, first_projected, self._out.gates), gates
        if self._layer_logs:
            wkv_deferred(self._gpu, inputs, weights, state, next(self._layer_logs), self._batch, self._out.y)
        elif len(self._batch.decode_ends):
            wkv_decode(self._gpu, inputs, weights, state, self._batch, self._out.y)
        if len(self._batch.prefill_slots):
            wkv_prefill(self._gpu, self._prefill_scratch, inputs, expansion, weights, state, self._batch, self._out.y)
        return self._out.y

    def attend(self, projected: Tensor, ring: Ring, window: int) -> Tensor:
        inputs = AttentionInputs.split(projected, ring.keys.shape[1], ring)
        attend(self._gpu, self._attention_scratch, inputs, ring, self._batch, self._out.y, window)
        return self._out.y

    def relu_squared(self, mixed: Intermediate, key: Projection[Matrix]) -> Intermediate:
        self._project(mixed, [key], self._out.hidden)
        return self._out.hidden

    def add_product(self, x: Tensor, y: Tensor, matrix: Matrix) -> Tensor:
        return self._accumulate(x, y, matrix)

    def add_sparse_product(self, x: Tensor, hidden: Intermediate, matrix: Matrix) -> Tensor:
        weight = matrix.stored
        # In fp16, `split_product` skips the weights of zeros itself. On a data-centre GPU, reading all quantised
        # weights is faster than choosing among them.
        sparse_pays = len(x) <= MOST_SPARSE_ROWS and not isinstance(weight, Tensor) and not self._gpu.is_data_centre
        if not (sparse_pays and is_input_major(weight)):
            return self._accumulate(x, hidden, matrix)
        sparse_matvec(self._gpu, self._context.split_k, hidden, weight, x)
        return x

    def _accumulate(self, x: Tensor, inputs: Tensor, matrix: Matrix) -> Tensor:
        if len(x) <= FEW_ROWS and isinstance(matrix.stored, Tensor):
            self._shares = split_product(self._gpu, self._context.split_k, inputs, matrix.stored, x)
        else:
            matrix.accumulate(self._context, inputs, x)
        return x


class EightBitOperations(TritonOperations):
    """The large matrices get eight-bit inputs, which tensor cores multiply at twice the rate."""

    def __init__(
        self, context: LaunchContext, buffers: Buffers, batch: Batch, sampled: Tensor, logs: Sequence[LayerLog] = ()
    ) -> None:
        super().__init__(context, buffers, batch, sampled, logs)
        self._quantized = buffers.quantized_activations(len(batch.tokens))

    def token_shift(self, x: Tensor, shift: TokenShift, state: Tensor) -> Intermediate:
        mixed, _, hidden = self._quantized
        hidden_scales = None if shift.key_columns is None else hidden.scales
        self._norm_shift(x, shift, state, quantized=mixed, hidden_scales=hidden_scales)
        return mixed


class Int8Operations(EightBitOperations):
    """The WKV output and relu² have outliers, so they are rotated before they are rounded, if that pays at all."""

    attends_in_int8 = True

    def add_product(self, x: Tensor, y: Tensor, matrix: Matrix) -> Tensor:
        return self._add_rotated(x, y, self._quantized.y, matrix)

    def add_sparse_product(self, x: Tensor, hidden: Intermediate, matrix: Matrix) -> Tensor:
        return self._add_rotated(x, hidden, self._quantized.hidden, matrix)

    def _add_rotated(self, x: Tensor, inputs: Tensor, rotated: Quantized, matrix: Matrix) -> Tensor:
        if len(x) < FEWEST_ROWS:
            return self._accumulate(x, inputs, matrix)
        rotate_inputs(inputs, rotated)
        weight = rotate_weight(cast(Quantized, matrix.stored), self._context.converted)
        accumulate_quantized(self._gpu, self._context.split_k, rotated, weight, x)
        return x


class Fp8Operations(EightBitOperations):
    """FP8 has the range for outliers, so the WKV output and relu² are rounded as they are."""

    def relu_squared(self, mixed: Intermediate, key: Projection[Matrix]) -> Intermediate:
        key.weight.project(self._context, mixed, key.parts, self._quantized.hidden)
        return self._quantized.hidden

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
        stored = [Projection(matrix.stored, parts) for matrix, parts in projections]
        shift_matvec(self._gpu, x, shift, self._pending, stored, out)

    def expand(self, inner: Tensor, expansion: Expansion) -> Intermediate:
        return expansion

    def wkv(
        self, projected: Tensor, first_projected: Tensor, gates: Intermediate, weights: WkvWeights, state: Tensor
    ) -> Tensor:
        inputs, expansion = WkvInputs(projected, first_projected, self._out.gates), gates
        expand_decode(self._gpu, inputs, expansion, weights, state, self._pending, self._batch, self._out.y)
        return self._out.y

    def add_product(self, x: Tensor, y: Tensor, matrix: Matrix) -> Tensor:
        add_matvec(self._gpu, y, matrix.stored, x)
        return x

    def add_sparse_product(self, x: Tensor, hidden: Intermediate, matrix: Matrix) -> Tensor:
        weight, following = matrix.stored, next(self._next_matrices).stored
        if is_input_major(weight):
            sparse_matvec(self._gpu, self._context.split_k, hidden, weight, x, self._pending, following)
        else:
            add_matvec(self._gpu, hidden, weight, x, self._pending)
        return x
