"""The training loop: Adam on the state, with the best one kept."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch

from rwkv7.errors import EngineError
from rwkv7.model.training.objective import Objective, Sample

_MEAN_DECAY, _SQUARE_DECAY, _EPSILON = 0.9, 0.99, 1e-8
_WARM_UP = 0.1  # of the steps
_LAST_RATE = 0.1  # of the highest
_MOST_CHECKS, _FEWEST_STEPS_APART = 20, 5


@dataclass
class LossHistory:
    """Losses are means over the predicted tokens, in nats."""

    losses: list[float] = field(default_factory=list)  # of each step's batch, before its update
    checks: dict[int, float] = field(default_factory=dict)  # of the checked samples, by steps taken
    best: int | None = None  # the steps that led to the state that was kept
    tokens: int = 0
    seconds: float = 0.0  # without the checks


class _Adam:
    """Adam's update direction. torch.optim would import the compiler, which takes as long as a small run."""

    def __init__(self, like: torch.Tensor) -> None:
        self._mean, self._square = torch.zeros_like(like), torch.zeros_like(like)
        self._steps = 0

    def direction(self, gradient: torch.Tensor) -> torch.Tensor:
        self._steps += 1
        mean = self._mean.lerp_(gradient, 1 - _MEAN_DECAY) / (1 - _MEAN_DECAY**self._steps)
        square = self._square.lerp_(gradient.square(), 1 - _SQUARE_DECAY) / (1 - _SQUARE_DECAY**self._steps)
        return mean.div_(square.sqrt_().add_(_EPSILON))


class Trainer:
    """Trains a state. `keep` is called with each state that has the lowest loss so far on the `checked` batches."""

    def __init__(
        self,
        objective: Objective,
        batches: Iterator[Sequence[Sample]],
        checked: Sequence[Sequence[Sample]],
        steps: int,
        learning_rate: float,
        keep: Callable[[torch.Tensor], None],
    ) -> None:
        self.steps = steps
        self.history = LossHistory()
        self._objective = objective
        self._batches = batches
        self._checked = checked
        self._learning_rate = learning_rate
        self._keep = keep
        # Heads differ a hundredfold in the size of their states, and Adam moves every number alike. So it works on the
        # state in units of that size, which also lets one learning rate serve different models.
        self._units = objective.typical_sizes(checked[0])
        self._relative = objective.zero_state()
        self._adam = _Adam(self._relative)

    def run(self) -> Iterator[LossHistory]:
        """Train, and yield after each step."""
        apart = max(self.steps // _MOST_CHECKS, _FEWEST_STEPS_APART)
        self.check()
        for step in range(1, self.steps + 1):
            self._step(next(self._batches), self._rate(step))
            if step % apart == 0 or step == self.steps:
                self.check()
            yield self.history

    def check(self) -> None:
        """Measure the present state, unless that is done, and keep it if it is the best."""
        history, state = self.history, self._relative * self._units
        step = len(history.losses)
        if step in history.checks:
            return
        loss = sum(self._objective.loss(batch, state) for batch in self._checked)
        loss /= sum(map(_predicted, self._checked))
        if not math.isfinite(loss):
            raise self._diverged()
        if step and (history.best is None or loss < history.checks[history.best]):
            self._keep(state)
            history.checks[step], history.best = loss, step
        history.checks[step] = loss

    def _rate(self, step: int) -> float:
        """Return the learning rate: a linear warm-up, then a cosine decay."""
        rising = min(step / (_WARM_UP * self.steps), 1)
        falling = (1 + math.cos(math.pi * (step - 1) / self.steps)) / 2
        return self._learning_rate * rising * (_LAST_RATE + (1 - _LAST_RATE) * falling)

    def _step(self, batch: Sequence[Sample], rate: float) -> None:
        started = time.perf_counter()
        try:
            loss, gradient = self._objective.loss_and_gradient(batch, self._relative * self._units)
        except FloatingPointError:
            raise self._diverged() from None
        # The loss is a sum, so that a token in a pass's small last batch weighs no more than any other.
        self._relative -= rate * self._adam.direction(gradient * self._units)
        self.history.tokens += sum(len(sample.tokens) - 1 for sample in batch)
        self.history.seconds += time.perf_counter() - started
        self.history.losses.append(loss / _predicted(batch))

    def _diverged(self) -> EngineError:
        return EngineError(
            f"The loss or its gradient is not finite after {len(self.history.losses)} steps. "
            "Lower --learning-rate, or on a GPU use --dtype float32."
        )


def _predicted(batch: Sequence[Sample]) -> int:
    return sum(sample.predicted for sample in batch)
