"""The tables that tell the kernels which token belongs to which state.

The tokens of all sequences are packed into rows. A sequence that brings one token is a *step*, one that brings more is
a *prompt*, and prompts are cut into chunks. A last chunk of very few tokens is a *tail*. The tables may be longer than
the batch, so that one CUDA graph serves many batches; kernels skip the padding and leave every state outside the batch
alone.
"""

from collections.abc import Sequence
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from rwkv7.kernels.feed import Feed

CHUNK = 64
LONGEST_TAIL = 8
NONE = -1


class Batch(NamedTuple):
    """int32 tables."""

    # One entry a row. Steps come first.
    tokens: torch.Tensor
    slots: torch.Tensor  # NONE for padding
    last_rows: torch.Tensor  # in a sequence's first row its last row, elsewhere NONE
    # One entry a step: the tokens read once it is done, or NONE for padding.
    step_ends: torch.Tensor
    # One entry a prompt.
    prompt_slots: torch.Tensor  # NONE for padding
    first_chunks: torch.Tensor
    chunk_counts: torch.Tensor  # without its tail
    # One entry a chunk.
    chunk_rows: torch.Tensor
    chunk_sizes: torch.Tensor  # NONE for padding
    chunk_ends: torch.Tensor  # the tokens read once it is done


class Capacity(NamedTuple):
    """The lengths of a batch's tables."""

    rows: int
    steps: int
    prompts: int
    chunks: int

    @classmethod
    def needed_for(cls, feeds: Sequence[Feed]) -> "Capacity":
        prompts = [size for feed in feeds if (size := len(feed.tokens)) > 1]
        steps = len(feeds) - len(prompts)
        return cls(steps + sum(prompts), steps, len(prompts), sum(-(-size // CHUNK) for size in prompts))

    def holds(self, other: "Capacity") -> bool:
        return all(mine >= theirs for mine, theirs in zip(self, other, strict=True))

    def layout(self) -> list[slice]:
        """Where each table of a `Batch` lies in one buffer, which a single copy takes to the device."""
        lengths = [self.rows] * 3 + [self.steps] + [self.prompts] * 3 + [self.chunks] * 3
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
    tokens, slots, last_rows, step_ends, *prompt_tables, chunk_rows, chunk_sizes, chunk_ends = (
        buffer[part] for part in capacity.layout()
    )
    steps = [feed for feed in feeds if len(feed.tokens) == 1]
    row = len(steps)
    tokens[:row] = list(chain.from_iterable(feed.tokens for feed in steps))
    slots[:row] = [feed.slot for feed in steps]
    last_rows[:row] = np.arange(row)
    step_ends[:row] = [feed.position + 1 for feed in steps]

    ends = []
    step = prompt = chunk = 0
    for feed in feeds:
        if (size := len(feed.tokens)) == 1:
            ends.append(step)
            step += 1
            continue
        starts = np.arange(0, size, CHUNK)
        tokens[row : row + size] = feed.tokens
        slots[row : row + size] = feed.slot
        last_rows[row] = row + size - 1
        sizes, chunks = np.minimum(size - starts, CHUNK), slice(chunk, chunk + len(starts))
        for table, value in zip(prompt_tables, (feed.slot, chunk, -(-(size - LONGEST_TAIL) // CHUNK)), strict=True):
            table[prompt] = value
        chunk_rows[chunks], chunk_sizes[chunks], chunk_ends[chunks] = (
            row + starts,
            sizes,
            feed.position + starts + sizes,
        )
        row, prompt, chunk = row + size, prompt + 1, chunk + len(starts)
        ends.append(row - 1)
    return ends
