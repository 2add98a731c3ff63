"""The batch sizes that get a CUDA graph. A batch runs in the smallest that holds it."""

from rwkv7.kernels.batch import Capacity

_FEWEST_PREFILL_ROWS = 16
_TILE_ROWS = 64  # a product takes as long for part of a tile as for all of it, and in cuBLAS sometimes longer


def ladder(largest: int) -> list[int]:
    """Return 1, 2, 4, 8, 16, 32, 48, 64, 80 …: four sizes an octave, but from 128 on only whole tiles: 192, 256 …"""
    sizes = [1]
    while sizes[-1] < largest:
        size = sizes[-1]
        least_step = _TILE_ROWS if size >= 2 * _TILE_ROWS else min(size, 16)
        quarter_octave = 2 ** size.bit_length() // 8
        sizes.append(min(size + max(least_step, quarter_octave), largest))
    return sizes


def capacities(largest: Capacity) -> list[Capacity]:
    """Return sizes for decodes alone, prefills alone and both, so that no batch launches kernels it does not need."""
    found = [Capacity(rows, rows, 0, 0) for rows in ladder(largest.decodes)]
    for rows in ladder(largest.rows):
        if rows >= min(_FEWEST_PREFILL_ROWS, largest.rows):
            found += [Capacity.with_prefills(rows, 0), Capacity.with_prefills(rows, largest.decodes)]
    return sorted(found, key=lambda capacity: (capacity.rows, capacity.prefills, capacity.decodes))
