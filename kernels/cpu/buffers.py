"""Memory for the kernels' weights and activations."""

import math
import mmap
import sys
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from rwkv7.kernels.cpu.target import CACHE_LINE

Floats = NDArray[np.float32]

COLUMN_MULTIPLE = 128  # products write whole panels and strips, whose widths divide this
_HUGE_PAGE = 2**21
_MAPPING = 2**26


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike, alignment: int = CACHE_LINE) -> NDArray[Any]:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + alignment, np.uint8)
    start = -memory.ctypes.data % alignment
    return memory[start : start + size].view(dtype).reshape(shape)


def activations(*shape: int) -> Floats:
    """Return zeros with the last axis padded for the products.

    Rows lie one more cache line apart, because strides of a power of two would crowd them into the same cache sets.
    """
    columns = round_up(shape[-1], COLUMN_MULTIPLE)
    return aligned_zeros((*shape[:-1], columns + CACHE_LINE // 4), np.float32)[..., :columns]


def check_room(array: NDArray[Any], columns: int) -> None:
    if array.shape[-1] < columns:
        raise ValueError(f"a kernel needs {columns} columns, and its array has {array.shape[-1]}")


class Arena:
    """Keeps arrays side by side in huge pages, which are read faster. A mapping is freed with its last array."""

    def __init__(self) -> None:
        self._free: NDArray[np.uint8] = np.empty(0, np.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size > len(self._free):
            self._free = _huge_pages(max(size, _MAPPING))
        taken, self._free = self._free[:size], self._free[round_up(size, CACHE_LINE) :]
        return taken.view(dtype).reshape(shape)

    def copy(self, array: NDArray[Any]) -> NDArray[Any]:
        kept = self.zeros(array.shape, array.dtype)
        kept[...] = array
        return kept


def _huge_pages(size: int) -> NDArray[np.uint8]:
    if sys.platform != "linux":
        return aligned_zeros((size,), np.uint8)
    mapping = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # a kernel without them
        mapping.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(mapping, np.uint8)
    return memory[-memory.ctypes.data % _HUGE_PAGE :]
