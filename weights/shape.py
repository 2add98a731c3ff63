"""The sizes of an RWKV-7 model."""

from dataclasses import dataclass
from typing import NamedTuple


class Ranks(NamedTuple):
    """Inner sizes of the four low-rank projections."""

    decay: int
    rate: int
    residual: int  # 0 for a one-layer model that has no value residual
    gate: int


@dataclass(frozen=True)
class ModelShape:
    layers: int
    width: int
    head_size: int
    hidden: int  # width of the channel mix
    vocab: int
    ranks: Ranks

    @property
    def heads(self) -> int:
        return self.width // self.head_size

    @property
    def parameters(self) -> int:
        """The number of weights in matrices; vectors add less than a thousandth."""
        layer = self.width * (4 * self.width + 2 * self.hidden + 2 * sum(self.ranks))
        return self.layers * layer + 2 * self.vocab * self.width
