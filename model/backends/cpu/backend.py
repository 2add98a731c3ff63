"""The CPU backend: all layers are one program of compiled kernels, and the head and the sampler one each."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rwkv7.kernels.batch import NONE, Batch, Capacity
from rwkv7.kernels.copy_slots import copy_slots_reference
from rwkv7.kernels.cpu import sample as sampler
from rwkv7.kernels.cpu.buffers import Arena, activations
from rwkv7.kernels.cpu.copy_rows import copy_rows
from rwkv7.kernels.cpu.matmul import multiply
from rwkv7.kernels.cpu.norm import WIDTH_MULTIPLE, Sequences, layer_norm
from rwkv7.kernels.cpu.panels import Panels, pack_panels
from rwkv7.kernels.cpu.program import Program, Stage
from rwkv7.kernels.cpu.quantize_inputs import rounding_buffer
from rwkv7.kernels.cpu.target import TARGET
from rwkv7.kernels.cpu.threads import thread_pool
from rwkv7.kernels.cpu.verify import keep_rows
from rwkv7.kernels.cpu.wkv import HEAD_SIZES
from rwkv7.kernels.row_log import RowLog, Rows
from rwkv7.kernels.sample import SamplerState
from rwkv7.model.backends.base import Backend, Size, Workspace
from rwkv7.model.backends.cpu.cores import torch_on_this_thread_only, usable_cores
from rwkv7.model.backends.cpu.layer import CompiledLayer, LayerBuffers, LogArrays
from rwkv7.model.backends.cpu.loading import Packer, as_arrays, embedding_stages
from rwkv7.model.formats.base import Linear, Matrix
from rwkv7.model.layers.base import Layer
from rwkv7.model.network import Network
from rwkv7.model.reader import WeightReader
from rwkv7.model.state import StatePool
from rwkv7.weights.errors import brief
from rwkv7.weights.shape import ModelShape

_PRODUCTS_PER_THREAD = 2**22  # of a weight and an input. Fewer take less time than waking a thread does.
_PRODUCTS_PER_LOGIT = 100  # that take about as long as sampling does


class _BoundProgram:
    """A program on a caller's tensors. It is built again only if they move, which an engine's never do."""

    def __init__(self) -> None:
        self._built: tuple[object, Program] | None = None

    def on(self, stages: Callable[..., Sequence[Stage]], *arguments: Tensor | int) -> Program:
        key = [(each.data_ptr(), each.stride()) if isinstance(each, Tensor) else each for each in arguments]
        built = self._built
        if built is None or built[0] != key:
            arrays = [_whole_rows(each) if isinstance(each, Tensor) else each for each in arguments]
            self._built = built = key, Program(stages(*arrays))
        return built[1]


def _whole_rows(tensor: Tensor) -> NDArray[Any]:
    """Return the tensor's memory, with the padding that follows each row."""
    shape = (len(tensor), tensor.stride(0)) if tensor.ndim == 2 else tensor.shape
    return tensor.as_strided(shape, tensor.stride()).numpy()


@dataclass(frozen=True)
class CpuBackend(Backend):
    threads: int = field(default_factory=usable_cores)
    _arena: Arena = field(default_factory=Arena, compare=False, repr=False)
    _sampling: _BoundProgram = field(default_factory=_BoundProgram, compare=False, repr=False)
    _round_sampling: _BoundProgram = field(default_factory=_BoundProgram, compare=False, repr=False)

    name = TARGET.name
    activation_dtype = torch.float32
    copy_slots = staticmethod(copy_slots_reference)

    @staticmethod
    def missing_in(shape: ModelShape) -> str | None:
        """Return what the kernels need and this model or this machine lacks."""
        if shape.width % WIDTH_MULTIPLE:
            return f"a width that is a multiple of {WIDTH_MULTIPLE}"
        if shape.head_size not in HEAD_SIZES:
            return f"a head size among {HEAD_SIZES}"
        try:
            thread_pool()  # the first code to be compiled and linked
        except Exception as error:  # noqa: BLE001  (Numba, LLVM and the system each raise their own)
            return f"a Numba that can compile here ({brief(error)})"
        return None

    def serving(self) -> contextlib.AbstractContextManager[object]:
        return torch_on_this_thread_only()

    def threads_for(self, products: int) -> int:
        return min(products // _PRODUCTS_PER_THREAD + 1, self.threads)

    def load_layer(self, reader: WeightReader, index: int) -> Layer:
        return cast(Layer, Packer(reader, self._arena).layer(index))

    def load_attention_layer(self, reader: WeightReader, index: int) -> Layer:
        return cast(Layer, Packer(reader, self._arena).attention_layer(index))

    def linear(self, matrix: Matrix) -> Linear:
        return _PackedLinear(pack_panels(as_arrays(matrix), self._arena), self)

    def workspace(
        self, network: Network, pool: StatePool, capacity: Capacity, residuals: Mapping[int, Tensor]
    ) -> Workspace:
        return _Workspace(self, network, pool, capacity.rows, residuals)

    def workspace_bytes(self, shape: ModelShape, rows: int) -> int:
        return LayerBuffers(shape, rows).nbytes  # zeros take no memory until they are written

    def largest_batch(self) -> tuple[int, int]:
        return 32, 512

    def capture(self, run: Callable[[Size], None], sizes: Sequence[Size]) -> Callable[[Size], None]:
        if sizes:
            run(sizes[0])  # which compiles it for all sizes
        return run

    def sample(self, logits: Tensor, vocab: int, slots: Tensor, state: SamplerState, out: Tensor) -> None:
        program = self._sampling.on(_sampling_stages, logits, vocab, slots, out, *state)
        program.run(len(logits), self._sampling_threads(len(logits), vocab))

    def sample_round(self, logits: Tensor, vocab: int, rows: Rows, state: SamplerState, out: Tensor) -> None:
        tables = rows.tokens, rows.slots, rows.last_rows, rows.kept
        program = self._round_sampling.on(_round_sampling_stages, logits, vocab, *tables, out, *state)
        program.run(len(logits), self._sampling_threads(len(logits), vocab))

    def _sampling_threads(self, rows: int, vocab: int) -> int:
        return min(rows, self.threads_for(rows * vocab * _PRODUCTS_PER_LOGIT))


def _sampling_stages(logits: Any, vocab: int, slots: Any, out: Any, *state: Any) -> list[Stage]:
    return [[sampler.sample(logits, vocab, slots, sampler.SamplerArrays(*state), out)]]


def _round_sampling_stages(
    logits: Any, vocab: int, tokens: Any, slots: Any, last_rows: Any, kept: Any, out: Any, *state: Any
) -> list[Stage]:
    rows = {"tokens": tokens, "slots": slots, "last_rows": last_rows, "kept": kept}
    return [[sampler.sample_round(logits, vocab, rows, sampler.SamplerArrays(*state), out)]]


class _PackedLinear(NamedTuple):
    panels: Panels
    backend: CpuBackend

    def multiply(self, x: Tensor) -> Tensor:
        (outputs, inputs), rows = self.panels.shape, len(x)
        out = activations(rows, outputs)
        program = Program(multiply(x.contiguous().numpy(), self.panels, out, rounding_buffer(rows, inputs)))
        program.run(rows, self.backend.threads_for(rows * outputs * inputs))
        return torch.from_numpy(out[:, :outputs])


class _Workspace:
    def __init__(
        self, backend: CpuBackend, network: Network, pool: StatePool, rows: int, residuals: Mapping[int, Tensor]
    ) -> None:
        shape = network.shape
        self._backend, self._network, self._sampled = backend, network, pool.sampled.numpy()
        self._pool, self._residuals = pool, residuals
        self._head_weights = shape.vocab * shape.width
        self._layer_weights = shape.parameters - 2 * self._head_weights
        self._act, self._sequences = LayerBuffers(shape, rows), Sequences(*np.zeros((3, rows), np.int32))
        self.x = torch.from_numpy(self._act.x[:, : shape.width])
        self._tokens = np.zeros(rows, np.int32)
        self._body = Program(self._body_stages())
        self._verify, self._keep = _BoundProgram(), _BoundProgram()
        self._heads: defaultdict[int, _BoundProgram] = defaultdict(_BoundProgram)  # by the address of their logits

    def forward(self, batch: Batch) -> None:
        self._run_layers(self._body, batch)

    def verify(self, rows: Rows, log: RowLog) -> None:
        program = self._verify.on(self._verifying_stages, *log)
        if rows.slots[0] != NONE:  # a pass without sequences only compiles
            self._run_layers(program, rows.batch())

    def keep(self, rows: Rows, log: RowLog) -> None:
        program, count = self._keep.on(self._keeping_stages, rows.kept, *log), len(rows.kept)
        if rows.slots[0] != NONE:
            program.run(count, self._backend.threads_for(count * self._layer_weights))

    def predict(self, rows: Tensor, logits: Tensor) -> None:
        program = self._heads[logits.data_ptr()].on(self._head_stages, rows, logits)
        program.run(len(rows), self._backend.threads_for(len(rows) * self._head_weights))

    def _run_layers(self, program: Program, batch: Batch) -> None:
        tokens, slots, rows = batch.tokens.numpy(), batch.slots.numpy(), len(batch.tokens)
        self._tokens[:rows] = np.where(tokens < 0, self._sampled[slots], tokens)  # which checks the slots' range too
        if self._tokens[:rows].max() >= self._network.shape.vocab:
            raise IndexError("a token is outside the vocabulary")
        self._sequences.slots[:rows] = slots
        self._sequences.last_rows[:rows] = batch.last_rows.numpy()
        if self._backend.state_dtype == torch.float16 or self._network.shape.attention_layers:
            self._sequences.ends[: len(batch.decode_ends)] = batch.decode_ends.numpy()
            self._sequences.ends[(batch.chunk_rows + batch.chunk_sizes - 1).numpy()] = batch.chunk_ends.numpy()
        program.run(rows, self._backend.threads_for(rows * self._layer_weights))

    def _body_stages(self, log: LogArrays | None = None) -> list[Stage]:
        stages = embedding_stages(self._network.embedding, self._tokens, self._act.x)
        for index, layer in enumerate(cast(Sequence[CompiledLayer], self._network.layers)):
            stages += layer.stages(self._act, self._pool, self._sequences, log)
            if index in self._residuals:
                stages.append([copy_rows(self._act.x, self._residuals[index].numpy())])
        return stages

    def _verifying_stages(self, *log: Any) -> list[Stage]:
        return self._body_stages(LogArrays(*log))

    def _keeping_stages(self, kept: Any, shift_log: Any, log: Any) -> list[Stage]:
        shifts, wkv = self._pool.tensors["shifts"].numpy(), self._pool.tensors["wkv"].numpy()
        return [[keep_rows(shifts, wkv, shift_log, log, self._sequences, kept)]]

    def _head_stages(self, rows: Any, logits: Any) -> list[Stage]:
        act, head = self._act, cast(_PackedLinear, self._network.head)
        norm = torch.stack(tuple(self._network.final_norm)).numpy()
        return [[layer_norm(act.x, rows, norm, act.y)], *multiply(act.y, head.panels, logits, act.rounded[0])]
