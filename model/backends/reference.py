"""The backend in plain PyTorch. It runs on any device, computes in fp32, and is what the others are compared with."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rwkv7.kernels.attention.common import AttentionInputs, Ring
from rwkv7.kernels.attention.reference import attend_reference
from rwkv7.kernels.batch import NONE, Batch, Capacity
from rwkv7.kernels.copy_slots import copy_slots_reference
from rwkv7.kernels.embed import resolve_tokens
from rwkv7.kernels.matmul.expand import Expansion, expand_reference
from rwkv7.kernels.matmul.stacked_weights import Projection
from rwkv7.kernels.norm.token_shift import QUANTIZED_MIXES, TokenShift, norm_shift_reference
from rwkv7.kernels.quant.eight_bit import FP8, quantize_reference, round_reference
from rwkv7.kernels.quant.fp8_scale import hidden_scales_reference
from rwkv7.kernels.row_log import RowLog, Rows, keep_rows_reference
from rwkv7.kernels.sample import sample_reference
from rwkv7.kernels.sample_round import sample_round_reference
from rwkv7.kernels.wkv.common import WkvInputs, WkvWeights
from rwkv7.kernels.wkv.decode import wkv_decode_reference
from rwkv7.kernels.wkv.prefill import wkv_prefill_reference
from rwkv7.kernels.wkv.verify import wkv_verify_reference
from rwkv7.model.backends.base import Backend, Workspace
from rwkv7.model.formats.base import Matrix
from rwkv7.model.network import Network
from rwkv7.model.operations import Operations
from rwkv7.model.state import StatePool
from rwkv7.weights.shape import ATTENTION_HEAD_SIZE, ModelShape


class ReferenceOperations(Operations):
    """With an `input_dtype`, the inputs of the large matrices are rounded to it, as the Triton kernels round them.

    Those that the kernels rotate first stay as they are: the results would differ as much either way.
    """

    def __init__(self, batch: Batch, sampled: Tensor, input_dtype: torch.dtype | None) -> None:
        self._batch, self._sampled, self._input_dtype = batch, sampled, input_dtype
        self._hidden_scales: Tensor | None = None

    def embed(self, table: Matrix) -> Tensor:
        return table.rows(resolve_tokens(self._batch, self._sampled)).dequantize()

    def token_shift(self, x: Tensor, shift: TokenShift, state: Tensor) -> Tensor:
        mixed = norm_shift_reference(x, shift, state, self._batch)
        if self._input_dtype and shift.key_columns is not None:
            self._hidden_scales = hidden_scales_reference(mixed[0], shift.key_columns)
        return mixed

    def project(self, mixed: Tensor, projections: Sequence[Projection[Matrix]], *, keep: bool) -> Tensor:
        sizes = [projection.outputs for projection in projections]
        out = mixed.new_empty(mixed.shape[1], sum(sizes))
        for index, columns in enumerate(out.split(sizes, 1)):
            matrix, parts = projections[index]
            is_large = index == 0
            inputs = self._rounded(mixed[:QUANTIZED_MIXES]) if is_large and self._input_dtype else mixed
            matrix.multiply_parts(inputs, parts, columns)
        return out

    def expand(self, inner: Tensor, expansion: Expansion) -> Tensor:
        return expand_reference(inner, expansion)

    def wkv(
        self, projected: Tensor, first_projected: Tensor, gates: Tensor, weights: WkvWeights, state: Tensor
    ) -> Tensor:
        inputs, y = WkvInputs(projected, first_projected, gates), torch.empty_like(gates[:, 0])
        if len(self._batch.decode_ends):
            wkv_decode_reference(inputs, weights, state, self._batch, y)
        if len(self._batch.prefill_slots):
            wkv_prefill_reference(inputs, weights, state, self._batch, y)
        return y

    def attend(self, projected: Tensor, ring: Ring, window: int) -> Tensor:
        inputs = AttentionInputs.split(projected, ring.keys.shape[1], ring)
        y = torch.empty_like(inputs.q).flatten(1)
        attend_reference(inputs, ring, self._batch, y, window)
        return y

    def relu_squared(self, mixed: Tensor, key: Projection[Matrix]) -> Tensor:
        hidden = self.project(mixed, [key], keep=False)
        return hidden if self._hidden_scales is None else round_reference(hidden, self._hidden_scales, FP8).float()

    def add_product(self, x: Tensor, y: Tensor, matrix: Matrix) -> Tensor:
        return x.add_(matrix.multiply(self._rounded(y) if self._input_dtype == FP8 else y))

    def add_sparse_product(self, x: Tensor, hidden: Tensor, matrix: Matrix) -> Tensor:
        return x.add_(matrix.multiply_sparse(hidden))

    def _rounded(self, inputs: Tensor) -> Tensor:
        return quantize_reference(inputs, self._input_dtype).float() if self._input_dtype else inputs


class _VerifyingOperations(ReferenceOperations):
    """Each state is `Logged`."""

    def __init__(self, rows: Rows, sampled: Tensor) -> None:
        super().__init__(rows.batch(), sampled, input_dtype=None)
        self._rows = rows

    def token_shift(self, x: Tensor, shift: TokenShift, state: Any) -> Tensor:
        return norm_shift_reference(x, shift, state.state, self._batch, state.log)

    def wkv(self, projected: Tensor, first_projected: Tensor, gates: Tensor, weights: WkvWeights, state: Any) -> Tensor:
        y = torch.empty_like(gates[:, 0])
        wkv_verify_reference(WkvInputs(projected, first_projected, gates), weights, state, self._rows, y)
        return y

    def attend(self, projected: Tensor, ring: Ring, window: int) -> Tensor:
        rows = torch.arange(len(projected), dtype=torch.int32, device=projected.device)
        decodes = self._batch._replace(last_rows=rows.where(self._rows.slots >= 0, NONE))  # which run in order
        return ReferenceOperations(decodes, self._sampled, input_dtype=None).attend(projected, ring, window)


class ReferenceWorkspace:
    """Holds only the last pass's result: PyTorch allocates the rest as it goes."""

    operations_type = ReferenceOperations

    def __init__(self, network: Network, pool: StatePool, residuals: Mapping[int, Tensor]) -> None:
        self._network, self._pool, self._sampled, self._residuals = network, pool, pool.sampled, residuals
        self._states = [layer.state(pool) for layer in network.layers]
        self.x = torch.empty(0)

    def forward(self, batch: Batch) -> None:
        self.x = self._network.forward(self._operations(batch), self._states, self._residuals)

    def verify(self, rows: Rows, log: RowLog) -> None:
        states = [layer.logged_state(self._pool, log) for layer in self._network.layers]
        self.x = self._network.forward(_VerifyingOperations(rows, self._sampled), states, self._residuals)

    def keep(self, rows: Rows, log: RowLog) -> None:
        keep_rows_reference(self._pool.tensors["shifts"], self._pool.tensors["wkv"], log, rows)

    def predict(self, rows: Tensor, logits: Tensor) -> None:
        logits.copy_(self._network.logits(self.x[rows]))

    def _operations(self, batch: Batch) -> Operations:
        input_dtype = self._network.backend.format.input_dtype_for(len(batch.tokens))
        return self.operations_type(batch, self._sampled, input_dtype)


class ReferenceBackend(Backend):
    name = "PyTorch"
    activation_dtype = torch.float32
    copy_slots = staticmethod(copy_slots_reference)
    sample = staticmethod(sample_reference)
    sample_round = staticmethod(sample_round_reference)

    def workspace(
        self, network: Network, pool: StatePool, capacity: Capacity, residuals: Mapping[int, Tensor]
    ) -> Workspace:
        return ReferenceWorkspace(network, pool, residuals)

    def workspace_bytes(self, shape: ModelShape, rows: int) -> int:
        """Count x, six mixes, two layers' projections, the larger of the gates and the channel mix, and any scores."""
        projected = 3 * shape.width + sum(shape.ranks)
        activations = 4 * rows * (7 * shape.width + 2 * projected + max(4 * shape.width, shape.hidden))
        scores = 4 * rows * (shape.width // ATTENTION_HEAD_SIZE) * shape.window
        return activations + (2 * scores if shape.attention_layers else 0)  # before the softmax, and after it

    def largest_batch(self) -> tuple[int, int]:
        return 32, 512
