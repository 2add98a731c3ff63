"""Split-K: adding up several programs' shares of one sum, in a fixed order.

Atomic additions would round in the order of arrival, and a seeded request would not repeat. So each program stores its
share. Whichever arrives last adds them all (`add_shares`), or a later launch does (`sum_shares`).
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from rwkv7.kernels.language import tl, triton

SHARE_ROWS = 1024  # rows × splits that the scratch holds


class SplitKScratch(NamedTuple):
    shares: torch.Tensor  # fp32
    arrivals: torch.Tensor  # int32, one a tile; zero between launches

    @classmethod
    def allocate(cls, width: int, device: torch.device) -> SplitKScratch:
        shares = torch.empty(width * SHARE_ROWS, device=device)
        return cls(shares, torch.zeros(16 * width // 64, dtype=torch.int32, device=device))


@triton.jit
def sum_shares(first, stride, inside, SPLITS: tl.constexpr):
    """Return the sum of shares that an earlier launch stored."""
    total = tl.load(first, inside, 0.0)
    for i in tl.static_range(1, SPLITS):
        total += tl.load(first + i * stride, inside, 0.0)
    return total


@triton.jit
def add_shares(x, inside, share, places, scratch, tile, split, SPLITS: tl.constexpr):
    """x += the sum of a tile's shares. `places` numbers the tile's elements from zero."""
    if SPLITS == 1:
        tl.store(x, tl.load(x, inside).to(tl.float32) + share, inside)
    else:
        shares = scratch.shares + tile * (SPLITS * share.numel) + places
        tl.store(shares + split * share.numel, share, inside)
        tl.debug_barrier()  # the whole program's share is written before one of its threads announces it
        if tl.atomic_add(scratch.arrivals + tile, 1, sem="acq_rel") == SPLITS - 1:
            total = tl.load(x, inside).to(tl.float32)
            for i in tl.static_range(SPLITS):
                total += tl.load(shares + i * share.numel, inside, cache_modifier=".cg")
            tl.store(x, total, inside)
            tl.store(scratch.arrivals + tile, 0)
