"""What the products of few rows share. They are bound by reading the weights, and by the gaps between launches.

They are taken transposed: Hopper's fast instruction wants 64 rows on the left, which only the weights have.
"""

from __future__ import annotations

from rwkv7.kernels.gpu import Gpu, prefetch_each
from rwkv7.kernels.language import tl, triton
from rwkv7.kernels.matmul.tiling import Tiling

FEW_ROWS = 64
TILE_COLUMNS = 64


@triton.jit
def prefetch_first_steps(rows, steps, DEPTH: tl.constexpr):
    """Fetch two steps of each of a tile's rows of weights, while the kernel before still runs. More only delays it."""
    prefetch_each(rows + tl.minimum(tl.arange(0, 2), steps - 1)[None, :] * DEPTH, 2 * DEPTH)


def few_rows_tiling(gpu: Gpu, rows: int, count: int, programs: int) -> Tiling:
    """Return the tiling for `count` inputs. A program has a deep pipeline, unless it has to share an SM."""
    stages = 6 if programs <= gpu.sm_count else 4 if rows <= 32 else 3
    depth = min(128, count & -count)
    return Tiling(max(16, triton.next_power_of_2(rows)), TILE_COLUMNS, depth, warps=4, stages=stages).within(gpu)
