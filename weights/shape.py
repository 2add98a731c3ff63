"""The sizes of an RWKV-7 model, or of an RWKV-X, which has attention layers between those of RWKV-7."""

from dataclasses import dataclass
from typing import NamedTuple

ATTENTION_HEAD_SIZE = 64
# RWKV-X was trained to attend to three chunks of 2,048 tokens, which it chooses. Up to here it has no others.
FULL_ATTENTION_TOKENS = 6144


class Ranks(NamedTuple):
    """Inner sizes of the four low-rank projections."""

    decay: int
    rate: int
    residual: int  # 0 for a one-layer model that has no value residual
    gate: int


@dataclass(frozen=True)
class ModelShape:
    layers: int  # of RWKV-7
    width: int
    head_size: int
    hidden: int  # width of the channel mix
    vocab: int
    ranks: Ranks
    attention_layers: int = 0  # evenly spaced, with one after the last layer of RWKV-7
    sliding_window: int | None = None  # the operator's choice: no checkpoint has one

    @property
    def heads(self) -> int:
        return self.width // self.head_size

    @property
    def all_layers(self) -> int:
        return self.layers + self.attention_layers

    @property
    def window(self) -> int:
        """The most tokens that a query attends to, its own included."""
        return self.sliding_window or FULL_ATTENTION_TOKENS

    @property
    def context_length(self) -> int | None:
        """The most tokens that a sequence may have, if there is a limit."""
        return FULL_ATTENTION_TOKENS if self.attention_layers and not self.sliding_window else None

    @property
    def parameters(self) -> int:
        """The number of weights in matrices; vectors add less than a thousandth."""
        large = self.all_layers * (4 * self.width + 2 * self.hidden)
        low_rank = self.layers * 2 * sum(self.ranks)
        return self.width * (large + low_rank + 2 * self.vocab)
