"""The scheduler's side of a drafter, whose guesses the host never sees."""

from collections import abc

from rwkv7.engine.sequence import Sequence
from rwkv7.engine.speculation.policy import Acceptance
from rwkv7.engine.step import DrafterChunk
from rwkv7.kernels.sequence_feed import DRAFTED, SAMPLED, Feed


class Drafted:
    """The guesses that wait on the device for one sequence's next step."""

    def __init__(self) -> None:
        self.acceptance = Acceptance(0.7)
        self.available = 0

    def guesses(self, count: int) -> list[int]:
        return [DRAFTED] * count

    def follow(self, generated: abc.Sequence[int]) -> None:
        self.acceptance.fade()

    def record(self, accepted: int, rejected: int) -> None:
        """Count a round's guesses up to the first wrong one."""
        for right in [True] * accepted + [False] * min(rejected, 1):
            self.acceptance.record(right)


def chunks_to_read(feeds: abc.Sequence[Feed], sequences: abc.Iterable[Sequence], window: int) -> list[DrafterChunk]:
    """Return what a drafter needs of these sequences' feeds: the window before each saved state and the reply."""
    by_slot, chunks = {sequence.slot: sequence for sequence in sequences}, []
    for index, feed in enumerate(feeds):
        sequence = by_slot[feed.slot]
        saves = (state_ref.position for state_ref in sequence.requested_saves if state_ref.position > feed.position)
        start, end = max(feed.position, next(saves, sequence.prompt_end) - window - 1), feed.position + len(feed.tokens)
        next_tokens = [*sequence.prompt_tokens(start + 1, end + 1), *[SAMPLED] * feed.predict]
        if next_tokens and (sequence.sampling.max_tokens or sequence.requested_saves):
            chunks.append(DrafterChunk(index, start, next_tokens))
    return chunks
