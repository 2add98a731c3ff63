"""Running a drafter behind a model: which rows it reads, and for which sequences it guesses."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rwkv7.kernels.attention.common import Ring
from rwkv7.kernels.batch import CHUNK, NONE, Capacity, pack
from rwkv7.kernels.row_log import Rows
from rwkv7.kernels.sequence_feed import SAMPLED, Feed
from rwkv7.model.backends.base import Backend
from rwkv7.model.drafter.block import Activations, DrafterBlock, DrafterState
from rwkv7.model.drafter.operations import choose_operations
from rwkv7.model.drafter.weights import DrafterWeights, drafter_format
from rwkv7.model.runner import Runner
from rwkv7.model.state import StateLayout, StateTensor
from rwkv7.model.transfer import to_device
from rwkv7.weights.checkpoint import Checkpoint
from rwkv7.weights.drafter import DEPTHS, DrafterSource

TRAINED_GUESSES = 3
_MOST_ROWS, _MOST_SEQUENCES = 256, 32  # of one batch. More are read in several.
_SCRATCH_BYTES = 2**25  # features, split sums, logits and graphs


class Span(NamedTuple):
    """Consecutive rows of one sequence in the model's last pass."""

    slot: int
    position: int  # of the first
    row: int
    next_tokens: Sequence[int]  # the token after each row. The last may be SAMPLED.


class Drafter:
    """Guesses the tokens after a sequence's latest one, and leaves them on the device. It only queues work.

    Its state is the pool's `extra`. A sequence may begin at any position and skip any: what the drafter has not read
    only makes its guesses worse.

    Attributes:
        window: How many of a sequence's last positions a guess attends to. One more has a part in its token shift.
        logits: Those of the last guess, with a column for each token of the source's vocabulary.
    """

    def __init__(
        self, source: DrafterSource, model: Checkpoint, runner: Runner, drafts: Tensor, capture: bool = True
    ) -> None:
        """The runner has the source's taps. A slot's guesses are written to its row of `drafts`."""
        network, backend = runner.network, runner.network.backend
        self.window, self._runner, self._drafts = source.config.window, runner, drafts
        self._residuals = [runner.residuals[layer] for layer in source.taps]
        ops = choose_operations(backend, source)
        weights = DrafterWeights.load(source, model, backend, ops.arrange)
        *ring, shift = runner.pool.extra.values()
        state, sampled = DrafterState(Ring(*ring), shift), runner.pool.sampled
        self._block = DrafterBlock(ops, source, weights, network.embedding, sampled, state, _MOST_ROWS, _MOST_SEQUENCES)
        self.logits = self._block.logits

        self._row_sizes = backend.logit_sizes(_MOST_ROWS)
        self._sequence_sizes = backend.logit_sizes(min(_MOST_SEQUENCES, len(drafts)))
        # One upload carries each row's source and end, each guessing sequence's first row, and the two batches.
        lengths = [_MOST_ROWS, _MOST_ROWS, _MOST_SEQUENCES, _decodes(_MOST_SEQUENCES).size, _mixed(_MOST_ROWS).size]
        *self._starts, size = accumulate(lengths)
        self._tables = sampled.new_empty(size)
        self._sources, self._ends, self._first_rows, self._guessing, self._batch = self._tables.tensor_split(
            self._starts
        )
        self._last_rows = torch.zeros_like(self._first_rows)
        self._read: Callable[[int], None] = self._run_read
        self._draft: Callable[[tuple[int, int]], None] = self._run_draft
        if capture:
            self._upload([], [], _MOST_ROWS, _MOST_SEQUENCES)
            self._read = ops.capture(self._run_read, self._row_sizes)
            self._draft = ops.capture(self._run_draft, [*product(self._sequence_sizes, range(1, TRAINED_GUESSES + 1))])

    def read(self, spans: Sequence[Span], guesses: int) -> None:
        """Follow a plain pass and its sampler, and guess for the spans that end in SAMPLED."""
        for batch in _batches(spans):
            guessing = [index for index, span in enumerate(batch) if guesses and span.next_tokens[-1] == SAMPLED]
            self._run(batch, guessing, guesses)

    def read_round(self, feeds: Sequence[Feed], next_tokens: Tensor, verified: Rows, guesses: int) -> None:
        """Follow a verifying pass over these feeds, and guess for each.

        `next_tokens` has the token after each row. The positions are those of `verified`: the feeds' may be too far on.
        """
        rows = accumulate((len(feed.tokens) for feed in feeds), initial=0)
        spans = [Span(feed.slot, feed.position, row, feed.tokens) for feed, row in zip(feeds, rows, strict=False)]
        for batch in _batches(spans):
            self._run(batch, range(len(batch) if guesses else 0), guesses, (next_tokens, verified))

    def _run(
        self,
        spans: Sequence[Span],
        guessing: Sequence[int],
        guesses: int,
        verified: tuple[Tensor, Rows] | None = None,
    ) -> None:
        rows = _padded(sum(len(span.next_tokens) for span in spans), self._row_sizes)
        sequences = _padded(len(guessing), self._sequence_sizes)
        self._upload(spans, guessing, rows, sequences)
        if verified:
            self._shorten(rows, *verified)
        self._read(rows)
        if guessing:
            first_rows, last_rows = self._first_rows[:sequences], self._last_rows[:sequences]
            torch.index_select(_mixed(rows).view(self._batch).last_rows, 0, first_rows, out=last_rows)
            self._draft((sequences, guesses))

    def _upload(self, spans: Sequence[Span], guessing: Sequence[int], rows: int, sequences: int) -> None:
        tables = np.full(len(self._tables), NONE, np.int32)
        sources, ends, first_rows, guessing_batch, batch = np.split(tables, self._starts)
        sources[:] = 0
        last_rows = pack([Feed(span.slot, span.position, span.next_tokens) for span in spans], _mixed(rows), batch)
        firsts = [last + 1 - len(span.next_tokens) for span, last in zip(spans, last_rows, strict=True)]
        for span, first in zip(spans, firsts, strict=True):
            offsets = np.arange(len(span.next_tokens))
            sources[first + offsets] = span.row + offsets
            ends[first + offsets] = span.position + offsets + 1
        first_rows[:] = 0  # padding goes on from a real row, and stores nothing
        first_rows[: len(guessing)] = [firsts[index] for index in guessing]
        pack([Feed(spans[index].slot, 0, [0]) for index in guessing], _decodes(sequences), guessing_batch)
        self._tables.copy_(to_device(tables, torch.int32, self._tables.device))

    def _shorten(self, rows: int, next_tokens: Tensor, verified: Rows) -> None:
        """Fill in what only the device knows of a round: its tokens, their positions, and where each sequence ends."""
        batch, sources = _mixed(rows).view(self._batch), self._sources[:rows]
        torch.index_select(next_tokens, 0, sources, out=batch.tokens)
        ends = verified.ends.index_select(0, sources)
        self._ends[:rows].clamp_(max=ends)
        batch.decode_ends.clamp_(max=ends[: len(batch.decode_ends)])
        batch.chunk_ends.clamp_(max=ends[batch.chunk_rows] + batch.chunk_sizes - 1)
        before = torch.arange(-1, rows - 1, dtype=torch.int32, device=ends.device)
        batch.last_rows.clamp_(max=before + verified.kept.index_select(0, sources))

    def _run_read(self, rows: int) -> None:
        x, batch = self._runner.workspace.x, _mixed(rows).view(self._batch)
        self._block.read(x, self._residuals, self._sources[:rows], batch, self._ends[:rows])

    def _run_draft(self, size: tuple[int, int]) -> None:
        sequences, guesses = size
        batch = _decodes(sequences).view(self._guessing)
        self._block.draft(self._last_rows[:sequences], self._ends, batch, self._drafts, guesses)


def drafter_state(source: DrafterSource, backend: Backend) -> StateLayout:
    """Return a sequence's ring and token shift. The ring has room for the keys that are written ahead."""
    capacity, dtype = source.config.window + DEPTHS, backend.activation_dtype
    entries = (source.shape.key_heads, capacity, source.shape.head_size)
    keys, values = (StateTensor(name, (), entries, dtype) for name in ("keys", "values"))
    ends, shift = (
        StateTensor("ends", (), (capacity,), torch.int32),
        StateTensor("shift", (), (source.config.width,), dtype),
    )
    return StateLayout((keys, values, ends, shift))


def drafter_bytes(source: DrafterSource, backend: Backend) -> int:
    """Return the memory that a `Drafter` takes, without its states."""
    buffers = Activations.allocate(source, _MOST_ROWS + _MOST_SEQUENCES, backend.activation_dtype, torch.device("meta"))
    weights = int(source.parameters * drafter_format(backend).bytes_per_weight)
    return weights + sum(buffer.nbytes for buffer in buffers) + _SCRATCH_BYTES


def _batches(spans: Sequence[Span]) -> Iterator[list[Span]]:
    """Group the spans into batches. One that is too long for any is cut, so that its parts are in different ones."""
    batch: list[Span] = []
    for slot, position, row, tokens in spans:
        for first in range(0, len(tokens), _MOST_ROWS):
            part = Span(slot, position + first, row + first, tokens[first : first + _MOST_ROWS])
            rows = sum(len(span.next_tokens) for span in (*batch, part))
            if rows > _MOST_ROWS or len(batch) == _MOST_SEQUENCES:
                yield batch
                batch = []
            batch.append(part)
    if batch:
        yield batch


def _mixed(rows: int) -> Capacity:
    """Return room for any spans of so many rows."""
    prefills = min(rows // 2, _MOST_SEQUENCES)
    return Capacity(rows, min(rows, _MOST_SEQUENCES), prefills, chunks=rows // CHUNK + prefills)


def _decodes(sequences: int) -> Capacity:
    return Capacity(sequences, sequences, 0, 0)


def _padded(size: int, sizes: Sequence[int]) -> int:
    return sizes[bisect_left(sizes, size)]
