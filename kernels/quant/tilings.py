"""Choosing the tiles of a product with quantised weights.

A program cannot convert weights while its tensor cores work, so an SM is best given two programs, which take turns.
"""

import torch

from rwkv7.kernels.gpu import Gpu
from rwkv7.kernels.language import triton
from rwkv7.kernels.matmul.split_k import SHARE_ROWS
from rwkv7.kernels.matmul.tiling import Tiling
from rwkv7.kernels.quant.eight_bit import FP8, Quantized
from rwkv7.kernels.quant.operand import count_strands
from rwkv7.kernels.quant.planes import Planes

_FEWEST_ROWS = 16  # that a tensor core multiplies
_FEW_ROWS = 64  # up to here a product is bound by reading its weights
_SHORT_PIPELINE = 3


def choose_tiling(
    gpu: Gpu, rows: int, input_dtype: torch.dtype, weight: Quantized | Planes, part_size: int, *, accumulates: bool
) -> tuple[Tiling, int]:
    """Return the largest tile that leaves few SMs idle, and into how many programs its sum is split."""
    outputs, count = weight.shape
    converts = input_dtype == torch.float16
    can_split = accumulates and converts and (count_strands(weight) > 1 or rows <= _FEW_ROWS)
    for tiling in _converting(gpu, rows, weight) if converts else _eight_bit(input_dtype):
        if accumulates or part_size < outputs:  # no tile may cross the end of a part
            tiling = tiling._replace(columns=min(tiling.columns, part_size & -part_size))
        tiling = tiling._replace(depth=min(tiling.depth, count & -count))
        tiles = triton.cdiv(rows, tiling.rows) * triton.cdiv(outputs, tiling.columns)
        splits = _splits(gpu, rows, tiling, tiles, weight) if can_split else 1
        if 4 * tiles * splits >= 3 * gpu.sm_count:
            break
    if converts:
        stages = _converting_stages(gpu, tiling, weight, shares_sm=tiles * splits > gpu.sm_count)
    else:
        stages = gpu.shared_memory // (tiling.depth * (tiling.rows + tiling.columns))
    return tiling._replace(stages=min(tiling.stages, stages)), splits


def _eight_bit(dtype: torch.dtype) -> list[Tiling]:
    """Return the tilings to try for eight-bit inputs, the largest first."""
    largest = Tiling(128, 256, 128, warps=8, stages=4) if dtype == FP8 else Tiling(128, 128, 128, 4, 3)
    return [largest, Tiling(128, 128, 128, 8, 3), Tiling(128, 64, 128, 4, 6), Tiling(64, 64, 128, 4, 6)]


def _converting(gpu: Gpu, rows: int, weight: Quantized | Planes) -> list[Tiling]:
    """Return the tilings to try for fp16 inputs, the largest first."""
    few, strands = max(_FEWEST_ROWS, triton.next_power_of_2(rows)), count_strands(weight)
    square = Tiling(128, 128, 64, warps=4, stages=4)
    if strands > 1:  # each strand needs the 64 columns that four warps multiply
        tiling = Tiling(min(few, _FEW_ROWS), 64 * strands, 128, 4, 4)
        return [square, tiling] if strands == 2 and rows > 256 else [tiling]
    if rows <= 32:
        return [Tiling(few, 64, 256, 4, 4)]
    smaller = [Tiling(128, 64, 128, 4, 4), Tiling(64, 64, 128, 4, 4)]
    if rows <= 128:
        return [tiling for tiling in smaller if tiling.rows <= few]
    if isinstance(weight, Planes):
        return [square, *smaller] if gpu.multiplies_from_shared_memory else smaller  # or the registers run out
    fills_tall_tiles = triton.cdiv(rows, 128) % 2 == 0
    return [Tiling(256, 64, 64, 4, 4) if fills_tall_tiles else square, *smaller]


def _splits(gpu: Gpu, rows: int, tiling: Tiling, tiles: int, weight: Quantized | Planes) -> int:
    steps, padded_rows = weight.shape[1] // tiling.depth, triton.cdiv(rows, tiling.rows) * tiling.rows
    most = min(16 if rows <= _FEWEST_ROWS else 8, SHARE_ROWS // padded_rows, steps & -steps)
    bound_by_memory = isinstance(weight, Quantized) and rows <= _FEW_ROWS
    wanted = (0.75 if bound_by_memory else 1.5) * gpu.sm_count
    splits = 1
    while 2 * splits <= most and tiles * splits < wanted:
        splits *= 2
    return splits


def _converting_stages(gpu: Gpu, tiling: Tiling, weight: Quantized | Planes, *, shares_sm: bool) -> int:
    """Return the longest pipeline that fits in shared memory: in half of it, if that is long enough."""
    bytes_per_weight = weight.loaded_bytes if isinstance(weight, Planes) else 1
    weights, inputs = int(tiling.depth * tiling.columns * bytes_per_weight), 2 * tiling.depth * tiling.rows
    # The bytes of the stage being multiplied that need no shared memory.
    if gpu.multiplies_from_shared_memory:
        in_registers = weights
    elif count_strands(weight) == 2:  # their tile passes through shared memory once more
        in_registers = inputs
    else:
        in_registers = weights + inputs
    whole, half = ((gpu.shared_memory // share + in_registers) // (weights + inputs) for share in (1, 2))
    return min(whole, max(half, _SHORT_PIPELINE)) if shares_sm else whole
