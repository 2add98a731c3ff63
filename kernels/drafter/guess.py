"""A drafter's guess: the token with the highest logit. It also becomes its sequence's next token, one position on."""

from __future__ import annotations

import torch

from rwkv7.kernels.batch import Batch
from rwkv7.kernels.gpu import Gpu, wait_for_inputs
from rwkv7.kernels.language import kernel, tl, triton


@kernel(do_not_specialize=["depth"])
def _guess(
    logits, vocabulary, batch, drafts, depth,
    SIZE: tl.constexpr, STRIDE: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    row, column = tl.program_id(0), tl.arange(0, BLOCK)
    slot = tl.load(batch.slots + row)
    wait_for_inputs(OVERLAP)
    best = tl.argmax(tl.load(logits + row * SIZE + column, column < SIZE, float("-inf")), 0)
    token = tl.load(vocabulary + tl.minimum(best, SIZE - 1))  # among NaNs, any column may win
    tl.store(drafts + slot * STRIDE + depth, token, slot >= 0)
    tl.store(batch.tokens + row, token)
    tl.store(batch.decode_ends + row, tl.where(slot >= 0, tl.load(batch.decode_ends + row) + 1, -1))


def guess(
    gpu: Gpu, logits: torch.Tensor, vocabulary: torch.Tensor, batch: Batch, drafts: torch.Tensor, depth: int
) -> None:
    """Write drafts[slot, depth], and advance a batch of decodes. `vocabulary` has the token of each column."""
    rows, size = logits.shape
    block = triton.next_power_of_2(size)
    _guess[(rows,)](
        logits, vocabulary, batch, drafts, depth, size, drafts.stride(0), block, num_warps=16, **gpu.overlap(rows)
    )


def guess_reference(
    logits: torch.Tensor, vocabulary: torch.Tensor, batch: Batch, drafts: torch.Tensor, depth: int
) -> None:
    batch.tokens.copy_(vocabulary[logits.argmax(1)])
    drafts[batch.slots, depth] = batch.tokens
    batch.decode_ends.add_(1)
