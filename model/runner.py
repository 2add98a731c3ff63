"""Running a network over packed batches of tokens."""

from bisect import bisect_left
from collections.abc import Callable, Sequence

import torch

from rwkv7.kernels.batch import NONE, Capacity, pack
from rwkv7.kernels.norm.layer_norm import layer_norm_reference
from rwkv7.kernels.sequence_feed import Feed
from rwkv7.model.network import Network
from rwkv7.model.reader import round_up
from rwkv7.model.state import StatePool
from rwkv7.model.transfer import double_buffer

_LOGIT_ALIGNMENT = 32  # so that kernels can read and write whole vectors


class Runner:
    """Packs feeds into a batch, and takes it through the network. On an asynchronous backend that only queues work.

    Attributes:
        capacity: The largest batch. Its `decodes` also bounds the sequences that predict.
        logits: fp32, a row for each feed of the last batch that asked to `predict`, in their order.
        logit_slots: The slot of each such row, and NONE after them.
        logit_sizes: The numbers of rows that `forward` may return.
        row_sizes: The numbers of tokens that a batch with prefills is padded to, if the backend pads.
        last_rows: Where each feed of the last batch ends, for `logits_at`.
        residuals: For each layer in `taps`, x as it left that layer in the last pass: (rows, width).
        workspace: Its `x` is what left the last layer.
    """

    def __init__(
        self,
        network: Network,
        pool: StatePool,
        sequences: int,
        rows: int,
        capture: bool = True,
        taps: Sequence[int] = (),
    ) -> None:
        backend, device, vocab = network.backend, network.backend.device, network.shape.vocab
        self.network, self.pool = network, pool
        self.capacity = Capacity.with_prefills(rows, sequences)
        self._capacities = backend.capacities(self.capacity)
        self.row_sizes = sorted({capacity.rows for capacity in self._capacities if capacity.prefills})
        self.logit_sizes = backend.logit_sizes(sequences)
        self.last_rows: list[int] = []
        width, dtype = network.shape.width, backend.activation_dtype
        self.residuals = {layer: torch.zeros(rows, width, dtype=dtype, device=device) for layer in taps}
        self.workspace = backend.workspace(network, pool, self.capacity, self.residuals)
        self.logits = torch.zeros(sequences, round_up(vocab, _LOGIT_ALIGNMENT), device=device)[:, :vocab]

        # One upload carries three tables: the rows that predict, their slots, and the batch.
        self._table_starts = [round_up(sequences, 4), 2 * round_up(sequences, 4)]
        self._tables = torch.full((self._table_starts[1] + self.capacity.size,), NONE, dtype=torch.int32, device=device)
        self._staging = double_buffer(len(self._tables), device)
        self._logit_rows, self.logit_slots, self._batch = self._tables.tensor_split(self._table_starts)
        self._logit_rows.zero_()

        self._body: Callable[[Capacity], None] = self._run_body
        self._head: Callable[[int], None] = self._run_head
        if capture:
            self._body = backend.capture(self._run_body, self._capacities)
            self._head = backend.capture(self._run_head, self.logit_sizes)

    def forward(self, feeds: Sequence[Feed]) -> int:
        """Read the feeds, no two into one slot. Returns how many rows of `logits` it wrote, padding included."""
        capacity = self._capacity_for(Capacity.needed_for(feeds))
        predicting = self._upload(feeds, capacity)
        self._body(capacity)
        self.pool.lengthen(feeds)
        if not predicting:
            return 0
        size = self.logit_sizes[bisect_left(self.logit_sizes, predicting)]
        self._head(size)
        return size

    def logits_at(self, rows: slice | torch.Tensor) -> torch.Tensor:
        """Return the logits after any tokens of the last batch, in a new tensor."""
        return self.network.logits(self.workspace.x[rows])

    def hidden_at(self, rows: slice) -> torch.Tensor:
        """Return the fp32 vectors that the head reads after any tokens of the last batch, in a new tensor."""
        return layer_norm_reference(self.workspace.x[rows], self.network.final_norm).float()

    def _capacity_for(self, needed: Capacity) -> Capacity:
        """Return the smallest of the backend's sizes that holds the batch, or the batch's own if there are none."""
        if not self.capacity.holds(needed):
            raise ValueError(f"a batch of {needed} exceeds the runner's {self.capacity}")
        first = bisect_left(self._capacities, needed.rows, key=lambda capacity: capacity.rows)
        return next((capacity for capacity in self._capacities[first:] if capacity.holds(needed)), needed)

    def _upload(self, feeds: Sequence[Feed], capacity: Capacity) -> int:
        """Send the batch's tables to the device, and return how many feeds predict."""
        staging = next(self._staging)
        tables, (slots_start, batch_start) = staging.wait(), self._table_starts
        self.last_rows = pack(feeds, capacity, tables[batch_start:])
        self.pool.deferred.prepare(capacity, tables[batch_start:])
        rows = [row for row, feed in zip(self.last_rows, feeds, strict=True) if feed.predict]
        tables[:slots_start] = 0
        tables[: len(rows)] = rows
        tables[slots_start:batch_start] = NONE
        tables[slots_start : slots_start + len(rows)] = [feed.slot for feed in feeds if feed.predict]
        staging.upload(self._tables[: batch_start + capacity.size])
        return len(rows)

    def _run_body(self, capacity: Capacity) -> None:
        self.workspace.forward(capacity.view(self._batch))

    def _run_head(self, rows: int) -> None:
        self.workspace.predict(self._logit_rows[:rows], self.logits[:rows])
