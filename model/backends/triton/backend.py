"""The Triton backend, and its choice of operations for each size of batch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import cast

import torch

from rwkv7.kernels.batch import Batch, Capacity
from rwkv7.kernels.copy_slots import copy_slots
from rwkv7.kernels.gpu import Gpu
from rwkv7.kernels.matmul.stacked_weights import ProjectionPart
from rwkv7.kernels.norm.layer_norm import norm_rows
from rwkv7.kernels.quant.eight_bit import FP8
from rwkv7.kernels.row_log import RowLog, Rows, keep_rows
from rwkv7.kernels.sample import sample
from rwkv7.kernels.sample_round import sample_round
from rwkv7.model.backends.base import Backend, Size, Workspace
from rwkv7.model.backends.reference import ReferenceBackend
from rwkv7.model.backends.triton import buckets
from rwkv7.model.backends.triton.buffers import MOST_FUSED_ROWS, Buffers
from rwkv7.model.backends.triton.graphs import capture_graphs
from rwkv7.model.backends.triton.operations import Fp8Operations, FusedOperations, Int8Operations, TritonOperations
from rwkv7.model.backends.triton.verify import VerifyingOperations
from rwkv7.model.deferred_updates import FEWEST_DECODES
from rwkv7.model.formats.base import LaunchContext, Matrix
from rwkv7.model.layers.attention import AttentionLayer
from rwkv7.model.layers.rwkv7 import Rwkv7Layer
from rwkv7.model.network import Network
from rwkv7.model.operations import Operations
from rwkv7.model.state import StatePool
from rwkv7.weights.shape import ModelShape

_OPERATIONS = {None: TritonOperations, torch.int8: Int8Operations, FP8: Fp8Operations}  # by the products' inputs
# Each fused decode reads the weights for itself. With longer rows of them, only a lone decode gains by fusing.
_MOST_REREAD_ROW_BYTES = 3072


@dataclass(frozen=True)
class TritonBackend(Backend):
    gpu: Gpu

    name = "Triton"
    activation_dtype = torch.float16
    is_asynchronous = True
    most_verified_rows = 48
    copy_slots = staticmethod(copy_slots)
    sample = staticmethod(sample)
    sample_round = staticmethod(sample_round)

    def fallback(self) -> Backend:
        return ReferenceBackend(self.device, self.format, self.state_dtype)

    def arrange(self, matrix: Matrix) -> Matrix:
        return matrix.for_triton()

    def weight_bytes(self, shape: ModelShape) -> int:
        return self.format.triton_bytes(shape)

    def logged_slots(self, sequences: int) -> int:
        return sequences if sequences >= FEWEST_DECODES and self.state_dtype == torch.float16 else 0

    def workspace(
        self, network: Network, pool: StatePool, capacity: Capacity, residuals: Mapping[int, torch.Tensor]
    ) -> Workspace:
        return TritonWorkspace(network, pool, capacity, residuals, self.gpu)

    def workspace_bytes(self, shape: ModelShape, rows: int) -> int:
        return Buffers(shape, self.format, Capacity.with_prefills(rows, 0), torch.device("meta"), self.gpu).nbytes

    def largest_batch(self) -> tuple[int, int]:
        chosen_to_save_memory = self.format.is_quantized and not self.format.input_dtype
        return 1024, 4096 if chosen_to_save_memory else 8192

    def capacities(self, largest: Capacity) -> list[Capacity]:
        return buckets.capacities(largest)

    def logit_sizes(self, sequences: int) -> list[int]:
        return buckets.ladder(sequences)

    def verified_sizes(self, most: int) -> list[int]:
        return [size for size in buckets.ladder(most) if size > MOST_FUSED_ROWS or size == most]

    def capture(self, run: Callable[[Size], None], sizes: Sequence[Size]) -> Callable[[Size], None]:
        return capture_graphs(run, sizes) if self.on_gpu else run  # Triton's interpreter has no graphs


class TritonWorkspace:
    def __init__(
        self, network: Network, pool: StatePool, capacity: Capacity, residuals: Mapping[int, torch.Tensor], gpu: Gpu
    ) -> None:
        self._pool, self._residuals = pool, residuals
        self._network, self._sampled, self._head = network, pool.sampled, cast(Matrix, network.head)
        self._deferred = pool.deferred
        self._states = [layer.state(pool) for layer in network.layers]
        self._buffers = Buffers(network.shape, network.backend.format, capacity, network.backend.device, gpu)
        side_stream = torch.cuda.Stream(network.backend.device) if network.backend.on_gpu else None
        self._context = LaunchContext(gpu, self._buffers.split_k, self._buffers.converted, side_stream)
        later_layers = cast(Sequence[Rwkv7Layer | AttentionLayer], network.layers[1:])
        self._next_matrices = [*(layer.time_mix.projections[0].weight for layer in later_layers), self._head]
        self.x = self._buffers.x

    def forward(self, batch: Batch) -> None:
        self._network.forward(self._operations(batch), self._states, self._residuals)

    def verify(self, rows: Rows, log: RowLog) -> None:
        states = [layer.logged_state(self._pool, log) for layer in self._network.layers]
        ops = VerifyingOperations(self._context, self._buffers, rows, self._sampled)
        self._network.forward(ops, states, self._residuals)

    def keep(self, rows: Rows, log: RowLog) -> None:
        keep_rows(self._pool.tensors["shifts"], self._pool.tensors["wkv"], log, rows)

    def predict(self, rows: torch.Tensor, logits: torch.Tensor) -> None:
        normed = self._buffers.activations(len(rows)).mixed
        norm_rows(self._context.gpu, self.x, rows, self._network.final_norm, normed[0])
        self._head.project(self._context, normed, (ProjectionPart(self._network.shape.vocab),), logits)

    def _operations(self, batch: Batch) -> Operations:
        rows, arguments = len(batch.tokens), (self._context, self._buffers, batch, self._sampled)
        if self._fuses(rows) and not len(batch.prefill_slots):
            return FusedOperations(*arguments, self._next_matrices)
        logs = self._deferred.layer_logs if self._deferred.defers(len(batch.decode_ends)) else ()
        return _OPERATIONS[self._network.backend.format.input_dtype_for(rows)](*arguments, logs)

    def _fuses(self, decodes: int) -> bool:
        row_bytes = self._network.shape.width * self._network.backend.format.bytes_per_weight
        return decodes <= (MOST_FUSED_ROWS if row_bytes <= _MOST_REREAD_ROW_BYTES else 1)
