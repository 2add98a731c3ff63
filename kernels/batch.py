"""The tables that tell the kernels which token belongs to which state.

The tokens of all sequences are packed into rows. A sequence that brings one token is a *decode*, and one that brings
more is a *prefill*. Prefills are cut into chunks, and a last chunk of very few tokens is a *tail*.

The tables may be longer than the batch, so that one CUDA graph serves many batches. Kernels skip the padding, and
leave every state outside the batch alone.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from rwkv7.kernels.sequence_feed import Feed

CHUNK = 64
LONGEST_TAIL = 8
NONE = -1
_MOST_PREFILLS = 64


class Batch(NamedTuple):
    """int32 tables."""

    # One entry a row. Decodes come first.
    tokens: torch.Tensor
    slots: torch.Tensor  # NONE for padding
    last_rows: torch.Tensor  # in a sequence's first row its last row, elsewhere NONE
    # One entry a decode.
    decode_ends: torch.Tensor  # the tokens read once it is done, or NONE for padding
    decode_logged: torch.Tensor  # its slot's entries in the log, where the pass defers updates
    # One entry a prefill.
    prefill_slots: torch.Tensor  # NONE for padding
    first_chunks: torch.Tensor
    # One entry a chunk.
    chunk_rows: torch.Tensor
    chunk_sizes: torch.Tensor  # NONE for padding
    chunk_ends: torch.Tensor  # the tokens read once it is done


class Capacity(NamedTuple):
    """The lengths of a batch's tables."""

    rows: int
    decodes: int
    prefills: int
    chunks: int

    @classmethod
    def needed_for(cls, feeds: Sequence[Feed]) -> "Capacity":
        lengths = [len(feed.tokens) for feed in feeds if len(feed.tokens) > 1]
        decodes = len(feeds) - len(lengths)
        chunks = sum(-(-length // CHUNK) for length in lengths)
        return cls(decodes + sum(lengths), decodes, len(lengths), chunks)

    @classmethod
    def with_prefills(cls, rows: int, decodes: int) -> "Capacity":
        """Return room for any batch of up to `rows` tokens that keeps to the returned number of prefills."""
        prefills = min(max(rows // 16, 2), _MOST_PREFILLS)
        return cls(rows, min(decodes, rows), prefills, chunks=rows // CHUNK + prefills)

    def holds(self, other: "Capacity") -> bool:
        return all(mine >= theirs for mine, theirs in zip(self, other, strict=True))

    def layout(self) -> list[slice]:
        """Return where each table of a `Batch` lies in one buffer, which a single copy takes to the device."""
        lengths = [self.rows] * 3 + [self.decodes] * 2 + [self.prefills] * 2 + [self.chunks] * 3
        # Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes.
        starts = accumulate((-(-length // 4) * 4 for length in lengths), initial=0)
        return [slice(start, start + length) for start, length in zip(starts, lengths, strict=False)]

    @property
    def size(self) -> int:
        return int(self.layout()[-1].stop)

    def view(self, buffer: torch.Tensor) -> Batch:
        return Batch(*(buffer[part] for part in self.layout()))


def pack(feeds: Sequence[Feed], capacity: Capacity, buffer: NDArray[np.int32]) -> list[int]:
    """Write the tables for `feeds` into `buffer`, and return the row of each feed's last token."""
    buffer[: capacity.size] = NONE
    tokens, slots, last_rows, decode_ends, _, *others = (buffer[part] for part in capacity.layout())
    prefill_slots, first_chunks, chunk_rows, chunk_sizes, chunk_ends = others
    decodes = [feed for feed in feeds if len(feed.tokens) == 1]
    row = len(decodes)
    tokens[:row] = [feed.tokens[0] for feed in decodes]
    slots[:row] = [feed.slot for feed in decodes]
    last_rows[:row] = np.arange(row)
    decode_ends[:row] = [feed.position + 1 for feed in decodes]

    ends = []
    decode = prefill = chunk = 0
    for feed in feeds:
        length = len(feed.tokens)
        if length == 1:
            ends.append(decode)
            decode += 1
            continue
        tokens[row : row + length] = feed.tokens
        slots[row : row + length] = feed.slot
        last_rows[row] = row + length - 1
        prefill_slots[prefill] = feed.slot
        first_chunks[prefill] = chunk

        starts = np.arange(0, length, CHUNK)
        sizes = np.minimum(length - starts, CHUNK)
        chunks = slice(chunk, chunk + len(starts))
        chunk_rows[chunks] = row + starts
        chunk_sizes[chunks] = sizes
        chunk_ends[chunks] = feed.position + starts + sizes
        row, prefill, chunk = row + length, prefill + 1, chunks.stop
        ends.append(row - 1)
    return ends
