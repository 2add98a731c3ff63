"""Copies between slots of a state pool, many in one launch: pool[:, target] = pool[:, source]."""

from __future__ import annotations

import torch

from rwkv7.kernels.language import kernel, tl, triton

_BLOCK = 4096


@kernel(do_not_specialize=["slots"])
def _copy_slots(pool, pairs, slots, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    source, target = tl.load(pairs + 2 * tl.program_id(2)), tl.load(pairs + 2 * tl.program_id(2) + 1)
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    pool += tl.program_id(1).to(tl.int64) * slots * SIZE + at
    tl.store(pool + target * SIZE, tl.load(pool + source * SIZE, at < SIZE), at < SIZE)


def copy_slots(pool: torch.Tensor, pairs: torch.Tensor) -> None:
    """Copy each pair's first slot to its second, which may not occur again among the pairs.

    pool: contiguous (layers, slots, size); pairs: int64 (copies, 2).
    """
    layers, slots, size = pool.shape
    _copy_slots[(triton.cdiv(size, _BLOCK), layers, len(pairs))](pool, pairs, slots, size, _BLOCK)


def copy_slots_reference(pool: torch.Tensor, pairs: torch.Tensor) -> None:
    for source, target in pairs.tolist():
        pool[:, target] = pool[:, source]
