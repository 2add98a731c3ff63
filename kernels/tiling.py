"""Tile sizes of the matrix kernels."""

from typing import NamedTuple

from rwkv7.kernels.card import Card


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int

    def within(self, card: Card) -> "Tiling":
        """Shorten the pipeline until its fp16 operands fit the card's shared memory."""
        stage = 2 * self.depth * (self.rows + self.columns)
        return self._replace(stages=min(self.stages, card.shared_memory // stage))
