"""What one sequence brings to a batch."""

from collections.abc import Sequence
from typing import NamedTuple

SAMPLED = -1  # as a token: the one last sampled for the slot, which the host may not have seen yet
DRAFTED = -2  # as a guess: the one that a drafter left on the device
DISCARDED = -3  # in place of a sampled token, for a row that follows a wrong guess
MOST_GUESSES = 7  # that follow a sequence's token in a verifying pass
MOST_DRAFTS = 3  # of them from a drafter: as many as the published ones were trained for


class Feed(NamedTuple):
    """New tokens for one sequence."""

    slot: int
    position: int  # tokens that the state has read before these
    tokens: Sequence[int]
    predict: bool = True  # whether the logits after the last token are wanted
