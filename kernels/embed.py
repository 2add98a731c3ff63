"""x = table[token], where a token of SAMPLED stands for `sampled[slot]`."""

from __future__ import annotations

import torch

from rwkv7.kernels.batch import Batch
from rwkv7.kernels.card import Card, start_next_kernel
from rwkv7.kernels.language import tl, triton


@triton.jit
def _embed(table, sampled, tokens, slots, x, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr):
    start_next_kernel(OVERLAP)
    row = tl.program_id(0)
    token = tl.load(tokens + row)
    if token < 0:
        slot = tl.load(slots + row)
        token = tl.load(sampled + slot, slot >= 0, other=0)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    tl.store(x + row * WIDTH + columns, tl.load(table + token.to(tl.int64) * WIDTH + columns, inside), inside)


def embed(card: Card, table: torch.Tensor, sampled: torch.Tensor, batch: Batch, x: torch.Tensor) -> None:
    rows, width = x.shape
    # Never launched early, so that nothing in this pass can overtake the pass before it.
    block = triton.next_power_of_2(width)
    _embed[(rows,)](table, sampled, batch.tokens, batch.slots, x, width, block, card.overlaps)


def embed_plain(table: torch.Tensor, sampled: torch.Tensor, batch: Batch, x: torch.Tensor) -> None:
    x.copy_(table[torch.where(batch.tokens < 0, sampled[batch.slots], batch.tokens)])
