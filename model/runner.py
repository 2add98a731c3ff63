"""Running a network over packed batches of tokens."""

import logging
import time
from bisect import bisect_left
from collections.abc import Iterator, Sequence

import torch

from rwkv7.kernels import ops
from rwkv7.kernels.batch import NONE, Capacity, pack
from rwkv7.kernels.feed import Feed
from rwkv7.kernels.multiply import multiply
from rwkv7.kernels.norm import layer_norm_plain
from rwkv7.kernels.tiled import Tiled
from rwkv7.model import buckets
from rwkv7.model.graphs import Graphs
from rwkv7.model.lone_step import LoneStep
from rwkv7.model.network import Network
from rwkv7.model.state import StatePool
from rwkv7.model.transfer import double_buffer
from rwkv7.model.workspace import FEW_STEPS, Workspace, round_up

log = logging.getLogger(__name__)

_PROGRESS_SECONDS = 5


class Runner:
    """Advances states in `pool`. On a GPU its calls only queue work.

    Attributes:
        capacity: The largest batch. Its `steps` also bounds the sequences that predict.
        logits: fp32, a row for each feed of the last batch that asked to `predict`, in their order.
        logit_slots: The slot of each such row, and NONE after them.
        logit_sizes: The numbers of rows that `forward` may return.
        row_sizes: The numbers of tokens that a batch with prompts is padded to. Without graphs there are none.
        last_rows: Where each feed of the last batch ends, for `logits_at`.
    """

    def __init__(self, network: Network, pool: StatePool, sequences: int, rows: int, capture: bool = True) -> None:
        shape, placement = network.shape, network.placement
        device, card = placement.device, placement.card
        self.network, self.pool = network, pool
        self.capacity = buckets.capacity_with_prompts(rows, sequences)
        self.logit_sizes = buckets.ladder(sequences) if card else list(range(1, sequences + 1))
        self.last_rows: list[int] = []
        self._capacities = buckets.capacities(self.capacity) if card else []
        self.row_sizes = sorted({capacity.rows for capacity in self._capacities if capacity.prompts})

        self._workspace = workspace = Workspace(shape, placement, self.capacity)
        self._ops = (
            ops.fused(card, workspace.splits, workspace.chunk_scratch(), workspace.widened) if card else ops.PLAIN
        )
        lone = placement.tiles and placement.state_dtype == torch.float32
        self._lone_step = LoneStep(network.blocks, pool.layers) if lone else None
        self.logits = torch.zeros(sequences, round_up(shape.vocab, 16), device=device)[:, : shape.vocab]

        # One upload carries the rows that predict, their slots, and the batch.
        self._front = front = round_up(sequences, 4)
        self._tables = torch.full((2 * front + self.capacity.size,), NONE, dtype=torch.int32, device=device)
        self._staging = double_buffer(len(self._tables), device)
        self._logit_rows, self.logit_slots, self._batch = self._tables.tensor_split([front, 2 * front])
        self._logit_rows.zero_()

        self._body, self._head = Graphs(self._run_body), Graphs(self._run_head)
        if capture and card and placement.on_gpu:
            self._body.capture(_with_progress(self._capacities))
            self._head.capture(self.logit_sizes)

    def forward(self, feeds: Sequence[Feed]) -> int:
        """Read the feeds, no two into one slot. Returns how many rows of `logits` it wrote, padding included."""
        capacity = self._capacity_for(Capacity.needed_for(feeds))
        staging = next(self._staging)
        tables, front = staging.wait(), self._front
        self.last_rows = pack(feeds, capacity, tables[2 * front :])
        rows = [row for row, feed in zip(self.last_rows, feeds, strict=True) if feed.predict]
        tables[:front], tables[front : 2 * front] = 0, NONE
        tables[: len(rows)] = rows
        tables[front : front + len(rows)] = [feed.slot for feed in feeds if feed.predict]
        staging.upload(self._tables[: 2 * front + capacity.size])

        self._body(capacity)
        if not rows:
            return 0
        size = self.logit_sizes[bisect_left(self.logit_sizes, len(rows))]
        self._head(size)
        return size

    def logits_at(self, rows: slice) -> torch.Tensor:
        """The logits after any tokens of the last batch, in a new tensor."""
        x, head = self._workspace.x[rows], self.network.head.weight
        normed = layer_norm_plain(x, self.network.final_norm).to(x.dtype)
        return head.multiply(normed) if isinstance(head, Tiled) else multiply(normed, head)

    def _capacity_for(self, needed: Capacity) -> Capacity:
        """The twins take a batch as it is, and the kernels in the smallest graph that holds it."""
        if not self.capacity.holds(needed):
            raise ValueError(f"a batch of {needed} exceeds the runner's {self.capacity}")
        first = bisect_left(self._capacities, needed.rows, key=lambda capacity: capacity.rows)
        return next((capacity for capacity in self._capacities[first:] if capacity.holds(needed)), needed)

    def _run_body(self, capacity: Capacity) -> None:
        batch, card, workspace = capacity.view(self._batch), self.network.placement.card, self._workspace
        layers = zip(self.network.blocks, self.pool.layers, strict=True)
        self._ops.embed(self.network.embedding, self.pool.sampled, batch, workspace.x[: capacity.rows])
        if card and capacity.rows <= FEW_STEPS and not capacity.prompts:
            act = workspace.few_activations(capacity.rows)
            next_projections = [*(block.projection for block in self.network.blocks[1:]), self.network.head]
            for (block, state), following in zip(layers, next_projections, strict=True):
                block.step_few(card, workspace.splits, batch, state, act, following.weight)
        elif capacity.rows == 1 and self._lone_step:
            self._lone_step.run(workspace.x[0], int(batch.slots))
        else:
            act = workspace.activations(capacity.rows)
            for block, state in layers:
                block.forward(self._ops, batch, state, act)

    def _run_head(self, rows: int) -> None:
        normed = self._workspace.activations(rows).mixed
        self._ops.norm_rows(self._workspace.x, self._logit_rows[:rows], self.network.final_norm, normed[0])
        self._ops.project(normed, self.network.head, self.logits[:rows])


def _with_progress(capacities: Sequence[Capacity]) -> Iterator[Capacity]:
    reported = time.monotonic()
    for done, capacity in enumerate(capacities):
        if time.monotonic() - reported > _PROGRESS_SECONDS:
            log.info("Compiling kernels and capturing graphs: %d of %d batch sizes", done, len(capacities))
            reported = time.monotonic()
        yield capacity
