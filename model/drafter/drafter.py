"""Running a drafter behind a model: which rows it reads, and for which sequences it guesses."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, product
from typing import NamedTuple

import numpy as np
import torch

from rwkv7.kernels.attention.common import Ring
from rwkv7.kernels.batch import CHUNK, NONE, Capacity, pack
from rwkv7.kernels.drafter.follow_round import Origins
from rwkv7.kernels.sequence_feed import MOST_DRAFTS, SAMPLED, Feed
from rwkv7.model.backends.base import Backend
from rwkv7.model.drafter.block import Activations, DrafterBlock, DrafterState
from rwkv7.model.drafter.operations import choose_operations
from rwkv7.model.drafter.weights import DrafterWeights, drafter_format
from rwkv7.model.runner import Runner
from rwkv7.model.state import StateLayout, StateTensor
from rwkv7.model.transfer import to_device
from rwkv7.model.verifier import Verifier
from rwkv7.weights.checkpoint import Checkpoint
from rwkv7.weights.drafter import DEPTHS, DrafterSource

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
        self, source: DrafterSource, model: Checkpoint, runner: Runner, verifier: Verifier, capture: bool = True
    ) -> None:
        """The runner has the source's taps. A slot's guesses are written to its row of the verifier's `drafts`."""
        network, backend = runner.network, runner.network.backend
        self.window, self._runner, self._verifier = source.config.window, runner, verifier
        self._residuals = [runner.residuals[layer] for layer in source.taps]
        self._ops = ops = choose_operations(backend, source)
        weights = DrafterWeights.load(source, model, backend, ops.arrange)
        *ring, shift = runner.pool.extra.values()
        state, sampled = DrafterState(Ring(*ring), shift), runner.pool.sampled
        self._block = DrafterBlock(ops, source, weights, network.embedding, sampled, state, _MOST_ROWS, _MOST_SEQUENCES)
        self.logits = self._block.logits

        self._row_sizes = backend.logit_sizes(_MOST_ROWS)
        self._sequence_sizes = backend.logit_sizes(min(_MOST_SEQUENCES, len(verifier.drafts)))
        # One upload carries each row's source and end, the origins of the guesses, and the batch.
        lengths = [_MOST_ROWS, _MOST_ROWS, len(Origins._fields) * _MOST_SEQUENCES, _mixed(_MOST_ROWS).size]
        *self._starts, size = accumulate(lengths)
        self._tables = sampled.new_empty(size)
        self._sources, self._ends, origins, self._batch = self._tables.tensor_split(self._starts)
        self._origins = Origins(*origins.view(-1, _MOST_SEQUENCES))
        self._last_kept = torch.zeros_like(verifier.next_tokens)
        self._read: Callable[[int], None] = self._run_read
        self._read_round: Callable[[int], None] = self._run_read_round
        self._draft: Callable[[tuple[int, int]], None] = self._run_draft
        if capture:
            self._upload([], [], _MOST_ROWS)
            self._read = ops.capture(self._run_read, self._row_sizes)
            self._read_round = ops.capture(self._run_read_round, verifier.sizes)
            self._draft = ops.capture(self._run_draft, [*product(self._sequence_sizes, range(1, MOST_DRAFTS + 1))])

    def read(self, spans: Sequence[Span], guesses: int) -> None:
        """Follow a plain pass and its sampler, and guess for the spans that end in SAMPLED."""
        for batch in _batches(spans):
            guessing = [index for index, span in enumerate(batch) if span.next_tokens[-1] == SAMPLED]
            rows = _padded(sum(len(span.next_tokens) for span in batch), self._row_sizes)
            self._upload(batch, guessing, rows)
            self._read(rows)
            self._guess(len(guessing), guesses)

    def read_round(self, size: int, sequences: int, guesses: int) -> None:
        """Follow the verifier's last pass and its sampler, and guess for all its sequences. It returned `size`.

        The rows after a wrong guess are read too. Like those of deeper steps, their keys lie ahead of the sequence.
        """
        self._read_round(size)
        self._guess(sequences, guesses)

    def _guess(self, sequences: int, guesses: int) -> None:
        if sequences and guesses:
            self._draft((_padded(sequences, self._sequence_sizes), guesses))

    def _upload(self, spans: Sequence[Span], guessing: Sequence[int], rows: int) -> None:
        tables = np.full(len(self._tables), NONE, np.int32)
        sources, ends, origins, batch = np.split(tables, self._starts)
        origins = origins.reshape(-1, _MOST_SEQUENCES)
        sources[:] = origins[0] = 0
        last_rows = pack([Feed(span.slot, span.position, span.next_tokens) for span in spans], _mixed(rows), batch)
        for span, last in zip(spans, last_rows, strict=True):
            first, offsets = last + 1 - len(span.next_tokens), np.arange(len(span.next_tokens))
            sources[first + offsets] = span.row + offsets
            ends[first + offsets] = span.position + offsets + 1
        for number, index in enumerate(guessing):
            origins[:, number] = last_rows[index], spans[index].slot, ends[last_rows[index]], number
        self._tables.copy_(to_device(tables, torch.int32, self._tables.device))

    def _run_read(self, rows: int) -> None:
        x, batch = self._runner.workspace.x, _mixed(rows).view(self._batch)
        self._block.read(x, self._residuals, self._sources[:rows], batch, self._ends[:rows])

    def _run_read_round(self, size: int) -> None:
        verified, last_kept = self._verifier.rows.first(size), self._last_kept[:size]
        self._ops.follow_round(verified, last_kept, self._origins)
        batch = verified.batch()._replace(tokens=self._verifier.next_tokens[:size], last_rows=last_kept)
        x, *residuals = (each[:size] for each in (self._runner.workspace.x, *self._residuals))
        self._block.read(x, residuals, None, batch, verified.ends)

    def _run_draft(self, size: tuple[int, int]) -> None:
        sequences, guesses = size
        self._block.draft(Origins(*(table[:sequences] for table in self._origins)), self._verifier.drafts, guesses)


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


def _padded(size: int, sizes: Sequence[int]) -> int:
    return sizes[bisect_left(sizes, size)]
