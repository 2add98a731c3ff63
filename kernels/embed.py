"""x = table[token], where a token of SAMPLED stands for `sampled[slot]`.

An eight-bit table is (tokens, groups, group size). No sum runs over a row, so its groups can have a scale each.
"""

from __future__ import annotations

import torch

from rwkv7.kernels.batch import Batch
from rwkv7.kernels.gpu import Gpu, start_next_kernel
from rwkv7.kernels.language import kernel, tl, triton
from rwkv7.kernels.norm.layer_norm import Norm, layer_norm
from rwkv7.kernels.quant.operand import Weight, operand
from rwkv7.kernels.quant.planes import join_nibbles, load_scales, load_words, to_units


@triton.jit
def _load_grouped(table, token, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    word, columns = tl.arange(0, BLOCK // 4)[None, :], tl.arange(0, BLOCK)
    units = join_nibbles(to_units(table, load_words(table, token, word, WIDTH, word < WIDTH // 4), word))
    scales = load_scales(table, token // 8, token % 8, columns // table.GROUP, WIDTH, columns < WIDTH)
    values = units.reshape(BLOCK).to(tl.float32) * scales[0].to(tl.float32)
    return values if table.offsets is None else values + scales[1].to(tl.float32)


@kernel()
def _embed(
    table, norm, sampled, tokens, slots, x,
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
    if table.GROUP:
        values = _load_grouped(table, token, WIDTH, BLOCK)
    else:
        values = tl.load(table.data + at, inside, 0.0)
        if table.scales is not None:
            values = values.to(tl.float32) * tl.load(table.scales + at // GROUP, inside, 0.0)
    if norm is not None:
        weight, bias = tl.load(norm.weight + columns, inside), tl.load(norm.bias + columns, inside)
        values = layer_norm(values, weight, bias, WIDTH)
    tl.store(x + row * WIDTH + columns, values, inside)


def embed(
    gpu: Gpu, table: Weight, sampled: torch.Tensor, batch: Batch, x: torch.Tensor, norm: Norm | None = None
) -> None:
    """Write the embedding of each row's token into x: (rows, width). `norm` is for a table that has not had it."""
    rows, width = x.shape
    group, block = table.shape[-1], triton.next_power_of_2(width)
    # Never launched early, so that nothing in this pass can overtake the pass before it.
    _embed[(rows,)](
        operand(table), norm, sampled, batch.tokens, batch.slots, x, width, group, block, gpu.has_hopper_features
    )


def resolve_tokens(batch: Batch, sampled: torch.Tensor) -> torch.Tensor:
    """Return each row's token, as the kernel finds it."""
    return torch.where(batch.tokens < 0, sampled[batch.slots], batch.tokens)
