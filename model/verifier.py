"""Verifying guessed tokens in one pass, and keeping only those that were right."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence

import torch

from rwkv7.kernels.batch import NONE
from rwkv7.kernels.row_log import RowLog, Rows
from rwkv7.kernels.sequence_feed import DRAFTED, MOST_GUESSES, Feed
from rwkv7.kernels.wkv.log import VECTORS
from rwkv7.model.backends.base import Backend
from rwkv7.model.reader import round_up
from rwkv7.model.runner import Runner
from rwkv7.model.transfer import double_buffer
from rwkv7.weights.shape import ModelShape

_UPLOADED_TABLES = 6


class Verifier:
    """Gives the logits after every token of a few short feeds, and changes no state until it is told what to keep.

    Between `forward` and `keep`, nothing else may use the runner or those slots. The tensors never move.

    Attributes:
        sizes: The numbers of rows that a pass is padded to, up to `most_rows`.
        logits: fp32, a row for each token of the last pass, in the order of the feeds.
        rows: The last pass's tables. The caller writes their `kept`.
        next_tokens: int32, the token that follows each row. The caller writes these too, and a drafter reads them.
        drafts: int32 (sequences, MOST_GUESSES). A slot's guess that is fed as DRAFTED is read from here.
    """

    def __init__(self, runner: Runner, capture: bool = True) -> None:
        backend, shape, sequences = runner.network.backend, runner.network.shape, runner.capacity.decodes
        self.most_rows = rows = min(_most_rows(backend, sequences), runner.capacity.rows)
        self.sizes = backend.verified_sizes(rows)
        self.logits = runner.logits.new_zeros(rows, runner.logits.stride(0))[:, : shape.vocab]

        # One buffer holds the uploaded tables and the drafts, so that one gather finds every row's token.
        self._stride = round_up(rows, 4)
        self._buffer = runner.pool.sampled.new_zeros(_UPLOADED_TABLES * self._stride + sequences * MOST_GUESSES)
        self._uploaded, drafts = self._buffer.tensor_split([_UPLOADED_TABLES * self._stride])
        self.drafts = drafts.view(sequences, MOST_GUESSES)
        tables = self._uploaded.view(_UPLOADED_TABLES, -1)[:, :rows]
        _, self._sources, slots, last_rows, ends, self._earlier_rows = tables
        self._kept = torch.cat([torch.ones_like(slots), slots.new_zeros(1)])  # the zero is for no earlier row
        self._kept_earlier = torch.zeros_like(slots)
        self._last_pass: dict[int, range] = {}  # each slot's rows
        self.rows = Rows(torch.full_like(slots, NONE), slots, last_rows, ends, self._kept[:rows])
        self.next_tokens = torch.zeros_like(slots)
        self._staging = double_buffer(len(self._uploaded), backend.device)
        self._upload([], {})

        self._workspace, self._log = runner.workspace, _allocate_log(shape, backend, rows, backend.device)
        self._pool = runner.pool
        self._row_numbers = torch.arange(rows, dtype=torch.int32, device=backend.device)
        self._forward = backend.capture(self._run_forward, self.sizes) if capture else self._run_forward
        self._keep = backend.capture(self._run_keep, self.sizes) if capture else self._run_keep

    def forward(self, feeds: Sequence[Feed], *, ahead: bool = False) -> int:
        """Read each feed's token and the guesses that follow it. Returns the number of rows, padding included.

        A caller that is `ahead` has not seen what the last pass kept. Its positions count all rows of that pass, and
        the device takes off those that were not kept.
        """
        lengths = [len(feed.tokens) for feed in feeds]
        if sum(lengths) > self.most_rows or max(lengths) > 1 + MOST_GUESSES:
            raise ValueError(f"feeds of {lengths} tokens exceed {self.most_rows} rows, or {MOST_GUESSES} guesses each")
        self._pool.deferred.merge([feed.slot for feed in feeds])
        self._pool.lengthen(feeds)
        self._upload(feeds, self._last_pass if ahead else {})
        size = self.sizes[bisect_left(self.sizes, sum(lengths))]
        self._forward(size)
        return size

    def keep(self, size: int) -> None:
        """Advance each sequence's state by its first `kept` rows. `size` is what `forward` returned."""
        self._keep(size)

    def _upload(self, feeds: Sequence[Feed], unseen: Mapping[int, range]) -> None:
        staging = next(self._staging)
        tables = staging.wait().reshape(_UPLOADED_TABLES, -1)
        tables[:] = NONE
        tokens, sources, slots, last_rows, ends, earlier_rows = tables
        sources[:], earlier_rows[:] = range(self._stride), self.most_rows
        row, self._last_pass = 0, {}
        for feed in feeds:
            position, end = feed.position, row + len(feed.tokens)
            last_rows[row], self._last_pass[feed.slot] = end - 1, range(row, end)
            if earlier := unseen.get(feed.slot):
                position -= len(earlier)
                earlier_rows[row:end] = earlier.start
            for index, token in enumerate(feed.tokens):
                tokens[row], slots[row], ends[row] = token, feed.slot, position + index + 1
                if token == DRAFTED:
                    sources[row] = tables.size + feed.slot * MOST_GUESSES + index - 1
                row += 1
        staging.upload(self._uploaded)

    def _run_forward(self, size: int) -> None:
        rows = self.rows.first(size)
        torch.index_select(self._buffer, 0, self._sources[:size], out=rows.tokens)
        rows.ends.add_(torch.index_select(self._kept, 0, self._earlier_rows[:size], out=self._kept_earlier[:size]))
        self._workspace.verify(rows, self._log)
        self._workspace.predict(self._row_numbers[:size], self.logits[:size])

    def _run_keep(self, size: int) -> None:
        self._workspace.keep(self.rows.first(size), self._log)


def verifier_bytes(shape: ModelShape, backend: Backend, sequences: int | None) -> int:
    """Return the memory that a `Verifier` takes beside a runner for so many sequences, or for any number."""
    rows = _most_rows(backend, sequences) if sequences else backend.most_verified_rows
    log = _allocate_log(shape, backend, rows, torch.device("meta"))
    return log.shifts.nbytes + log.wkv.nbytes + 4 * rows * shape.vocab


def _most_rows(backend: Backend, sequences: int) -> int:
    return min(backend.most_verified_rows, sequences * (1 + MOST_GUESSES))


def _allocate_log(shape: ModelShape, backend: Backend, rows: int, device: torch.device) -> RowLog:
    shifts = next(tensor for tensor in backend.state_layout(shape).tensors if tensor.name == "shifts")
    entries = (shape.layers, rows, shape.heads, VECTORS, shape.head_size)
    return RowLog(
        torch.empty(*shifts.outer, rows, shape.width, dtype=shifts.dtype, device=device),
        torch.empty(entries, dtype=torch.promote_types(backend.activation_dtype, backend.state_dtype), device=device),
    )
