"""The device's side of speculation: what `--speculate` asks for, and the passes that it adds."""

import logging
from functools import partial
from typing import NamedTuple

import torch

from rwkv7.engine.sampler import Sampler
from rwkv7.engine.speculation.costs import estimate_costs
from rwkv7.engine.speculation.policy import Offer
from rwkv7.engine.step import DrafterChunk, SpeculationConfig, Step
from rwkv7.kernels.sequence_feed import MOST_DRAFTS
from rwkv7.model.backends.base import Backend
from rwkv7.model.drafter.drafter import Drafter, Span, drafter_bytes, drafter_state
from rwkv7.model.memory import SpeculationBytes
from rwkv7.model.runner import Runner
from rwkv7.model.state import StateLayout
from rwkv7.model.verifier import Verifier
from rwkv7.options.engine import EngineOptions
from rwkv7.weights.checkpoint import Checkpoint
from rwkv7.weights.drafter import DrafterSource
from rwkv7.weights.drafter_source import open_drafter
from rwkv7.weights.errors import LoadError
from rwkv7.weights.source import ModelSource

log = logging.getLogger(__name__)


class Speculation(NamedTuple):
    """What is known before the model is loaded, and what its loading has to allow for."""

    name: str | None  # as it was asked for
    model: Checkpoint
    drafter: DrafterSource | None = None
    fixed_guesses: int | None = None

    @classmethod
    def choose(cls, options: EngineOptions, model: ModelSource, device: torch.device) -> "Speculation":
        name = options.speculate
        if not isinstance(name, str | None):
            raise LoadError(f"speculate must be 'off', 'lookup' or a drafter's path, not {name!r}.")
        drafter = None if name is None or name in ("off", "lookup") else open_drafter(name, model, str(device))
        return cls(name, model.checkpoint, drafter, options.fixed_guesses)

    @property
    def taps(self) -> tuple[int, ...]:
        return self.drafter.taps if self.drafter else ()

    def slot_layout(self, backend: Backend) -> StateLayout:
        """Return what each slot holds beside the model's state."""
        return drafter_state(self.drafter, backend) if self.drafter else StateLayout(())

    def nbytes(self, backend: Backend) -> SpeculationBytes:
        if not self.drafter:
            return SpeculationBytes(verifies=self.name != "off", optional=self.name is None)
        per_row = len(self.taps) * self.model.shape.width * backend.activation_dtype.itemsize
        return SpeculationBytes(True, drafter_bytes(self.drafter, backend), self.slot_layout(backend).nbytes, per_row)


class Speculator:
    """Runs rounds, and the drafter. A round has the steps of a plain pass, under the same names.

    Attributes:
        sample: Takes the number of rows that `forward` returned, fills `tokens`, and marks the rows to keep.
    """

    def __init__(self, speculation: Speculation, runner: Runner, sampler: Sampler) -> None:
        backend, source = runner.network.backend, speculation.drafter
        self._runner, self._verifier = runner, Verifier(runner)
        self.logits, self.tokens = self._verifier.logits, self._verifier.next_tokens
        self.sample = sampler.for_rounds(self._verifier, self.tokens)
        estimate = partial(estimate_costs, runner.network.shape, backend, self._verifier.sizes)
        costs = estimate(speculation.nbytes(backend).drafter)
        if source and not (speculation.fixed_guesses or any(costs.choose([Offer(1, MOST_DRAFTS)], sequences=1))):
            log.warning("On %s the drafter takes longer than this model, so lookup guesses instead.", backend.device)
            source, costs = None, estimate(0)
        self._drafter = Drafter(source, speculation.model, runner, self._verifier) if source else None
        window = self._drafter.window if self._drafter else 0
        self.config = SpeculationConfig(costs, window, speculation.fixed_guesses)

    def forward(self, step: Step) -> int:
        return self._verifier.forward(step.feeds, ahead=step.follows_round)

    def finish(self, step: Step, rows: int) -> None:
        """Queue the work that a step's tokens do not wait for, be it a round or not."""
        if step.is_round:
            self._verifier.keep(rows)
        if self._drafter and step.is_round:
            self._drafter.read_round(rows, len(step.feeds), step.drafts)
        elif self._drafter and step.drafter_chunks:
            self._drafter.read([self._span(step, chunk) for chunk in step.drafter_chunks], step.drafts)

    def _span(self, step: Step, chunk: DrafterChunk) -> Span:
        feed = step.feeds[chunk.feed]
        rows_to_end = feed.position + len(feed.tokens) - chunk.position
        return Span(feed.slot, chunk.position, self._runner.last_rows[chunk.feed] + 1 - rows_to_end, chunk.next_tokens)
