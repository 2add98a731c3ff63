"""Tile sizes of the matrix kernels."""

from typing import NamedTuple

from rwkv7.kernels.gpu import Gpu


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int

    def within(self, gpu: Gpu) -> "Tiling":
        """Shorten the pipeline until its fp16 operands fit the GPU's shared memory."""
        stage = 2 * self.depth * (self.rows + self.columns)
        return self._replace(stages=min(self.stages, gpu.shared_memory // stage))
