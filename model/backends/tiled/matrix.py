"""Matrices laid out for a CPU's decoding, which is bound by how fast the weights are read.

Of all torch's operations, `embedding_bag` reads fp16 and eight-bit weights fastest: it is a weighted sum of a table's
rows, in code generated for the processor. So a matrix is cut into tiles of outputs, each stored transposed, and
x @ tile is one bag with x for its weights. The bags of several tokens follow each other, and share a tile in the cache.
"""

import math
import mmap
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby, pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from rwkv7.kernels.matmul.projection import Projection, ProjectionPart, activate_reference
from rwkv7.kernels.matmul.reference import BLOCK, multiply
from rwkv7.kernels.quant.eight_bit import Weight, values_and_scales

Floats = NDArray[np.floating[Any]]
Indices = NDArray[np.integer[Any]]

_WIDEST, _NARROWEST = 256, 64  # a tile's outputs, which are summed in registers
_MOST_ROWS = 20  # with more, it pays to widen the weights once and multiply in fp32
_MOST_DENSE = 0.2  # unless fewer of their inputs than this are not zero
_HUGE_PAGE = 2**21
# An eight-bit row ends with its own fp32 scale and offset. These make the stored byte a signed value again.
_UNSIGNED = 128
_ROW_END = (1.0, -float(_UNSIGNED))


class Tiled:
    def __init__(self, matrix: Weight, parts: Sequence[tuple[int, int]] = (), bounds: Sequence[int] = ()) -> None:
        """matrix: fp16 or int8 (outputs, inputs).

        `parts` gives the size and source of each run of outputs, as in a projection. `bounds` cuts the inputs into
        spans that are summed apart, as in an expansion.
        """
        values, scales = values_and_scales(matrix)
        self._outputs, self._inputs = values.shape
        self._scales = None if scales is None else scales.flatten().numpy()
        self._bounds = tuple(bounds) or (0, self._inputs)
        self._columns = columns = _columns([size for size, _ in parts] or [self._outputs])
        self._sources = [source for size, source in parts or [(self._outputs, 0)] for _ in range(-(-size // columns))]
        self._source_index = np.array(self._sources)

        tiles = F.pad(values, (0, 0, 0, -self._outputs % columns)).unflatten(0, (-1, columns)).mT
        if scales is None:
            self._tiles = _allocate(tiles.shape, torch.float16).copy_(tiles)
        else:
            self._tiles = _allocate((*tiles.shape[:2], columns + 8), torch.uint8)
            self._tiles[..., :columns] = tiles.view(torch.uint8) ^ _UNSIGNED
            self._tiles[..., columns:] = torch.tensor(_ROW_END).view(torch.uint8)
        self._table = self._tiles.flatten(0, 1)
        self._input_type: type[np.floating[Any]] = np.float16 if scales is None else np.float32
        self._tile_starts = np.arange(0, len(self._table), self._inputs, dtype=np.int32)[:, None]
        self._bags_of_one = self._bags(1)

    def multiply(self, x: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        """x: fp32 (sources, rows, inputs), or without sources. Returns `out`, fp32 (rows, spans × outputs)."""
        inputs = x.unsqueeze(0) if x.ndim == 2 else x
        rows, spans = inputs.shape[1], len(self._bounds) - 1
        out = torch.empty(rows, spans * self._outputs) if out is None else out
        if rows > _MOST_ROWS:
            self._multiply_widened(inputs, out.unflatten(1, (spans, -1)))
            return out
        weights = inputs.to(torch.float16 if self._scales is None else torch.float32).numpy()[self._source_index]
        sums = self._sum(*(self._bags_of_one if rows == 1 else self._bags(rows)), weights)
        return out.copy_(torch.from_numpy(sums.reshape(rows, -1)))

    def multiply_parts(self, inputs: torch.Tensor, parts: tuple[ProjectionPart, ...], out: torch.Tensor) -> None:
        self.multiply(inputs, out)
        for part, span in Projection(self, parts).spans():
            activate_reference(out[:, span], part.activation)

    def multiply_one(self, inputs: Floats) -> Floats:
        """The same for (sources, inputs), in fewer of torch's operations."""
        return self._sum(*self._bags_of_one, inputs.astype(self._input_type).take(self._source_index, 0)).ravel()

    def multiply_sparse(self, inputs: torch.Tensor) -> torch.Tensor:
        """The same for (rows, inputs), without reading the weights of zeros."""
        (rows, size), flat = inputs.shape, inputs.numpy().ravel()
        (places,) = (flat != 0).nonzero()
        if rows > _MOST_ROWS and len(places) > _MOST_DENSE * len(flat):
            return self.multiply(inputs)
        starts = places.searchsorted(np.arange(rows) * size)
        with np.errstate(over="ignore"):  # what fp16 cannot hold reaches that row's logits, and is reported there
            return torch.from_numpy(self.sum_rows(places.astype(np.int32) % size, flat[places], starts))

    def sum_rows(self, active: Indices, values: Floats, starts: Indices) -> Floats:
        """Products with vectors that hold `values` at the `active` inputs. Each one's begin at its start."""
        tiles = len(self._sources)
        index = torch.from_numpy((self._tile_starts + active.astype(np.int32)).ravel())
        bags = torch.from_numpy((np.arange(tiles)[:, None] * len(active) + starts).ravel().astype(np.int32))
        return self._sum(index, bags, values.astype(self._input_type)[None].repeat(tiles, 0))

    def _bags(self, rows: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The table's rows for a bag of each tile, token and span, and where each bag starts among them."""
        index = np.arange(len(self._table), dtype=np.int32).reshape(-1, 1, self._inputs).repeat(rows, 1)
        starts = np.arange(0, index.size, self._inputs)[:, None] + self._bounds[:-1]
        return torch.from_numpy(index.ravel()), torch.from_numpy(starts.ravel().astype(np.int32))

    def _sum(self, index: torch.Tensor, starts: torch.Tensor, weights: Floats) -> Floats:
        """Returns (a tile's bags, outputs)."""
        factors = torch.from_numpy(weights.ravel())
        if self._scales is None:
            bags = torch.embedding_bag(self._table, index, starts, False, 0, False, factors)[0].float()
        else:
            bags = torch.ops.quantized.embedding_bag_byte_rowwise_offsets(
                self._table, index, starts, per_sample_weights=factors
            )
        sums = bags.numpy().reshape(len(self._sources), -1, self._columns).swapaxes(0, 1)
        return self._scaled(sums.reshape(len(sums), -1))

    def _multiply_widened(self, inputs: torch.Tensor, out: torch.Tensor) -> None:
        columns = self._columns
        for source, first, end in self._blocks():
            block = self._tiles[first:end, :, :columns].transpose(0, 1)
            block = block.to(torch.float32, memory_format=torch.contiguous_format).flatten(1)
            if self._scales is not None:
                block -= _UNSIGNED
            for span, (a, b) in enumerate(pairwise(self._bounds)):
                part = out[:, span, first * columns : end * columns]
                part.copy_(multiply(inputs[source, :, a:b], block[a:b].T)[:, : part.shape[1]])
        self._scaled(out.numpy())

    def _blocks(self) -> Iterator[tuple[int, int, int]]:
        """Runs of tiles that have one source, and are few enough to widen at once."""
        most = max(BLOCK // (self._inputs * self._columns), 1)
        for source, run in groupby(range(len(self._sources)), self._sources.__getitem__):
            tiles = list(run)
            for first in tiles[::most]:
                yield source, first, min(first + most, tiles[-1] + 1)

    def _scaled(self, sums: Floats) -> Floats:
        """Without the last tile's padding."""
        sums = sums[..., : self._outputs]
        if self._scales is not None:
            sums *= self._scales
        return sums


def _columns(sizes: Sequence[int]) -> int:
    """No tile crosses from one part into the next, and every thread gets one."""
    columns = math.gcd(_WIDEST, *sizes) if len(sizes) > 1 else _WIDEST
    while columns > _NARROWEST and sum(sizes) < columns * torch.get_num_threads():
        columns //= 2
    return columns


def _allocate(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Huge pages make reading about a tenth faster. A last one that would be mostly empty is not worth its memory."""
    size = math.prod(shape) * dtype.itemsize
    if sys.platform != "linux" or size < _HUGE_PAGE:
        return torch.empty(shape, dtype=dtype)
    mapping = mmap.mmap(-1, size + 2 * _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    memory = torch.frombuffer(mapping, dtype=torch.uint8)
    start = -memory.data_ptr() % _HUGE_PAGE
    with suppress(OSError):  # a kernel without them
        mapping.madvise(mmap.MADV_HUGEPAGE, start, round(size / _HUGE_PAGE) * _HUGE_PAGE)
    return memory[start : start + size].view(dtype).view(*shape)
