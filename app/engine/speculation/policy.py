"""How many tokens are worth guessing.

A step reads the weights once, and then pays for each row. Counted in rows, a step of n sequences costs `weights + n`,
so a plain token costs `(weights + n) / n`. A guess costs one row. If each of a sequence's guesses is right with the
chance p, its d-th one saves a token with the chance p^d. So that guess is made if

    p^d > n / (weights + n)

The bar rises with the load, and is higher on a CPU, where the weights cost few rows. A round is run if its guesses
together also earn its overhead.
"""

from collections.abc import Iterable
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


class StepCosts(NamedTuple):
    """Times, as multiples of what one more row adds to a step."""

    weights: float  # of a step without rows
    round_overhead: float  # of a round over a plain step with as many rows

    def worthwhile_guesses(self, rate: float, sequences: int, most: int) -> int:
        """Return how many guesses a sequence with this acceptance should make in a step of so many sequences."""
        bar, count = sequences / (self.weights + sequences), 0
        while count < most and rate ** (count + 1) > bar:
            count += 1
        return count

    def round_pays(self, guesses: Iterable[tuple[float, int]], sequences: int) -> bool:
        """Whether a round with these (acceptance, number of guesses) is expected to beat plain steps."""
        token_cost = (self.weights + sequences) / sequences
        chances = [rate**depth for rate, count in guesses for depth in range(1, count + 1)]
        return sum(chances) * token_cost > len(chances) + self.round_overhead


GPU_COSTS = StepCosts(weights=20, round_overhead=5)
CPU_COSTS = StepCosts(weights=3, round_overhead=0.6)
