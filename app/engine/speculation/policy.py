"""How many tokens are worth guessing.

If each of a sequence's guesses is right with the chance p, its d-th one saves a token with the chance p^d. A round
takes the likeliest guesses of all sequences, as many as give the most tokens for its time, or none if plain steps do.

The times are estimated from the model's size and never measured. So the same requests get the same rounds, and with
them the same rounding, in every run.
"""

from collections.abc import Sequence
from typing import NamedTuple

_NEWEST_WEIGHT = 1 / 8
_FADING = 1 / 128  # in a step


class Acceptance:
    """The moving average of whether a sequence's guesses were right."""

    def __init__(self, initial: float) -> None:
        self.rate = self._initial = initial

    def record(self, right: bool) -> None:
        self.rate += (right - self.rate) * _NEWEST_WEIGHT

    def fade(self) -> None:
        """Move slowly back to where it began, so that a sequence that has stopped guessing tries again."""
        self.rate += (self._initial - self.rate) * _FADING


class Offer(NamedTuple):
    """The guesses that one sequence could bring to a round."""

    rate: float  # its acceptance
    guesses: int
    unseen: int = 0  # tokens under way that have to be as it expects, or it has no guess at all


class StepCosts(NamedTuple):
    """Times, in plain steps of one sequence."""

    plain: Sequence[float]  # a step's, by its number of rows
    rounds: Sequence[float]  # likewise, up to the most rows that a round may have
    wait: float = 0  # for which the device is idle if the host must see one step's tokens to schedule the next
    draft: float = 0  # of each pass of a drafter

    def choose(self, offers: Sequence[Offer], sequences: int, waits: int = 0) -> list[int]:
        """Return how many of each offer's guesses to verify in a step of so many sequences, which adds these waits."""
        best_speed, overhead = sequences / self.plain[sequences], waits * self.wait
        most_tokens = sequences + sum([offer.rate * offer.guesses for offer in offers])
        best = [0] * len(offers)
        if most_tokens <= best_speed * (self.rounds[sequences + 1] + overhead):
            return best
        chances = [
            (rate ** (unseen + depth), index)
            for index, (rate, guesses, unseen) in enumerate(offers)
            for depth in range(1, guesses + 1)
        ]
        chances.sort(reverse=True)
        counts, tokens, depth = best.copy(), float(sequences), 0
        for cost, (chance, index) in zip(self.rounds[sequences + 1 :], chances, strict=False):
            tokens += chance
            counts[index] += 1
            depth = max(depth, counts[index])
            speed = tokens / (cost + overhead + depth * self.draft)
            if speed > best_speed:
                best, best_speed = counts.copy(), speed
        return best
