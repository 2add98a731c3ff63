"""x = table[token], where a token of SAMPLED stands for `sampled[slot]`.

An eight-bit table is (tokens, groups, group size). No sum runs over a row, so its groups can have a scale each.
"""

from __future__ import annotations

import torch

from rwkv7.kernels.batch import Batch
from rwkv7.kernels.gpu import Gpu, start_next_kernel
from rwkv7.kernels.language import kernel, tl, triton
from rwkv7.kernels.quant.eight_bit import Weight, values_and_scales


@kernel()
def _embed(
    table, scales, sampled, tokens, slots, x,
    WIDTH: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    start_next_kernel(OVERLAP)
    row = tl.program_id(0)
    token = tl.load(tokens + row)
    if token < 0:
        slot = tl.load(slots + row)
        token = tl.load(sampled + slot, slot >= 0, other=0)
    columns = tl.arange(0, BLOCK)
    at, inside = token.to(tl.int64) * WIDTH + columns, columns < WIDTH
    values = tl.load(table + at, inside)
    if scales is not None:
        values = values.to(tl.float32) * tl.load(scales + at // GROUP, inside)
    tl.store(x + row * WIDTH + columns, values, inside)


def embed(gpu: Gpu, table: Weight, sampled: torch.Tensor, batch: Batch, x: torch.Tensor) -> None:
    """Write the embedding of each row's token into x: (rows, width)."""
    rows, width = x.shape
    values, scales = values_and_scales(table)
    group, block = values.shape[-1], triton.next_power_of_2(width)
    # Never launched early, so that nothing in this pass can overtake the pass before it.
    _embed[(rows,)](values, scales, sampled, batch.tokens, batch.slots, x, width, group, block, gpu.has_hopper_features)


def resolve_tokens(batch: Batch, sampled: torch.Tensor) -> torch.Tensor:
    """Return each row's token, as the kernel finds it."""
    return torch.where(batch.tokens < 0, sampled[batch.slots], batch.tokens)
