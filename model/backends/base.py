"""What the loader, the runner and the sampler ask of a backend."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol, TypeVar

import torch

from rwkv7.kernels.batch import Batch, Capacity
from rwkv7.kernels.row_log import RowLog, Rows
from rwkv7.kernels.sample import SamplerState
from rwkv7.model.formats.base import Format, Linear, Matrix
from rwkv7.model.layers.attention import AttentionLayer
from rwkv7.model.layers.base import Layer
from rwkv7.model.layers.rwkv7 import Rwkv7Layer
from rwkv7.model.network import Network
from rwkv7.model.reader import WeightReader
from rwkv7.model.state import StateLayout, StatePool
from rwkv7.weights.shape import ModelShape

Size = TypeVar("Size")


class Workspace(Protocol):
    """A backend's buffers for one network and one pool, and the passes through them."""

    x: torch.Tensor  # the residual stream after the last pass: (rows, width)

    def forward(self, batch: Batch) -> None:
        """Take a batch through the embedding and all layers."""

    def verify(self, rows: Rows, log: RowLog) -> None:
        """Do the same for a verifying pass, which writes the log and leaves the states alone."""

    def keep(self, rows: Rows, log: RowLog) -> None:
        """Advance the states by the kept rows of that pass."""

    def predict(self, rows: torch.Tensor, logits: torch.Tensor) -> None:
        """Write the logits that follow these rows of x."""


@dataclass(frozen=True)
class Backend(ABC):
    """Where a model runs, in which precision, and on which kernels."""

    device: torch.device
    format: Format
    state_dtype: torch.dtype  # of the WKV state

    name: ClassVar[str]
    activation_dtype: ClassVar[torch.dtype]
    is_asynchronous: ClassVar[bool] = False  # whether a pass only queues work, so that the next can be planned
    most_verified_rows: ClassVar[int] = 16  # in a verifying pass: with more, arithmetic costs what guesses save

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def current(self) -> contextlib.AbstractContextManager[object]:
        """Make the device this thread's current one. Triton and CUDA graphs use that, not their tensors' device."""
        return torch.cuda.device(self.device) if self.on_gpu else contextlib.nullcontext()

    def serving(self) -> contextlib.AbstractContextManager[object]:
        """Set up this thread to run passes."""
        return self.current()

    def fallback(self) -> "Backend | None":
        """Return the backend that this one is compared with at start-up, and gives way to if they differ."""
        return None

    # Loading

    def arrange(self, matrix: Matrix) -> Matrix:
        """Return a large matrix in the layout that the kernels read."""
        return matrix

    def weight_bytes(self, shape: ModelShape) -> int:
        return self.format.weight_bytes(shape)

    def load_layer(self, reader: WeightReader, index: int) -> Layer:
        return Rwkv7Layer.load(reader, index)

    def load_attention_layer(self, reader: WeightReader, index: int) -> Layer:
        return AttentionLayer.load(reader, index)

    def linear(self, matrix: Matrix) -> Linear:
        """Return the quickest way to multiply by a matrix outside the layers."""
        return matrix

    def state_layout(self, shape: ModelShape) -> StateLayout:
        recurrent = Rwkv7Layer.state_tensors(shape, self.activation_dtype, self.state_dtype)
        return StateLayout(recurrent + AttentionLayer.state_tensors(shape, self.format.dense_dtype))

    def logged_slots(self, sequences: int) -> int:
        """Return how many of the slots for running sequences would use a log of deferred updates: all or none."""
        return 0

    @abstractmethod
    def workspace(
        self, network: Network, pool: StatePool, capacity: Capacity, residuals: Mapping[int, torch.Tensor]
    ) -> Workspace:
        """Return a workspace whose passes also fill the `residuals`, as `Network.forward` does."""

    @abstractmethod
    def workspace_bytes(self, shape: ModelShape, rows: int) -> int: ...

    # Batch sizes

    @abstractmethod
    def largest_batch(self) -> tuple[int, int]:
        """Return the numbers of sequences and of tokens past which a batch gains no more speed."""

    def capacities(self, largest: Capacity) -> list[Capacity]:
        """Return the sizes that batches are padded to, cheapest first. With none, each batch runs as it is."""
        return []

    def logit_sizes(self, sequences: int) -> list[int]:
        """Return the numbers of rows that the head and the sampler run with."""
        return list(range(1, sequences + 1))

    def verified_sizes(self, most: int) -> list[int]:
        """Return the numbers of rows that a verifying pass runs with."""
        return list(range(1, most + 1))

    def capture(self, run: Callable[[Size], None], sizes: Sequence[Size]) -> Callable[[Size], None]:
        """Return a quicker way to call `run` with any of the sizes, if the backend has one."""
        return run

    # Operations outside the network

    @abstractmethod
    def copy_slots(self, pool: torch.Tensor, pairs: torch.Tensor) -> None:
        """See `kernels/copy_slots.py`."""

    @abstractmethod
    def sample(
        self, logits: torch.Tensor, vocab: int, slots: torch.Tensor, state: SamplerState, out: torch.Tensor
    ) -> None:
        """See `kernels/sample.py`."""

    @abstractmethod
    def sample_round(
        self, logits: torch.Tensor, vocab: int, rows: Rows, state: SamplerState, out: torch.Tensor
    ) -> None:
        """See `kernels/sample_round.py`."""
