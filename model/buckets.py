"""The batch sizes that get a CUDA graph. A batch runs in the smallest that holds it."""

from rwkv7.kernels.batch import CHUNK, Capacity

_MOST_PROMPTS = 64
_FEWEST_PROMPT_ROWS = 16
_TILE_ROWS = 64  # a product takes as long for part of a tile as for all of it, and in cuBLAS sometimes longer


def ladder(largest: int) -> list[int]:
    """1, 2, 4, 8, 16, 32, 48, 64, 80 …: four sizes an octave, but from 128 on only whole tiles: 192, 256, 320 …"""
    sizes = [1]
    while (size := sizes[-1]) < largest:
        least = _TILE_ROWS if size >= 2 * _TILE_ROWS else min(size, 16)
        sizes.append(min(size + max(least, 1 << size.bit_length() >> 3), largest))
    return sizes


def capacity_with_prompts(rows: int, steps: int) -> Capacity:
    """Room for any batch of up to `rows` tokens that keeps to the returned number of prompts."""
    prompts = min(max(rows // 16, 2), _MOST_PROMPTS)
    return Capacity(rows, min(steps, rows), prompts, chunks=rows // CHUNK + prompts)


def capacities(largest: Capacity) -> list[Capacity]:
    """Steps alone, prompts alone and both, so that no batch launches kernels it has no work for. Cheapest first."""
    found = [Capacity(rows, rows, 0, 0) for rows in ladder(largest.steps)]
    for rows in ladder(largest.rows):
        if rows >= min(_FEWEST_PROMPT_ROWS, largest.rows):
            found += [capacity_with_prompts(rows, 0), capacity_with_prompts(rows, largest.steps)]
    return sorted(found, key=lambda capacity: (capacity.rows, capacity.prompts, capacity.steps))
