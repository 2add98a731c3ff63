"""Choosing tokens from the rows of a verifying pass.

A sequence's rows are sampled one after another, exactly as so many decodes would be: each sees the penalties of those
before it, and has the next noise. That goes on for as long as the choice equals the guess that the next row has read.
The later rows follow a wrong guess, so they leave the sampler's state alone.
"""

from __future__ import annotations

import torch

from rwkv7.kernels.language import kernel, tl
from rwkv7.kernels.row_log import Rows
from rwkv7.kernels.sample import SamplerState, block_and_warps, choose, sample_reference
from rwkv7.kernels.sequence_feed import DISCARDED

_DISCARDED = tl.constexpr(DISCARDED)


@kernel()
def _sample_round(logits, stride, rows, state, out, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    first = tl.program_id(0)
    last = tl.load(rows.last_rows + first)
    if last < 0:
        return
    slot, row, right = tl.load(rows.slots + first), first, last >= first
    while right:
        token = choose(logits + row * stride, stride, slot, state, VOCAB, BLOCK)
        tl.store(out + row, token)
        row += 1
        right = token == tl.load(rows.tokens + row, row <= last, _DISCARDED)
        tl.debug_barrier()  # the next row reads the counts and the seed that this one has written
    tl.store(rows.kept + first, row - first)
    while row <= last:
        tl.store(out + row, _DISCARDED)
        row += 1


def sample_round(logits: torch.Tensor, vocab: int, rows: Rows, state: SamplerState, out: torch.Tensor) -> None:
    """Write each row's token, or DISCARDED, to `out`, and the number of each sequence's tokens to `rows.kept`."""
    block, warps = block_and_warps(vocab)
    _sample_round[(len(logits),)](logits, logits.stride(0), rows, state, out, vocab, block, num_warps=warps)


def sample_round_reference(
    logits: torch.Tensor, vocab: int, rows: Rows, state: SamplerState, out: torch.Tensor
) -> None:
    for _, span in rows.sequences():
        out[span.start : span.stop] = DISCARDED
        for row in span:
            sample_reference(logits[row : row + 1], vocab, rows.slots[row : row + 1], state, out[row:])
            rows.kept[span.start] = row + 1 - span.start
            if row + 1 in span and out[row] != rows.tokens[row + 1]:
                break
