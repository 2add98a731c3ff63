"""The log of a verifying pass, and the launch that keeps the rows whose guesses were right.

A verifying pass changes no state. It logs what each row would have done to it: the vector that each token shift would
hold, and an entry of `wkv/log.py`. Keeping a sequence's first n rows merges their entries into its matrices, and copies
the n-th row's shifts. The other rows are undone by being left there.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from rwkv7.kernels.batch import NONE, Batch, Capacity
from rwkv7.kernels.language import kernel, tl
from rwkv7.kernels.wkv.common import HEAD, HEAD_SIZE
from rwkv7.kernels.wkv.log import locate_entry, merge_head, merge_log_reference


class RowLog(NamedTuple):
    """Shaped like the states, with rows in place of slots."""

    shifts: torch.Tensor  # (layers, 2, rows, width)
    wkv: torch.Tensor  # (layers, rows, heads, vectors, head size)


class Logged(NamedTuple):
    """One operation's part of the states, which it only reads, and its part of the log."""

    state: torch.Tensor
    log: torch.Tensor


class Rows(NamedTuple):
    """The int32 tables of a verifying pass, with one entry a row. A sequence's rows follow each other."""

    tokens: torch.Tensor
    slots: torch.Tensor  # NONE for padding
    last_rows: torch.Tensor  # in a sequence's first row its last row, elsewhere NONE
    ends: torch.Tensor  # the tokens read once the row is done, or NONE for padding
    kept: torch.Tensor  # in a sequence's first row, how many of its rows to keep: at least one

    def first(self, count: int) -> Rows:
        return Rows(*(table[:count] for table in self))

    def batch(self) -> Batch:
        """Return the rows as a batch without prefills."""
        empty = Capacity(0, 0, 0, 0).view(self.tokens)
        return empty._replace(tokens=self.tokens, slots=self.slots, last_rows=self.last_rows, decode_ends=self.ends)

    def sequences(self) -> list[tuple[int, range]]:
        """Return each sequence's slot and rows. This reads the tables back, so it is for reference implementations."""
        slots, last_rows = self.slots.tolist(), self.last_rows.tolist()
        return [(slots[first], range(first, last + 1)) for first, last in enumerate(last_rows) if last != NONE]


@kernel(do_not_specialize=["slots", "log_rows", "wkv_layers"])
def _keep_rows(shifts, wkv, log, rows, slots, log_rows, wkv_layers, WIDTH: tl.constexpr):
    head, layer, first = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.program_id(2)
    last, slot, count = tl.load(rows.last_rows + first), tl.load(rows.slots + first), tl.load(rows.kept + first)
    if last < 0:
        return
    channel = head * HEAD + tl.arange(0, HEAD)
    shift = 2 * layer + tl.arange(0, 2)[:, None]
    shifted = tl.load(log.shifts + (shift * log_rows + first + count - 1) * WIDTH + channel[None, :])
    if layer < wkv_layers:
        entries = locate_entry(log.wkv, layer * log_rows + first, head, WIDTH)
        last_entry, end = locate_entry(entries, count - 1, 0, WIDTH), tl.load(rows.ends + first + count - 1)
        merge_head(wkv, layer * slots + slot, head, entries, last_entry, count, end, WIDTH)
    tl.store(shifts + (shift * slots + slot) * WIDTH + channel[None, :], shifted)


def keep_rows(shifts: torch.Tensor, wkv: torch.Tensor, log: RowLog, rows: Rows) -> None:
    """Advance each sequence's state by its kept rows, in all layers. Those after the last WKV layer have only shifts.

    shifts: (layers, 2, slots, width); wkv: (layers, slots, heads, values, keys).
    """
    layers, _, slots, width = shifts.shape
    grid = (width // HEAD_SIZE, layers, len(rows.slots))
    _keep_rows[grid](shifts, wkv, log, rows, slots, log.wkv.shape[1], len(wkv), width)


def keep_rows_reference(shifts: torch.Tensor, wkv: torch.Tensor, log: RowLog, rows: Rows) -> None:
    for slot, span in rows.sequences():
        kept = span[: int(rows.kept[span.start])]
        shifts[:, :, slot] = log.shifts[:, :, kept[-1]]
        merge = [slot, kept.start, len(kept), int(rows.ends[kept[-1]])]
        merge_log_reference(wkv, log.wkv, rows.ends.new_tensor([merge]))
