"""The tables with which a drafter follows a round. Only the device knows how many rows each sequence kept."""

from __future__ import annotations

from typing import NamedTuple

import torch

from rwkv7.kernels.batch import NONE
from rwkv7.kernels.language import kernel, tl, triton
from rwkv7.kernels.row_log import Rows

_NONE = tl.constexpr(NONE)


class Origins(NamedTuple):
    """Where each sequence's guesses start: int32, with an entry a sequence, and then padding."""

    rows: torch.Tensor  # the last that the drafter read for it. Padding goes on from row 0, and stores nothing.
    slots: torch.Tensor  # NONE for padding, as in the others
    ends: torch.Tensor  # the tokens read once that row is done
    numbers: torch.Tensor  # 0, 1, 2 …


@kernel(do_not_specialize=["count"])
def _follow_round(verified, last_kept, origins, count, SEQUENCES: tl.constexpr, ROWS: tl.constexpr):
    row, sequence = tl.arange(0, ROWS), tl.arange(0, SEQUENCES)
    is_first = tl.load(verified.last_rows + row, row < count, _NONE) >= 0
    last = tl.where(is_first, row + tl.load(verified.kept + row, row < count, 0) - 1, _NONE)
    tl.store(last_kept + row, last, row < count)

    is_its_own = tl.cumsum(is_first.to(tl.int32), 0)[None, :] == sequence[:, None] + 1
    origin = tl.max(tl.where(is_its_own, last[None, :], _NONE), 1)
    exists = origin >= 0
    tl.store(origins.rows + sequence, tl.maximum(origin, 0))
    tl.store(origins.slots + sequence, tl.load(verified.slots + origin, exists, _NONE))
    tl.store(origins.ends + sequence, tl.load(verified.ends + origin, exists, _NONE))
    tl.store(origins.numbers + sequence, tl.where(exists, sequence, _NONE))


def follow_round(verified: Rows, last_kept: torch.Tensor, origins: Origins) -> None:
    """Write `last_kept`, which is `last_rows` without the rows that were not kept, and a power of two of `origins`."""
    count = len(last_kept)
    _follow_round[(1,)](verified, last_kept, origins, count, len(origins.rows), max(triton.next_power_of_2(count), 64))


def follow_round_reference(verified: Rows, last_kept: torch.Tensor, origins: Origins) -> None:
    firsts = (verified.last_rows >= 0).nonzero()[:, 0]
    lasts = (firsts + verified.kept[firsts] - 1).int()
    last_kept.fill_(NONE)[firsts] = lasts
    columns = lasts, verified.slots[lasts], verified.ends[lasts], torch.arange(len(lasts))
    for table, column in zip(origins, columns, strict=True):
        table.fill_(NONE)[: len(lasts)] = column
    origins.rows.clamp_(min=0)
